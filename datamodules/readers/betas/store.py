"""Extracting one subject's selected betas from their files, into memory or into the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.array_cache import cache_array
from datamodules.limits import check_memory
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.betas.base import BetasFile
from datamodules.threads import map_in_threads

# Modifies one file's (trial_count, n) betas in place.
Conversion = Callable[[BetasFile, NDArray[np.float32]], None]
# Fewer values stay in memory, and are read again by each run.
MIN_CACHED_VALUES = 2**23
# In fewer trials, integer or rounded betas could all be 0 by chance.
_MIN_FIELD_OF_VIEW_TRIALS = 5


def load_betas(blocks: list[list[BetasFile]], locations: list[NDArray[np.intp]]) -> StoredTrials:
    """Read the float32 (n_trials, n_targets) betas of one subject.

    Args:
        blocks: The runs or sessions in trial order. Each has a file per part, such as a hemisphere.
        locations: Each part's selected indices. The parts' columns are concatenated.
    """
    return extract_betas(blocks, locations, _mark_missing_locations, "field of view")


def describe_missing_targets(stored: StoredTrials, blocks: list[list[BetasFile]]) -> list[str]:
    """Return a note on the targets that are missing throughout a block of `load_betas`' result."""
    masks, start = [], 0
    for block in blocks:
        # Evenly spaced trials represent the block, which spares a pass over all betas.
        trials = torch.linspace(0, block[0].trial_count - 1, _MIN_FIELD_OF_VIEW_TRIALS).long()
        masks.append(np.isnan(stored.read_raw(start + trials.unique())).all(0))
        start += block[0].trial_count
    paths = [block[0].path for block, mask in zip(blocks, masks, strict=True) if mask.any()]
    note = (
        f"{np.any(masks, 0).sum():,} of {len(masks[0]):,} targets are 0 or NaN throughout some "
        f"runs or sessions, and count as missing in those: {format_truncated_list(paths, 2)}."
    )
    return [note] if paths else []


def extract_betas(
    blocks: list[list[BetasFile]],
    locations: list[NDArray[np.intp]],
    convert: Conversion,
    conversion_name: str,
) -> StoredTrials:
    """Like `load_betas`, with another conversion. The cache key includes `conversion_name`."""
    shape = sum(block[0].trial_count for block in blocks), sum(map(len, locations))
    values = map_in_threads(partial(_read_block, locations, convert), blocks)
    if shape[0] * shape[1] < MIN_CACHED_VALUES:
        return StoredTrials((np.vstack(list(values)),))
    key = repr([conversion_name, *map(len, locations)]).encode()
    key += np.concatenate(locations, dtype=np.int64).tobytes()
    paths = _list_paths([file for block in blocks for file in block])

    def write_values(file: BinaryIO) -> None:
        for block in tqdm(values, "Reading betas", len(blocks), False, delay=2, disable=None):
            file.write(block.data)

    return StoredTrials((cache_array(paths, key, shape, np.float32, write_values),))


def find_measured_locations(files: list[BetasFile]) -> NDArray[np.bool_]:
    """Return which locations of the files' grid are finite and nonzero in some trial."""
    location_count = files[0].grid.location_count
    if location_count * sum(file.trial_count for file in files) < MIN_CACHED_VALUES:
        return _scan_files(files)

    def write_mask(file: BinaryIO) -> None:
        file.write(_scan_files(files).data)

    path = cache_array(_list_paths(files), b"measured", (location_count,), bool, write_mask)
    return np.asarray(np.load(path))


def _scan_files(files: list[BetasFile]) -> NDArray[np.bool_]:
    is_measured = np.zeros(files[0].grid.location_count, bool)

    def scan_file(file: BetasFile) -> NDArray[np.bool_]:
        if not (mask := is_measured.copy()).all():
            file.mark_measured_locations(mask)
        return mask

    for mask in map_in_threads(scan_file, files):
        is_measured |= mask
    return is_measured


def _list_paths(files: Sequence[BetasFile]) -> list[Path]:
    return [path for file in files for path in (file.path, *file.data_paths)]


def _read_block(
    locations: list[NDArray[np.intp]], convert: Conversion, block: list[BetasFile]
) -> NDArray[np.float32]:
    first_file, edges = block[0], np.cumsum(list(map(len, locations)))
    check_memory(
        4 * first_file.trial_count * int(edges[-1]),
        f"Reading {first_file.path}",
        "Use a smaller mask, or request more memory.",
    )
    values = np.empty((first_file.trial_count, edges[-1]), np.float32)
    for file, indices, part in zip(block, locations, np.hsplit(values, edges[:-1]), strict=True):
        if file.trial_count != len(values):
            raise InputError(
                f"{file.path} has {file.trial_count} trials, but {first_file.path} has "
                f"{len(values)}. Both must hold the same trials."
            )
        if len(indices):
            file.read_betas(indices, part)
            convert(file, part)
    return values


def _mark_missing_locations(file: BetasFile, values: NDArray[np.float32]) -> None:
    """Reject infinite values, and set the locations outside the run's field of view to NaN."""
    peaks = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
    if (is_infinite := np.isinf(peaks)).any():
        trial = np.isinf(values[:, is_infinite.argmax()]).argmax()
        raise InputError(
            f"{file.path} has infinite values at {is_infinite.sum():,} of the selected locations, "
            f"such as in trial {trial + 1}. Replace them with NaN, or exclude them with "
            "`data.mask`."
        )
    if len(values) >= _MIN_FIELD_OF_VIEW_TRIALS and (is_zero := peaks <= file.zero_tolerance).any():
        np.copyto(values, np.nan, where=is_zero)
