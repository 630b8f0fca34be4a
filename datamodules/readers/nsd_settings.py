"""The settings of the NSD reader."""

from dataclasses import dataclass
from typing import Literal

from datamodules.errors import InputError


@dataclass
class NsdSettings:
    """Which of NSD's betas to read.

    Args:
        space: `fsaverage`, `func1pt8mm` or `func1mm`. By default the first of these that exists.
        betas: The directory name of the betas' version.
        mask: The name of the ROI file whose vertices or voxels are the targets.
        units: Z-scores within each scan session, or percent signal change.
    """

    space: Literal["fsaverage", "func1pt8mm", "func1mm"] | None = None
    betas: str = "betas_fithrf_GLMdenoise_RR"
    mask: str = "nsdgeneral"
    units: Literal["z", "percent"] = "z"

    def __post_init__(self) -> None:
        if self.units not in ("z", "percent"):
            raise InputError(f"`data.nsd.units` is {self.units!r}, but must be 'z' or 'percent'.")
