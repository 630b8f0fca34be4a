"""Running a study without the command line."""

from pathlib import Path
from tempfile import TemporaryDirectory

from lightning.pytorch import Trainer

from ventralis.studies.base import StudyContext
from ventralis.trainers import TRAINER_DEFAULTS


def run_study(study, run_dir=None):
    """Return the `StudyResult`. Without `run_dir`, the study's files are discarded."""
    options = TRAINER_DEFAULTS | {"logger": False, "enable_progress_bar": False}
    with TemporaryDirectory() as directory:
        return study.run(StudyContext(Trainer(**options), run_dir or Path(directory), options))
