"""Studies that predict how image edits change neural responses."""

from ventralis.studies.edits.enhance import Enhance
from ventralis.studies.edits.optimize import Optimize
from ventralis.studies.edits.selectivity import Faces, Words

__all__ = ["Enhance", "Faces", "Optimize", "Words"]
