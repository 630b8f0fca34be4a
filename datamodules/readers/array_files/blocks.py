"""Copies a response array, block by block, into an array that is fast to read by trial."""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from datamodules.errors import InputError
from datamodules.io.array_cache import cache_array
from datamodules.limits import MAX_AXIS_LENGTH, check_array_shape
from datamodules.readers.array_files.axes import ROLES, ResponseArray
from datamodules.readers.array_files.variables import ArrayFile, translate_read_errors
from datamodules.readers.arrays import StoredTrials
from numerics.arrays import split_range
from numerics.memory import get_memory_limit

# A smaller array stays in memory, and is read again by each run.
MIN_CACHED_BYTES = 2**27
_BLOCK_VALUE_COUNT = 2**22


def load_responses(file: ArrayFile, array: ResponseArray, has_bins: bool) -> StoredTrials:
    """Read (n_trials, n_units[, n_bins]) values. The repeats of an image are consecutive rows."""
    variable, name = array.variable, f"{file.path}, '{array.variable.name}'"
    check_array_shape(file.path, variable.shape, MAX_AXIS_LENGTH)
    with translate_read_errors(file.path):
        values = variable.open_values()
        dtype = variable.decode_values(np.zeros(0, values.dtype)).dtype
    lengths = image_count, repeat_count, unit_count, bin_count = tuple(map(array.get_length, ROLES))
    shape = (image_count * repeat_count, unit_count, *[bin_count] * has_bins)
    byte_count = dtype.itemsize * prod(shape)
    stored_roles = array.roles[: values.ndim][:: -1 if variable.is_reversed else 1]
    # The result's axes in the order of storage. An axis of length 1 may have no role.
    order = [ROLES.index(role) for role in stored_roles if role]
    order += [axis for axis in range(len(ROLES)) if axis not in order]

    def copy_blocks(open_output: Callable[[], NDArray[Any]]) -> None:
        blocks = list(_split_blocks(values.shape, getattr(values, "chunks", None)))
        for index in tqdm(blocks, f"Reading {file.path.name}", leave=False, delay=2, disable=None):
            with translate_read_errors(file.path):
                block = variable.decode_values(values[index])
            if dtype.kind == "f" and np.isinf(block).any():
                raise InputError(f"{name} has infinite values. Mark missing values with NaN.")
            # Only axes of length 1 are added or removed, so the reshaped array is a view.
            open_output().transpose(order).reshape(values.shape)[index] = block

    def read_into_memory() -> NDArray[Any]:
        copy_blocks((output := np.empty(lengths, dtype)).view)
        return output.reshape(shape)

    def write_values(stream: BinaryIO) -> None:
        # A block may touch every page of the output, which the disk would then write repeatedly.
        if byte_count < get_memory_limit() / 2:
            stream.write(read_into_memory().data)
            return
        offset = stream.tell()
        # A write to a memory map on a full disk would end the process instead of raising.
        for chunk in split_range(byte_count, _BLOCK_VALUE_COUNT):
            stream.write(bytes(chunk.stop - chunk.start))
        stream.flush()
        # A new mapping per block releases the pages of the previous one.
        copy_blocks(lambda: np.memmap(stream, dtype, "r+", offset, lengths))

    if byte_count < MIN_CACHED_BYTES:
        return StoredTrials((read_into_memory(),), has_bins=has_bins, name=name)
    path = cache_array(
        [file.path], repr([variable.name, array.roles]).encode(), shape, dtype, write_values
    )
    return StoredTrials((path,), has_bins=has_bins, name=name)


def _split_blocks(
    shape: tuple[int, ...], chunk_shape: tuple[int, ...] | None
) -> Iterator[tuple[slice, ...]]:
    """Yield blocks of whole chunks, so that each chunk is decompressed once, in storage order."""
    block_shape = list(map(min, shape, chunk_shape or [1] * len(shape)))
    for axis in reversed(range(len(shape))):
        factor = max(1, _BLOCK_VALUE_COUNT // prod(block_shape))
        block_shape[axis] = min(shape[axis], factor * block_shape[axis])
    return product(*map(split_range, shape, block_shape))
