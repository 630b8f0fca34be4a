"""Giving the geometry of a mask to betas that are stored as vectors, as GLMsingle's may be."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list
from datamodules.grids import Grid, Order, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.hemispheres import find_hemisphere
from datamodules.readers.betas.label_maps import LabelMap
from datamodules.readers.betas.masks import select_masked
from datamodules.readers.betas.meshes import get_relative_path
from datamodules.readers.betas.segments import Segment, get_hemisphere, split_grid
from datamodules.readers.cortex import HEMISPHERES

_ORDER_NAMES = {"C": "C order (NumPy's data[mask])", "F": "Fortran order (MATLAB's data(mask))"}
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT, _MAX_TRIAL_COUNT = 100, 500, 200
# A control is this many locations from the neighbor in the vector.
_CONTROL_OFFSET = 3
# An order is established if its smoothness is this many times the other's, and exceeds it by this
# many standard errors.
_MIN_RATIO, _MIN_Z_SCORE = 2, 6


def split_vector(
    file: BetasFile, part: int, maps: list[LabelMap], root: Path
) -> tuple[Grid, list[Segment]]:
    """Return the first grid of `maps`, and the segments of the vector `file` if it is unmasked.

    A vector whose path names no hemisphere runs through the meshes of both, left first.
    """
    if not (sized := [label_map for label_map in maps if label_map.grid.location_count]):
        raise InputError(
            f"Neither {file.path} nor {maps[0].path} states the mesh's vertex count. Set "
            "`data.mask` to a GIFTI or MGH file."
        )
    if not isinstance(grid := sized[0].file_grid, SurfaceGrid):
        return grid, split_grid(sized[0].path, grid, part)
    meshes = {get_hemisphere(label_map.file_grid): label_map for label_map in reversed(sized)}
    hemisphere = find_hemisphere(get_relative_path(file.path, root))
    references = [
        meshes[name] for name in HEMISPHERES if name in meshes and hemisphere in ("", name)
    ]
    segments, offset = [], 0
    for reference in references or sized[:1]:
        mesh = SurfaceGrid(
            reference.file_grid.location_count, hemisphere or get_hemisphere(reference.file_grid)
        )
        [segment] = split_grid(reference.path, mesh, part)
        segments.append(replace(segment, path=file.path, locations=segment.locations + offset))
        offset += mesh.location_count
    return grid, segments


def locate_in_vector(
    file: BetasFile, segments: list[Segment], masks: list[LabelMap], rois: list[LabelMap]
) -> tuple[list[Segment], str]:
    """Return the `segments` that the vector `file` stores, with its locations, and a note."""
    assert isinstance(file.grid, VectorGrid)
    length, total = file.grid.location_count, sum(len(segment.indices) for segment in segments)
    paths = [
        label_map.path
        for label_map in masks or rois
        if any(label_map.applies_to(segment.grid) for segment in segments)
    ] or [segments[0].path]
    selected = [segment.select_rows(select_masked(segment, masks)) for segment in segments]
    selected_count = sum(len(segment.indices) for segment in selected)
    if length != total and (not masks or length != selected_count):
        mask_size = f"selects {selected_count:,} of" if masks else "has"
        raise InputError(
            f"{file.path} has {length:,} locations, but "
            f"{format_truncated_list(dict.fromkeys(paths))} {mask_size} {total:,}. Set `data.mask` "
            "to the mask with which the betas were estimated."
        )
    if length != total:
        stored = np.sort(np.concatenate([segment.locations for segment in selected]))
        segments = [
            replace(segment, locations=np.searchsorted(stored, segment.locations))
            for segment in selected
        ]
    names = format_truncated_list(dict.fromkeys(path.name for path in paths))
    note = f"{file.path.name} has no geometry. Its locations were taken as "
    note += f"{'all those of' if length == total else 'those selected by'} {names}"
    segment = segments[0]
    if segment.structures is None and isinstance(segment.grid, VolumeGrid):
        voxels = (selected[0] if masks else segment).indices
        order, evidence = _choose_order(file, file.grid.order, segment, voxels)
        locations = _number_voxels(segment, order).ravel()[segment.indices]
        return [
            replace(segment, locations=locations)
        ], f"{note}, in {_ORDER_NAMES[order]}{evidence}"
    return segments, note + (
        ", left hemisphere first." if segment.structures is None and len(segments) > 1 else "."
    )


def _get_shape(grid: Grid) -> tuple[int, int, int]:
    assert isinstance(grid, VolumeGrid)
    return grid.shape


def _number_voxels(segment: Segment, order: Order) -> NDArray[np.intp]:
    """Return the (x, y, z) position of each voxel in a vector of `order`; -1 if not stored."""
    is_stored = np.zeros(_get_shape(segment.grid), bool)
    is_stored.flat[segment.indices] = True
    positions = (np.cumsum(is_stored.ravel(order)) - 1).reshape(is_stored.shape, order=order)
    return np.where(is_stored, positions, -1)


def _choose_order(
    file: BetasFile, default: Order, segment: Segment, voxels: NDArray[np.intp]
) -> tuple[Order, str]:
    """Return the order in which the neighbors among `voxels` correlate, and the evidence for it.

    A script in either language can flatten in either order, so the format only gives a default.
    """
    other: Order = "F" if default == "C" else "C"
    if np.array_equal(_number_voxels(segment, "C"), _number_voxels(segment, "F")):
        return default, ", which is the same as the other order for these voxels."
    samples = [_sample_neighbors(segment, voxels, order) for order in (default, other)]
    if min(len(sample) for sample in samples) >= _MIN_PAIR_COUNT:
        gains = _measure_smoothness(file, samples)
        first, second = (gain.mean() for gain in gains)
        standard_error = np.sqrt(sum(gain.var() / len(gain) for gain in gains))
        high, low = max(first, second), min(first, second)
        if high > _MIN_RATIO * abs(low) and high - low > _MIN_Z_SCORE * standard_error:
            comparison = f"(spatial smoothness {high:.2f}, against {low:.2f} in the other order)."
            if first > second:
                return default, f", which the betas confirm {comparison}"
            return other, f". That is unusual for the format, but the betas show it {comparison}"
    return default, (
        ". That is usual for the format, but the betas do not confirm it. In another order, ROIs "
        "and maps would be scrambled: then save the betas as volumes."
    )


def _sample_neighbors(segment: Segment, voxels: NDArray[np.intp], order: Order) -> NDArray[np.intp]:
    """Return (n_pairs, 4) vector positions: a voxel, its neighbor, and the neighbor's controls."""
    positions = np.full(_get_shape(segment.grid), -1)
    positions.flat[voxels] = _number_voxels(segment, order).flat[voxels]
    # Neighbors along the fastest axis are adjacent in the vector, whichever order is right.
    positions = (positions if order == "C" else positions.T).squeeze()
    pairs = [np.empty((0, 2), np.intp)]
    for axis in range(positions.ndim - 1):
        slices = np.moveaxis(positions, axis, 0)
        is_pair = (slices[:-1] >= 0) & (slices[1:] >= 0)
        pairs.append(np.stack([slices[:-1][is_pair], slices[1:][is_pair]], 1))
    candidates = np.concatenate(pairs)
    count = min(len(candidates), _MAX_PAIR_COUNT)
    sample = np.random.default_rng(0).choice(candidates, count, replace=False)
    sample = np.hstack([sample, sample[:, 1:] + [-_CONTROL_OFFSET, _CONTROL_OFFSET]])
    is_valid = (sample[:, 2] > sample[:, 0]) & (sample[:, 3] < len(segment.indices))
    return np.asarray(sample[is_valid])


def _measure_smoothness(
    file: BetasFile, samples: list[NDArray[np.intp]]
) -> list[NDArray[np.float64]]:
    """Return by how much each pair's correlation over trials exceeds that of its controls.

    The controls cancel global signals, and correlations that follow the distance in the vector.
    """
    locations = np.unique(np.concatenate(samples))
    betas = np.empty((file.trial_count, len(locations)), np.float32)
    file.read_betas(locations, betas)
    values = np.ma.masked_invalid(betas[:_MAX_TRIAL_COUNT].astype(np.float64))
    values = (values - values.mean(0)).filled(0)
    norms = np.linalg.norm(values, axis=0)
    values /= np.where(norms > 0, norms, 1)
    gains = []
    for sample in samples:
        voxel, neighbor, before, after = values.T[np.searchsorted(locations, sample.T)]
        gains.append((voxel * (neighbor - (before + after) / 2)).sum(1))
    return gains
