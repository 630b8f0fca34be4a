"""The array of betas in GLMsingle's outputs, and the files that Python writes it to."""

from collections.abc import Collection
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import InputError, format_truncated_list
from datamodules.grids import Grid, Order, VectorGrid, VolumeGrid
from datamodules.io.npy_files import StoredArray, load_pickled_object, read_npy_header
from datamodules.readers.arrays import check_file_size
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.streams import StreamedBetas, check_numeric, open_raw

# The names in GLMsingle for Python and for MATLAB
VARIABLES = ("betasmd", "modelmd")
_OUTPUTS = "a TYPEB, TYPEC or TYPED file, such as TYPED_FITHRF_GLMDENOISE_RR"


class Layout(NamedTuple):
    """The first fields of a `BetasFile`."""

    path: Path
    grid: Grid
    trial_count: int


def find_variable(path: Path, names: Collection[str]) -> str:
    """Return which of a file's variable `names` holds the betas."""
    if "onoffR2" in names and "HRFindex" not in names:
        raise InputError(
            f"{path} is GLMsingle's TYPEA_ONOFF model, which has one beta for all trials. Set "
            f"`data.betas` to {_OUTPUTS}."
        )
    if name := next((name for name in VARIABLES if name in names), None):
        return name
    raise InputError(
        f"{path} has no variable {' or '.join(VARIABLES)}; it has "
        f"{format_truncated_list(names, 12) or 'none'}. Set `data.betas` to {_OUTPUTS}."
    )


def interpret_shape(path: Path, shape: tuple[int, ...], language_order: Order) -> Layout:
    """Interpret `shape` as (x, y, z, trials), (voxels, 1, 1, trials) or (voxels, trials)."""
    # MATLAB drops a last axis of 1, so three axes are one volume.
    if len(shape) not in (2, 4) or shape[-1] == 1:
        raise InputError(
            f"{path} has betas of the shape {shape}, but single trials need (x, y, z, trials) or "
            f"(voxels, trials). GLMsingle's TYPEA_ONOFF has one beta for all trials; set "
            f"`data.betas` to {_OUTPUTS}."
        )
    *sizes, trial_count = map(int, shape)
    if prod(sizes) == max(sizes):
        return Layout(path, VectorGrid(prod(sizes), language_order), trial_count)
    return Layout(path, VolumeGrid((sizes[0], sizes[1], sizes[2])), trial_count)


def describe_raw_array(
    layout: Layout, offset: int, dtype: np.dtype[Any], order: Order
) -> StreamedBetas:
    """Describe an uncompressed array at the byte `offset`, whose last axis is trials."""
    path, grid, trial_count = layout
    check_numeric(path, dtype)
    check_file_size(path, offset + dtype.itemsize * grid.location_count * trial_count)
    open_stream = partial(open_raw, path)
    return StreamedBetas(*layout, open_stream, offset, dtype, order == "F", volume_order=order)


def open_npy_betas(path: Path) -> BetasFile:
    """Open the dict that GLMsingle pickled, or its array of betas saved alone."""
    with path.open("rb") as file:
        array = read_npy_header(file)
        if array.dtype.hasobject:
            content = load_pickled_object(file)
            variables = content if isinstance(content, dict) else {}
            array = variables[name := find_variable(path, variables)]
            if not isinstance(array, StoredArray):
                raise InputError(f"{name} in {path} is not an array. Save it as one.")
    layout = interpret_shape(path, array.shape, "C")
    return describe_raw_array(layout, array.offset, array.dtype, array.order)
