"""The options of the spike readers."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError

# (..., 2) half-open windows [start, end) in ms from stimulus onset
Spans = NDArray[np.float64]
Signal = Literal["counts", "rate", "continuous"]


@dataclass(frozen=True)
class TrialColumns:
    """The names of the trial table and its columns in NWB files, rasters and Phy directories.

    Args:
        table: The NWB table, IndexSeries or ImageSeries of stimulus presentations.
        onset: The NWB column of stimulus onsets in seconds.
        image: The column or raster label with the image name. By default `image`, else
            `image_name` in NWB, and `stimulus_ID` in rasters.
        category: The optional column with the image category.
        blanks: Stimulus names that have no image. Their trials are skipped.
    """

    table: str = "trials"
    onset: str = "start_time"
    image: str | None = None
    category: str = "category"
    blanks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NwbSettings:
    """The continuous signal and the images to read from NWB files.

    Args:
        series: The name or path of an ElectricalSeries or TimeSeries to read instead of the sorted
            units. A pattern such as `MUAe*` reads several.
        images: The name of the ImageSeries or Images container that a table refers to.
        first_index: The index by which the presentations refer to the first image: 0 or 1.
        image_axes: `yx` if the stored images have rows first, as by default, or `xy` if columns.
        bgr: The stored channels are blue, green and red, as OpenCV loads them.
        warped: Read the Allen Institute's images as they were warped for the monitor.
    """

    series: str | None = None
    images: str | None = None
    first_index: Literal[0, 1] | None = None
    image_axes: Literal["yx", "xy"] | None = None
    bgr: bool = False
    warped: bool = False

    def __post_init__(self) -> None:
        if self.first_index not in (None, 0, 1) or self.image_axes not in (None, "yx", "xy"):
            raise InputError(
                f"In `data.nwb`, first_index={self.first_index!r} must be 0 or 1, and "
                f"image_axes={self.image_axes!r} must be 'yx' or 'xy', if they are set."
            )


@dataclass(frozen=True)
class SpikeOptions:
    """The settings of the spike readers.

    Attributes:
        spans: (n_spans, 2) windows to read.
        columns: The names of the trial table and its columns.
        signal: The type of binned or sampled values.
        nwb: The objects to read from NWB files.
        reads_unit_properties: Whether `SpikeTrials.unit_properties` is needed.
    """

    spans: Spans = field(default_factory=lambda: np.zeros((0, 2)))
    columns: TrialColumns = field(default_factory=TrialColumns)
    signal: Signal | None = None
    nwb: NwbSettings = field(default_factory=NwbSettings)
    reads_unit_properties: bool = False
