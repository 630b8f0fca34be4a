"""The DataModule for spike recordings, with its time windows and unit selection."""

from datamodules.readers.spikes.options import NwbSettings, TrialColumns
from datamodules.spikes.datamodule import SpikeDataModule
from datamodules.spikes.settings import Windows

__all__ = ["NwbSettings", "SpikeDataModule", "TrialColumns", "Windows"]
