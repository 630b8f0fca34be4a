"""Splitting a file's grid into meshes and volumes, and checking that two grids are the same."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.grids import CiftiGrid, Grid, SurfaceGrid, VolumeGrid

_CORTEX_HEMISPHERES = {"cortex_left": "lh", "cortex_right": "rh"}
# Headers store affines as float32 or as quaternions, which moves a voxel by less than this.
_TOLERANCE_VOXELS = 0.01


@dataclass(frozen=True, eq=False)
class Segment:
    """The locations of a file that lie on one mesh or in one volume. Dense CIFTI has several.

    Attributes:
        path: The file that defines `grid`.
        grid: The mesh or volume; or the file's own grid, if that has parcels or no geometry.
        locations: (n,) indices into the file's locations.
        indices: (n,) indices of the same locations in `grid`.
        structures: (n,) CIFTI structures, such as `thalamus_left`; None in other formats.
        part: The file's index among the files of its run.
    """

    path: Path
    grid: Grid
    locations: NDArray[np.intp]
    indices: NDArray[np.intp]
    structures: NDArray[np.object_] | None = None
    part: int = 0

    def select_rows(self, rows: NDArray[Any]) -> Self:
        """Return the segment of the locations that the (n,) boolean `rows` selects."""
        structures = None if self.structures is None else self.structures[rows]
        return replace(
            self, locations=self.locations[rows], indices=self.indices[rows], structures=structures
        )


def split_grid(path: Path, grid: Grid, part: int = 0) -> list[Segment]:
    """Return the segments of the file `path`, in the order of their first locations.

    A CIFTI mesh other than the cortex has its structure as its `hemisphere`.
    """
    locations = np.arange(grid.location_count)
    if not isinstance(grid, CiftiGrid) or grid.has_parcels:
        return [Segment(path, grid, locations, locations, part=part)]
    axis, segments = grid.axis, []
    names, codes = np.unique(axis.name, return_inverse=True)
    short_names = [name.removeprefix("CIFTI_STRUCTURE_").lower() for name in names.tolist()]
    structures = np.array(short_names, object)[codes]
    for name, vertex_count in axis.nvertices.items():
        if len(rows := locations[axis.name == name]):
            structure = structures[rows[0]]
            mesh = SurfaceGrid(int(vertex_count), _CORTEX_HEMISPHERES.get(structure, structure))
            segments.append(Segment(path, mesh, rows, axis.vertex[rows], structures[rows], part))
    if len(rows := locations[~np.isin(names, list(axis.nvertices))[codes]]):
        volume = VolumeGrid(axis.volume_shape, axis.affine)
        voxels = np.ravel_multi_index(tuple(axis.voxel[rows].T), volume.shape)
        segments.append(Segment(path, volume, rows, voxels, structures[rows], part))
    return sorted(segments, key=lambda segment: segment.locations[0])


def get_hemisphere(grid: Grid) -> str:
    """Return the hemisphere of a mesh, or "" for any other grid."""
    return grid.hemisphere if isinstance(grid, SurfaceGrid) else ""


def describe_grid(grid: Grid) -> str:
    """Describe the kind and size of `grid`, as the object of 'has'."""
    if isinstance(grid, VolumeGrid):
        return f"a volume of {' x '.join(map(str, grid.shape))} voxels"
    if isinstance(grid, SurfaceGrid):
        count = f"{grid.location_count:,}" * bool(grid.location_count)
        return " ".join(filter(None, [count, grid.space, grid.hemisphere, "vertices"]))
    if isinstance(grid, CiftiGrid):
        return f"{grid.location_count:,} CIFTI {'parcels' if grid.has_parcels else 'grayordinates'}"
    return f"{grid.location_count:,} locations without geometry"


def create_grid_error(path: Path, grid: Grid, reference_path: Path, reference: Grid) -> InputError:
    """Create the error for two files whose grids differ."""
    actual, expected = describe_grid(grid), describe_grid(reference)
    if actual == expected and isinstance(grid, VolumeGrid) and isinstance(reference, VolumeGrid):
        actual, expected = (
            f"the affine {np.round(np.asarray(volume.affine)[:3], 3).tolist()}"
            for volume in (grid, reference)
        )
    elif actual == expected:
        expected = "as many in other structures, positions or order"
    return InputError(
        f"The grids differ: {path} has {actual}, but {reference_path} has {expected}. Ventralis "
        "never resamples. Give files of the same subject, space and resolution."
    )


def check_same_grid(path: Path, grid: Grid, reference_path: Path, reference: Grid) -> None:
    """Raise `InputError` if the grids differ. An unknown affine or space matches any."""
    is_same = type(grid) is type(reference) and grid.location_count == reference.location_count
    if isinstance(grid, VolumeGrid) and isinstance(reference, VolumeGrid):
        is_same = grid.shape == reference.shape and _have_same_affine(grid, reference)
    elif isinstance(grid, SurfaceGrid) and isinstance(reference, SurfaceGrid):
        labels = (grid.hemisphere, reference.hemisphere), (grid.space, reference.space)
        is_same &= all(len(set(pair) - {""}) < 2 for pair in labels)
    elif isinstance(grid, CiftiGrid) and isinstance(reference, CiftiGrid):
        is_same = _have_same_columns(grid, reference)
    if not is_same:
        raise create_grid_error(path, grid, reference_path, reference)


def _have_same_columns(grid: CiftiGrid, reference: CiftiGrid) -> bool:
    first, second = grid.axis, reference.axis
    if grid.has_parcels or reference.has_parcels:
        return bool(first == second)
    # nibabel's comparison loops over the grayordinates in Python.
    attributes = "name", "vertex", "voxel", "volume_shape"
    volumes = (VolumeGrid(axis.volume_shape, axis.affine) for axis in (first, second))
    return (
        first.nvertices == second.nvertices
        and all(np.array_equal(getattr(first, name), getattr(second, name)) for name in attributes)
        and _have_same_affine(*volumes)
    )


def _have_same_affine(grid: VolumeGrid, reference: VolumeGrid) -> bool:
    if grid.affine is None or reference.affine is None:
        return True
    corners = np.array(list(product(*((0, size) for size in grid.shape), [1])))
    distances_mm = np.linalg.norm(corners @ (grid.affine - reference.affine).T, axis=1)
    voxel_size_mm = np.linalg.norm(reference.affine[:3, :3], axis=0).min()
    return bool(distances_mm.max() <= _TOLERANCE_VOXELS * voxel_size_mm)
