"""The table that names the selected voxels, vertices or parcels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.grids import CiftiGrid, SurfaceGrid, VolumeGrid
from datamodules.readers.betas.hemispheres import find_hemisphere, remove_hemisphere
from datamodules.readers.betas.label_maps import LabelMap
from datamodules.readers.betas.rois import assign_rois
from datamodules.readers.betas.segments import Segment
from datamodules.readers.cortex import HEMISPHERES

_COLUMNS = ["target", "hemisphere", "space", "vertex", "structure", "roi"]


def build_target_table(
    segments: list[Segment], rois: list[LabelMap], masks: list[LabelMap]
) -> pd.DataFrame:
    """Return a row per location of `segments`, without the label columns that are empty."""
    tables = []
    for segment in (segment for segment in segments if len(segment.indices)):
        columns = _describe_locations(segment, [*masks, *rois])
        if segment.structures is not None:
            columns["structure"] = segment.structures
        if rois:
            columns["roi"] = assign_rois(segment, rois)
        elif segment.structures is not None and isinstance(segment.grid, VolumeGrid):
            columns["roi"] = _convert_structures(segment.structures, remove_hemisphere)
        tables.append(pd.DataFrame(columns))
    table = pd.concat(tables, ignore_index=True)
    labels = [name for name in table if name not in ("target", "vertex")]
    table = table.fillna(dict.fromkeys(labels, ""))
    empty = [name for name in labels if (table[name] == "").all()]
    return table[[name for name in _COLUMNS if name in table and name not in empty]]


def _describe_locations(segment: Segment, maps: list[LabelMap]) -> dict[str, Any]:
    """Return the columns that follow from the grid."""
    grid, indices = segment.grid, segment.indices
    if isinstance(grid, VolumeGrid):
        x_size, y_size, z_size = grid.shape
        # Concatenating two strings per voxel is several times faster than formatting three numbers.
        prefixes = np.array([f"{x}_{y}_" for x in range(x_size) for y in range(y_size)], object)
        suffixes = np.array([str(z) for z in range(z_size)], object)
        names = prefixes[indices // z_size] + suffixes[indices % z_size]
        return {"target": names, "hemisphere": _find_voxel_hemispheres(segment, maps)}
    if isinstance(grid, SurfaceGrid):
        prefix = f"{grid.hemisphere}." * bool(grid.hemisphere)
        is_cortex = grid.hemisphere in (*HEMISPHERES, "")
        return {
            "target": [f"{prefix}{vertex}" for vertex in indices.tolist()],
            "hemisphere": find_hemisphere(grid.hemisphere),
            "space": grid.space if is_cortex else "",
            "vertex": indices,
        }
    if isinstance(grid, CiftiGrid):
        sides = [find_hemisphere("_".join(meshes)) for meshes in grid.axis.vertices[indices]]
        return {"target": grid.axis.name[indices].tolist(), "hemisphere": sides}
    return {"target": list(map(str, indices.tolist()))}


def _find_voxel_hemispheres(segment: Segment, maps: list[LabelMap]) -> NDArray[np.object_]:
    """Return each voxel's hemisphere, from its CIFTI structure or from files such as `lh.V1`."""
    if segment.structures is not None:
        return _convert_structures(segment.structures, find_hemisphere)
    bits = np.zeros(segment.grid.location_count, np.uint8)
    for label_map in maps:
        if hemisphere := find_hemisphere(label_map.path.name):
            bits[label_map.indices] |= 1 << HEMISPHERES.index(hemisphere)
    return np.array(["", *HEMISPHERES, ""], object)[bits[segment.indices]]


def _convert_structures(
    structures: NDArray[np.object_], convert: Callable[[str], str]
) -> NDArray[np.object_]:
    codes, names = pd.factorize(structures)
    return np.array(list(map(convert, names)), object)[codes]
