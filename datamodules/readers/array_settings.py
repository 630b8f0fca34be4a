"""The settings of a response array in a MATLAB, HDF5, netCDF or NumPy file."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ArraySettings:
    """Which array holds the responses, and what its axes are. Each is inferred if unambiguous.

    Args:
        variable: The array's name in the file, such as `data.psth` or `session1/counts`.
        axes: The names of its axes, in order: trial (or image), unit (or voxel), time and repeat.
        file: The file's path below the data directory.
        images: The variable with the image names. An empty string ignores the file's names.
        image_index: The variable with each trial's index into `images`.
        time: The variable with the times of the bins: a vector, edges, or starts and ends.
        time_alignment: The point of each bin that a vector of times gives.
        start_ms: The start of the first bin, for a file without times.
        bin_ms: The width of the bins, with `start_ms`.
        stimulus_set: The path of a Brain-Score stimulus table below the data directory.
    """

    variable: str | None = None
    axes: list[str] | None = None
    file: str | None = None
    images: str | None = None
    image_index: str | None = None
    time: str | None = None
    time_alignment: Literal["start", "center", "end"] | None = None
    start_ms: float | None = None
    bin_ms: float | None = None
    stimulus_set: str | None = None

    def __post_init__(self) -> None:
        # A checkpoint stores plain values, and these stay relative to the data directory.
        for name in ("file", "stimulus_set"):
            vars(self)[name] = vars(self)[name] and str(vars(self)[name])
