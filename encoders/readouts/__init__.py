"""Maps from bands of features to responses."""

from encoders.readouts.base import Readout
from encoders.readouts.linear import LinearReadout, Weights

# The "module:Class" of each readout, by the name that `ReadoutEncoder(readout=...)` takes.
READOUTS = {"linear": "encoders.readouts.linear:LinearReadout"}

__all__ = ["READOUTS", "LinearReadout", "Readout", "Weights"]
