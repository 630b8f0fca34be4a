"""Reading an array's bytes in tiles, from a file or from a stream that is decoded on the fly."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip_threaded, isal_zlib
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.readers.betas.base import TILE_VALUES, BetasFile, Tile
from numerics.arrays import split_range

CHUNK_BYTES = 2**20
# Narrower tiles make the transposition to (trials, locations) slow.
_MIN_TILE_LOCATIONS = 64


@dataclass(frozen=True, eq=False)
class StreamedBetas(BetasFile):
    """Betas that are one contiguous array of bytes, possibly compressed.

    Attributes:
        open_stream: Opens a stream, in which the array starts at the byte `offset`.
        is_trial_major: Whether a trial's values are adjacent. Otherwise a location's are.
        scaling: The slope and intercept that convert the stored values.
    """

    open_stream: Callable[[], AbstractContextManager[io.BufferedIOBase]]
    offset: int
    dtype: np.dtype[Any]
    is_trial_major: bool
    scaling: tuple[float, float] = field(default=(1.0, 0.0), kw_only=True)

    def iterate_tiles(self, is_required: NDArray[np.bool_]) -> Iterator[Tile]:
        """Yield the tiles in the order of the stream."""
        shape, (slope, intercept) = (self.trial_count, len(is_required)), self.scaling
        with self.open_stream() as stream:
            skip_bytes(stream, self.offset)
            for tile in read_tiles(stream, shape, self.dtype, self.is_trial_major):
                if self.scaling == (1, 0):
                    yield tile
                else:
                    yield tile._replace(values=tile.values * np.float64(slope) + intercept)
            # A compressed stream verifies its checksum at its end, after any padding or footer.
            stream.read(CHUNK_BYTES)


def check_numeric(path: Path, dtype: np.dtype[Any]) -> None:
    """Raise `InputError` unless `dtype` holds real numbers."""
    if dtype.kind not in "fiu":
        raise InputError(f"{path} holds {dtype}, but betas are real numbers. Correct `data.betas`.")


def read_tiles(
    stream: io.BufferedIOBase, shape: tuple[int, int], dtype: np.dtype[Any], is_trial_major: bool
) -> Iterator[Tile]:
    """Read a matrix whose `shape` is (trials, locations) from the position of `stream`."""
    row_count, column_count = shape if is_trial_major else shape[::-1]
    step = max(1 if is_trial_major else _MIN_TILE_LOCATIONS, TILE_VALUES // column_count)
    buffer = np.empty((min(step, row_count), column_count), dtype)
    for rows in split_range(row_count, step):
        values = buffer[: rows.stop - rows.start]
        if stream.readinto(values.reshape(-1).view(np.uint8).data) < values.nbytes:
            raise EOFError(f"it ends before its {row_count * column_count:,} values")
        yield Tile(rows.start, 0, values) if is_trial_major else Tile(0, rows.start, values.T)


def skip_bytes(stream: io.BufferedIOBase, byte_count: int) -> None:
    """Advance `stream`, which need not be seekable."""
    if stream.seekable():
        stream.seek(byte_count, io.SEEK_CUR)
    else:
        stream.read(byte_count)


def open_chunk_stream(chunks: Iterable[bytes]) -> io.BufferedIOBase:
    """Return a stream of the concatenated `chunks`."""
    return io.BufferedReader(_ChunkStream(iter(chunks)))


def inflate_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress one zlib or gzip stream in pieces of bounded size. Later bytes are ignored."""
    decompressor = isal_zlib.decompressobj(isal_zlib.MAX_WBITS | 32)  # 32 detects the header.
    for chunk in chunks:
        while piece := decompressor.decompress(chunk, CHUNK_BYTES):
            yield piece
            chunk = decompressor.unconsumed_tail
        if decompressor.eof:
            return
    raise EOFError("its compressed data is incomplete")


def open_raw(path: Path) -> io.BufferedIOBase:
    """Open an uncompressed file."""
    return path.open("rb")


def open_gzip(path: Path) -> io.BufferedIOBase:
    """Open a gzip file, which another thread decompresses while the caller selects locations."""
    open_threaded: Callable[..., io.BufferedIOBase] = igzip_threaded.open
    return open_threaded(path, block_size=CHUNK_BYTES // 2)


@contextmanager
def open_inflated(path: Path, offset: int) -> Iterator[io.BufferedIOBase]:
    """Open the zlib stream that starts at the byte `offset` of `path`."""
    with path.open("rb") as file:
        file.seek(offset)
        yield open_chunk_stream(inflate_chunks(iter(partial(file.read, CHUNK_BYTES // 4), b"")))


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._remainder = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._remainder or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(chunk))
        buffer[:byte_count], self._remainder = chunk[:byte_count], chunk[byte_count:]
        return byte_count
