"""Reading masks, label images and surface atlases as the integer labels of locations."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError, translate_errors
from datamodules.grids import CiftiGrid, Grid, SurfaceGrid, VolumeGrid
from datamodules.readers.betas.hemispheres import find_hemisphere
from datamodules.readers.betas.images import load_image, translate_read_errors
from datamodules.readers.betas.label_names import is_background
from datamodules.readers.betas.meshes import NATIVE_SPACE, identify_mesh, identify_space
from datamodules.readers.betas.segments import get_hemisphere, split_grid

# Integers that were stored with a scale factor are not exact.
_INTEGER_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class LabelMap:
    """The positive labels of one layer of a file, on one mesh or in one volume.

    Attributes:
        path: The file.
        file_grid: The file's whole grid.
        grid: The mesh, volume or parcels. A FreeSurfer `.label` has a `location_count` of 0.
        indices: (n,) indices into `grid`.
        labels: (n,) labels of those locations.
        names: The file's own names by label.
        layer: The layer's name or 1-based number; empty if the file has one layer.
        layer_count: The number of layers in the file.
    """

    path: Path
    file_grid: Grid
    grid: Grid
    indices: NDArray[np.intp]
    labels: NDArray[np.int64]
    names: Mapping[int, str] = field(default_factory=dict)
    layer: str = ""
    layer_count: int = 1

    def applies_to(self, grid: Grid) -> bool:
        """Return whether the map is of the kind and hemisphere of `grid`, whatever its size."""
        is_same_kind = type(grid) is type(self.grid)
        return is_same_kind and get_hemisphere(self.grid) in ("", get_hemisphere(grid))


@dataclass(frozen=True, eq=False)
class _Layer:
    """The (n_locations,) `values` of one volume or map, with its label `names` and its `name`."""

    values: NDArray[Any]
    names: Mapping[int, str] = field(default_factory=dict)
    name: str | None = None


def read_label_maps(path: Path, root: Path, setting: str) -> list[LabelMap]:
    """Read the file `path`, which `setting` names, as a map per layer and segment."""
    with translate_read_errors(path):
        if path.suffix == ".label":
            return [_read_freesurfer_label(path, root)]
        grid, layers = _read_annotation(path) if path.suffix == ".annot" else _read_image(path)
    return list(_split_layers(path, root, identify_mesh(grid, path, root), layers, setting))


def _split_layers(
    path: Path, root: Path, grid: Grid, layers: list[_Layer], setting: str
) -> Iterator[LabelMap]:
    segments = split_grid(path, grid)
    layer_names = [layer.name or "" for layer in layers]
    if "" in layer_names or len(set(layer_names)) < len(layers):
        layer_names = [str(number) for number in range(1, len(layers) + 1)]
    for layer, name in zip(layers, layer_names if len(layers) > 1 else [""], strict=True):
        labels = _round_labels(layer.values, path, setting)
        background = [label for label, text in layer.names.items() if is_background(text)]
        labels[np.isin(labels, background)] = 0
        for segment in segments:
            rows = np.flatnonzero((values := labels[segment.locations]) > 0)
            mesh = identify_space(segment.grid, path, root)
            indices = segment.indices[rows]
            yield LabelMap(path, grid, mesh, indices, values[rows], layer.names, name, len(layers))


def _round_labels(values: NDArray[Any], path: Path, setting: str) -> NDArray[np.int64]:
    """Convert (n_locations,) values to integers, with 0 for NaN."""
    if values.dtype.kind != "f":
        return values.astype(np.int64)
    values = np.where(np.isnan(values), 0, values)
    labels = np.rint(np.nan_to_num(values, posinf=0, neginf=0))
    is_fraction = abs(values - labels) > _INTEGER_TOLERANCE
    if setting == "data.mask":
        is_fraction &= values < 1  # A thresholded map is a mask, unlike a map of probabilities.
    if is_fraction.any():
        raise InputError(
            f"{path} has values that are not integers, such as {values[is_fraction][0]:.3g}. "
            f"`{setting}` needs binary masks or labels. Threshold a probabilistic or statistical "
            "map, and resample labels by nearest neighbor."
        )
    return np.asarray(labels, np.int64)


def _read_image(path: Path) -> tuple[Grid, list[_Layer]]:
    """Read a NIfTI, MGH, GIFTI or CIFTI file."""
    import nibabel

    image: Any = load_image(path)
    if isinstance(image, nibabel.GiftiImage):
        return _read_gifti(image)
    values = np.asarray(image.dataobj)
    if isinstance(image, nibabel.Cifti2Image):
        map_axis: Any = image.header.get_axis(0)
        tables = getattr(map_axis, "label", [{}] * len(values))
        names = [{int(key): str(entry[0]) for key, entry in table.items()} for table in tables]
        layer_names = getattr(map_axis, "name", [""] * len(values))
        layers = list(map(_Layer, values, names, map(str, layer_names)))
        return CiftiGrid(image.header.get_axis(1)), layers
    x, y, z = (int(size) for size in (*values.shape, 1, 1)[:3])
    is_surface = isinstance(image, nibabel.MGHImage) and y == z == 1
    grid = SurfaceGrid(x) if is_surface else VolumeGrid.from_image(image)
    volumes = np.moveaxis(values.reshape(x, y, z, -1), 3, 0)
    return grid, [_Layer(volume.ravel()) for volume in volumes]


def _read_gifti(image: Any) -> tuple[Grid, list[_Layer]]:
    names = {int(label.key): getattr(label, "label", "") or "" for label in image.labeltable.labels}
    layers = [
        _Layer(column, names, array.meta.get("Name"))
        for array in image.darrays
        for column in array.data.reshape(len(array.data), -1).T
    ]
    if len({len(layer.values) for layer in layers}) != 1:
        raise ValueError("its arrays do not have one value per vertex")
    metadata = {**image.darrays[0].meta, **image.meta}
    hemisphere = find_hemisphere(metadata.get("AnatomicalStructurePrimary") or "")
    return SurfaceGrid(len(layers[0].values), hemisphere), layers


def _read_annotation(path: Path) -> tuple[Grid, list[_Layer]]:
    """Read a FreeSurfer `.annot`, in which a vertex has the packed color of its table row."""
    from nibabel.freesurfer.io import read_annot

    # nibabel raises plain exceptions. Its own row indices would give an unlisted color a label.
    with translate_errors(f"Cannot read {path}", "Write it again.", Exception):
        colors, table, names = read_annot(path, orig_ids=True)
    if len(names) < len(table):
        # Unused indices have rows of zeros and no name, unlike a black first entry.
        is_used = table.any(1)
        is_used[0] |= is_used.sum() < len(names)
        table = table[is_used]
    labels, label_names = np.zeros(len(colors), np.int64), {}
    for label, (color, name) in enumerate(zip(table[:, 4], names, strict=True), 1):
        # FreeSurfer takes the first row with the color, and 0 for a vertex without a label.
        labels[(colors == color) & (labels == 0) & (color != 0)] = label
        label_names[label] = name.decode(errors="replace")
    return SurfaceGrid(len(colors)), [_Layer(labels, label_names)]


def _read_freesurfer_label(path: Path, root: Path) -> LabelMap:
    """Read a `.label`: a comment, a count, and a line per vertex that starts with its index."""
    comment, count, *lines = path.read_text(encoding="latin-1").splitlines()
    vertices = np.array([line.split()[0] for line in lines if line.strip()], np.intp)
    if len(vertices) != int(count):
        raise ValueError(f"it announces {int(count):,} vertices, but lists {len(vertices):,}")
    if (vertices < 0).any():
        raise ValueError("it lists points in a volume, not vertices")
    grid = identify_mesh(SurfaceGrid(0), path, root)
    assert isinstance(grid, SurfaceGrid)
    # The file has no vertex count, so only its subject reveals that it is not on a template.
    if not grid.space and re.search(r"from subject (?!\S*fs_?(?:average|LR)|vox2ras)\S", comment):
        grid = replace(grid, space=NATIVE_SPACE)
    vertices = np.unique(vertices)
    return LabelMap(path, grid, grid, vertices, np.ones(len(vertices), np.int64))
