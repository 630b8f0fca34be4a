"""DataModules, and under them the readers, the image loader and the feature cache."""

from datamodules.arrays import ArrayDataModule
from datamodules.base import ImageDataModule
from datamodules.errors import InputError
from datamodules.meaning import MeaningDataModule
from datamodules.responses import ResponseDataModule
from datamodules.spikes import SpikeDataModule
from datamodules.splits import EnsembleSettings

__all__ = [
    "ArrayDataModule",
    "EnsembleSettings",
    "ImageDataModule",
    "InputError",
    "MeaningDataModule",
    "ResponseDataModule",
    "SpikeDataModule",
]
