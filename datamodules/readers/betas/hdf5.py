"""Betas in HDF5 files, which include MATLAB's -v7.3."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.grids import Order
from datamodules.readers.betas.base import TILE_VALUES, BetasFile, Tile
from datamodules.readers.betas.glmsingle import (
    Layout,
    describe_raw_array,
    find_variable,
    interpret_shape,
)
from datamodules.readers.betas.streams import check_numeric
from numerics.arrays import split_range


@dataclass(frozen=True, eq=False)
class ChunkedBetas(BetasFile):
    """The dataset `variable`. Its axes are reversed if `volume_order` is F."""

    variable: str

    def iterate_tiles(self, is_required: NDArray[np.bool_]) -> Iterator[Tile]:
        """Yield slabs of whole chunks, so that each chunk is decompressed once."""
        with h5py.File(self.path, rdcc_nbytes=0) as file:
            dataset = file[self.variable]
            trial_axis = 0 if self.volume_order == "F" else dataset.ndim - 1
            # A slab of the slowest spatial axis is a range of locations in the file's order.
            spatial_axes = [axis for axis in range(dataset.ndim) if axis != trial_axis]
            slab_axis = min(spatial_axes, key=lambda axis: dataset.shape[axis] == 1)
            slab_count, chunk_shape = dataset.shape[slab_axis], dataset.chunks or dataset.shape
            slab_size = len(is_required) // slab_count
            trial_step, slab_step = chunk_shape[trial_axis], chunk_shape[slab_axis]
            slab_step *= max(1, TILE_VALUES // (trial_step * slab_step * slab_size))
            tile_width = min(slab_step, slab_count) * slab_size
            trial_step *= max(1, TILE_VALUES // (trial_step * tile_width))
            index = [slice(None)] * dataset.ndim
            for trials, slabs in product(
                split_range(self.trial_count, trial_step), split_range(slab_count, slab_step)
            ):
                if is_required[slabs.start * slab_size : slabs.stop * slab_size].any():
                    index[trial_axis], index[slab_axis] = trials, slabs
                    values = np.moveaxis(dataset[tuple(index)], trial_axis, 0)
                    values = values.reshape(len(values), -1)
                    yield Tile(trials.start, slabs.start * slab_size, values)


def open_hdf5_betas(path: Path) -> BetasFile:
    """Open GLMsingle's betas, which MATLAB writes with reversed axes."""
    with h5py.File(path) as file:
        dataset = file[name := find_variable(path, list(file))]
        if not isinstance(dataset, h5py.Dataset):
            raise InputError(f"{name} in {path} is not a full array. Save it as one.")
        if dataset.file != file or dataset.is_virtual or dataset.external:
            raise InputError(f"{name} in {path} links to other files. Set `data.betas` to those.")
        is_matlab = path.suffix.lower() == ".mat" or "MATLAB_class" in dataset.attrs
        order: Order = "F" if is_matlab else "C"
        shape = (dataset.shape or ())[:: -1 if is_matlab else 1]
        return describe_dataset(interpret_shape(path, shape, order), dataset, order)


def describe_dataset(layout: Layout, dataset: h5py.Dataset, order: Order) -> BetasFile:
    """Describe a `dataset` of `layout.path`, whose axes are reversed if `order` is F."""
    # Reading a contiguous dataset directly avoids h5py's global lock.
    if (offset := dataset.id.get_offset()) is not None:
        return describe_raw_array(layout, offset, dataset.dtype, order)
    check_numeric(layout.path, dataset.dtype)
    return ChunkedBetas(*layout, dataset.name, volume_order=order)
