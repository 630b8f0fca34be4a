"""Lightning callbacks. They observe a model, and never change it or start its work."""

from callbacks.checkpoints import ProgressSaver
from callbacks.predictions import PredictionWriter
from callbacks.progress import ImageProgressBar
from callbacks.scores import Uncertainty, VoxelCorrelation

__all__ = [
    "ImageProgressBar",
    "PredictionWriter",
    "ProgressSaver",
    "Uncertainty",
    "VoxelCorrelation",
]
