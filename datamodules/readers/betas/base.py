"""The interface of one file of betas, in any format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.grids import Grid, Order, VolumeGrid
from datamodules.readers.betas.images import translate_read_errors
from numerics.arrays import split_range

# A tile of this many values stays in the CPU's cache.
TILE_VALUES = 2**19


class Tile(NamedTuple):
    """A part of a file's (trials, locations) matrix, whose locations are in the file's order.

    `values` is in the file's dtype, and the next tile may overwrite it.
    """

    first_trial: int
    first_location: int
    values: NDArray[Any]


@dataclass(frozen=True, eq=False)
class BetasFile(ABC):
    """A file whose header has been read. Its values stay on disk.

    Attributes:
        volume_order: How the file flattens a `VolumeGrid`.
        data_paths: Further files that hold the values, such as the .img of a .hdr.
        zero_tolerance: The largest magnitude that a 0 can have after quantization to integers.
    """

    path: Path
    grid: Grid
    trial_count: int
    volume_order: Order = field(default="C", kw_only=True)
    data_paths: tuple[Path, ...] = field(default=(), kw_only=True)
    zero_tolerance: float = field(default=0.0, kw_only=True)

    @abstractmethod
    def iterate_tiles(self, is_required: NDArray[np.bool_]) -> Iterator[Tile]:
        """Yield tiles that cover at least the locations of `is_required`, in the file's order.

        Either all tiles span all locations, or none does.
        """

    def read_betas(self, locations: NDArray[np.intp], output: NDArray[np.float32]) -> None:
        """Read the (n,) indices `locations` of `grid` into the (trial_count, n) `output`."""
        indices = self._get_file_indices()[locations]
        is_required = np.zeros(self.grid.location_count, bool)
        is_required[indices] = True
        sorted_indices = None
        with translate_read_errors(self.path), np.errstate(over="ignore"):
            for first_trial, first_location, values in self.iterate_tiles(is_required):
                rows = output[first_trial : first_trial + len(values)]
                if values.shape[1] == len(is_required):
                    _take_columns(values, indices, rows)
                    continue
                # Writing to scattered columns is slow, so they are sorted now and permuted below.
                sorted_indices = np.sort(indices) if sorted_indices is None else sorted_indices
                bounds = first_location, first_location + values.shape[1]
                columns = slice(*sorted_indices.searchsorted(bounds))
                _take_columns(values, sorted_indices[columns] - first_location, rows[:, columns])
        if sorted_indices is not None and not np.array_equal(sorted_indices, indices):
            permutation = sorted_indices.searchsorted(indices)
            for trials in split_range(len(output), max(1, TILE_VALUES // len(indices))):
                _take_columns(output[trials].copy(), permutation, output[trials])

    def mark_measured_locations(self, is_measured: NDArray[np.bool_]) -> None:
        """Set `is_measured` at the grid's locations that are finite and nonzero in some trial."""
        indices, is_required = self._get_file_indices(), np.empty_like(is_measured)
        is_required[indices] = ~is_measured
        with translate_read_errors(self.path):
            for _, first_location, values in self.iterate_tiles(is_required):
                has_value = (np.isfinite(values) & (abs(values) > self.zero_tolerance)).any(0)
                is_required[first_location : first_location + len(has_value)] &= ~has_value
                if not is_required.any():
                    break
        is_measured[:] = ~is_required[indices]

    def _get_file_indices(self) -> NDArray[np.intp]:
        """Return each location's index in the file's order."""
        grid = self.grid
        shape = grid.shape if isinstance(grid, VolumeGrid) else (grid.location_count,)
        return _compute_flat_indices(shape, self.volume_order)


@lru_cache(2)
def _compute_flat_indices(shape: tuple[int, ...], order: Order) -> NDArray[np.intp]:
    return np.arange(np.prod(shape)).reshape(shape, order=order).ravel()


def _take_columns(values: NDArray[Any], indices: NDArray[np.intp], output: NDArray[Any]) -> None:
    """Assign `values[:, indices]` to `output`, in the fastest way for their memory layouts."""
    if not values.flags.c_contiguous:
        output[:] = values.T.take(indices, 0).T
    elif values.dtype == output.dtype and output.flags.c_contiguous:
        values.take(indices, 1, output, "clip")  # The default mode would buffer the output.
    else:
        output[:] = values.take(indices, 1)
