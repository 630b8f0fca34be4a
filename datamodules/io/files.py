"""Atomic file writes: a partially written file never appears under its final name."""

import errno
import io
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from datamodules.io.manifest import Manifest
from datamodules.provenance import get_active_provenance

PARTIAL_SUFFIX = ".partial"
# Matches the temporary files of `write_atomically`.
PARTIAL_PATTERN = f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """Replace the error of a full disk or an exceeded quota by one that names `path` and a fix."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise OSError(
            f"There is no room for {path}: {os.strerror(error.errno or 0)}. Free disk space and "
            "run the command again; completed work is reused."
        ) from error


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is removed if not.

    In a run directory, the manifest records the new file and protects the user's files.
    `durable` calls `fsync` before renaming, so that a power failure leaves no empty file.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with explain_full_disk(path):
            yield temporary_path
            # The manifest hashes the file while the disk stores it.
            with ThreadPoolExecutor(1) as pool:
                flush = pool.submit(_flush_to_disk, temporary_path) if durable else None
                if manifest := Manifest.find(path):
                    manifest.record({temporary_path: path})
            if flush:
                flush.result()
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file)


@contextmanager
def open_atomic_stream(path: Path) -> Iterator[io.FileIO]:
    """Open a binary stream that a compiled library can write, and commit it atomically."""
    with write_atomically(path) as temporary_path, _DeferredErrorFile(temporary_path, "w+") as file:
        try:
            yield file
        finally:
            if file.error:
                raise file.error


@contextmanager
def open_atomic_hdf5(path: Path) -> Iterator[h5py.File]:
    """Create an HDF5 file atomically, with the active provenance as its attributes."""
    # The chunk cache would only copy the values once more.
    with open_atomic_stream(path) as stream, h5py.File(stream, "w", rdcc_nbytes=0) as file:
        yield file
        file.attrs.update(get_active_provenance().fields)


class _DeferredErrorFile(io.FileIO):
    """Stores write errors instead of raising: torch masks them, and h5py ignores them or aborts."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = view = memoryview(content).cast("B")
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return len(view)

    def readinto(self, buffer: Any) -> int:
        # Zero-fill short reads: HDF5 would interpret uninitialized memory as file addresses.
        view = memoryview(buffer).cast("B")
        byte_count = super().readinto(view)
        view[byte_count:] = bytes(len(view) - byte_count)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0
