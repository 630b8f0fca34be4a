"""The disk cache of arrays that are extracted from files which are slow to read by trial."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import DTypeLike

from datamodules.errors import InputError
from datamodules.io.feature_cache import get_cache_root
from datamodules.io.files import write_atomically
from datamodules.limits import check_disk_space
from numerics.arrays import split_range

# Increment it with any change to the values that a reader extracts.
_VERSION = 1
_CHECKSUM_BYTES = 8
_READ_BYTES = 2**18


def cache_array(
    paths: Iterable[Path],
    key: bytes,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    write_values: Callable[[BinaryIO], None],
) -> Path:
    """Return a cached .npy file in C order. If it is missing or corrupt, one process writes it.

    Args:
        paths: The files that the values come from.
        key: Everything else that the values depend on.
        shape: The array's shape.
        dtype: The array's dtype.
        write_values: Writes all values to a readable file that is positioned after the header.
    """
    paths, dtype = list(paths), np.dtype(dtype)
    stats = read_file_stats(paths)
    digest = hashlib.sha256(json.dumps([_VERSION, shape, dtype.str, stats]).encode() + key)
    path = get_cache_root() / "betas" / f"{digest.hexdigest()[:32]}.npy"
    if _is_intact(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # Other ranks wait, instead of writing copies. The atomic write is correct without the lock.
    with FileLock(lock_path := path.with_suffix(".lock")):
        if not _is_intact(path):
            fix = "Free disk space, or set VENTRALIS_CACHE."
            check_disk_space({path.parent: dtype.itemsize * prod(shape)}, fix)
            with write_atomically(path, durable=False) as temporary_path:
                _write_array(temporary_path, shape, dtype, write_values)
                for before, after in zip(stats, read_file_stats(paths), strict=True):
                    if before != after:
                        raise InputError(f"{before[0]} changed while it was read. Run this again.")
    with suppress(OSError):
        lock_path.unlink()
    return path


def _write_array(
    path: Path,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    write_values: Callable[[BinaryIO], None],
) -> None:
    """Write a .npy file and append its checksum, which is faster than waiting for `fsync`."""
    with path.open("w+b") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        write_values(file)
        file.write(_compute_checksum(file, file.seek(0, os.SEEK_END)))


def _is_intact(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return _compute_checksum(file, file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES) == file.read()
    return False


def _compute_checksum(file: BinaryIO, byte_count: int) -> bytes:
    """Hash the first `byte_count` bytes, and leave `file` after them."""
    checksum = xxhash.xxh3_64()
    file.seek(0)
    for chunk in split_range(byte_count, _READ_BYTES):
        checksum.update(file.read(chunk.stop - chunk.start))
    return checksum.digest()


def read_file_stats(paths: list[Path]) -> list[tuple[str, int, int, int]]:
    """Return each file's path, size and times in ns, for a cache key."""
    # `cp -p` and `rsync -t` can replace a file and keep its size and mtime, but not its ctime.
    stats = ((str(path.resolve()), path.stat()) for path in paths)
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
