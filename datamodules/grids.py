"""The spatial layouts of fMRI files. Each orders its locations, which are voxels or vertices."""

from dataclasses import dataclass
from math import prod
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

# How an array is flattened, as in NumPy's `order`
Order = Literal["C", "F"]


@dataclass(frozen=True, eq=False)
class VolumeGrid:
    """A volume, whose locations are in the C order of `shape`, as in `np.argwhere`.

    Attributes:
        shape: (x, y, z) voxel counts.
        affine: (4, 4) from voxel indices to mm; None if the file has none, as GLMsingle's.
        space_code: NIfTI's `sform_code`, such as 4 for MNI152.
        qform: NIfTI's second (4, 4) transform, which some programs prefer; None if it is unset.
        qform_code: The space of `qform`, or 0.
    """

    shape: tuple[int, int, int]
    affine: NDArray[np.float64] | None = None
    space_code: int = 2
    qform: NDArray[np.float64] | None = None
    qform_code: int = 0

    @classmethod
    def from_image(cls, image: Any) -> Self:
        """Return the grid of a nibabel volume image."""
        x, y, z = map(int, (*image.shape, 1, 1)[:3])
        if not hasattr(image, "get_qform"):
            return cls((x, y, z), image.affine)
        qform, qform_code = image.get_qform(coded=True)
        return cls((x, y, z), image.affine, int(image.header["sform_code"]), qform, int(qform_code))

    @property
    def is_oriented(self) -> bool:
        """Whether `affine` gives anatomical directions. nibabel invents one if both codes are 0."""
        if self.affine is None or not (self.space_code or self.qform_code):
            return False
        return bool(abs(np.linalg.det(self.affine)) > 0)

    @property
    def location_count(self) -> int:
        """The number of voxels."""
        return prod(self.shape)


@dataclass(frozen=True)
class SurfaceGrid:
    """One hemisphere's mesh.

    Attributes:
        location_count: The number of vertices.
        hemisphere: `lh`, `rh`, or empty if unknown.
        space: The template, such as `fsaverage` or `fsLR`, or empty if unknown.
    """

    location_count: int
    hemisphere: str = ""
    space: str = ""


@dataclass(frozen=True, eq=False)
class CiftiGrid:
    """The columns of a CIFTI file. `axis` is nibabel's `BrainModelAxis` or `ParcelsAxis`."""

    axis: Any

    @property
    def location_count(self) -> int:
        """The number of grayordinates or parcels."""
        return len(self.axis)

    @property
    def has_parcels(self) -> bool:
        """Whether `axis` is a `ParcelsAxis`."""
        return hasattr(self.axis, "voxels")


@dataclass(frozen=True)
class VectorGrid:
    """Locations without geometry, such as the voxels of a mask that the file does not contain.

    Attributes:
        location_count: The length of the vector.
        order: How the file's language flattens a volume: `C` in Python, `F` in MATLAB.
    """

    location_count: int
    order: Order = "C"


Grid = VolumeGrid | SurfaceGrid | CiftiGrid | VectorGrid
