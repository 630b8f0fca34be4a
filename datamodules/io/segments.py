"""The files of the feature cache: append-only arrays of rows, each with an index.

`NAME.data` holds the rows' bytes. `NAME.index` has a checksummed line of JSON for each block of
rows, with their images' digests and their checksums. The line is written after the rows, so a
block appears whole or not at all.
"""

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from datamodules.io.files import explain_full_disk

DATA_SUFFIX, INDEX_SUFFIX = ".data", ".index"


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive rows of a segment.

    Attributes:
        offset: Of the first row in the data file, in bytes.
        width: The number of values per row.
        rows: Each image's row, by digest.
        checksums: Each row's XXH3 hash.
    """

    segment: "Segment"
    offset: int
    dtype: torch.dtype
    width: int
    rows: dict[str, int]
    checksums: list[int]


# A block, and the index of a row in it
_Location = tuple[Block, int]


class Segment:
    """A data file and its index file, to which only the process that created them appends."""

    def __init__(self, directory: Path, name: str, writer_pid: int | None = None) -> None:
        self.name, self._writer_pid = name, writer_pid
        self.data_path = directory / f"{name}{DATA_SUFFIX}"
        self._index_path = directory / f"{name}{INDEX_SUFFIX}"
        self._indexed_byte_count = 0

    @classmethod
    def create(cls, directory: Path) -> Self:
        """Return an empty segment, whose name sorts after those of older ones."""
        with explain_full_disk(directory):
            directory.mkdir(parents=True, exist_ok=True)
        return cls(directory, f"{time.time_ns():016x}{uuid.uuid4().hex[:16]}", os.getpid())

    @property
    def is_writable(self) -> bool:
        """False in a forked child of the writer, and after the segment was deleted."""
        return self._writer_pid == os.getpid() and self._index_path.exists()

    def append(self, digests: Sequence[str], values: Tensor) -> Block:
        """Write the (len(digests), ...) CPU tensor `values` as one block."""
        values = values.reshape(len(digests), -1).contiguous()
        width = values.shape[1]
        # A contiguous tensor may have any stride along an axis of length 1, which `view` rejects.
        content = values.as_strided(values.shape, (width, 1)).view(torch.uint8).numpy()
        checksums = [xxh3_64_intdigest(row) for row in content]
        with explain_full_disk(self.data_path):
            with self.data_path.open("ab") as file:
                offset = file.tell()
                file.write(content.data)
            dtype_name = str(values.dtype).removeprefix("torch.")
            entry = json.dumps([offset, dtype_name, width, list(digests), checksums]).encode()
            line = b"%s %s\n" % (xxh3_64_hexdigest(entry).encode(), entry)
            with self._index_path.open("ab") as file:
                file.write(line)
        self._indexed_byte_count += len(line)
        return Block(self, offset, values.dtype, width, _index_digests(digests), checksums)

    def read_new_blocks(self) -> Iterator[Block]:
        """Yield the complete blocks that this object has neither yielded nor written before."""
        try:
            with self._index_path.open("rb") as file:
                file.seek(self._indexed_byte_count)
                *lines, _incomplete_line = file.read().split(b"\n")
            if not lines:
                return
            with self.data_path.open("rb") as file:  # On NFS, `stat` may return an outdated size.
                data_byte_count = file.seek(0, os.SEEK_END)
        except OSError:
            return
        for line in lines:
            self._indexed_byte_count += len(line) + 1
            checksum, _, entry = line.partition(b" ")
            if checksum == xxh3_64_hexdigest(entry).encode():
                offset, dtype_name, width, digests, checksums = json.loads(entry)
                dtype = getattr(torch, dtype_name)
                if offset + len(digests) * width * dtype.itemsize <= data_byte_count:
                    yield Block(self, offset, dtype, width, _index_digests(digests), checksums)

    def delete(self) -> None:
        """Remove both files, unless they are another user's or are open on Windows."""
        with suppress(OSError):
            self._index_path.unlink(missing_ok=True)
            self.data_path.unlink(missing_ok=True)


def list_segments(directory: Path) -> list[str]:
    """Return the names of the segments in `directory`, from the oldest to the newest."""
    return sorted(path.stem for path in directory.glob(f"{'[0-9a-f]' * 32}{DATA_SUFFIX}"))


def read_rows(locations: Mapping[int, _Location], width: int) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the keys of the intact rows of `width` values, and those (n, width) rows, per dtype."""
    keys_by_dtype: dict[torch.dtype, list[int]] = {}
    for key, (block, _) in locations.items():
        if block.width == width:
            keys_by_dtype.setdefault(block.dtype, []).append(key)
    for dtype, keys in keys_by_dtype.items():
        values = torch.empty(len(keys), width, dtype=dtype)
        indices = _read_verified_rows([locations[key] for key in keys], values)
        if indices:
            is_complete = len(indices) == len(keys)
            yield [keys[index] for index in indices], values if is_complete else values[indices]


def _index_digests(digests: Sequence[str]) -> dict[str, int]:
    # The caches of all taps share one copy of each digest.
    return {sys.intern(digest): row for row, digest in enumerate(digests)}


def _read_verified_rows(locations: Sequence[_Location], out: Tensor) -> list[int]:
    """Fill the rows of `out`, and return the indices of those that match their checksums."""
    content, indices = out.view(torch.uint8).numpy(), []
    for segment, items in groupby(enumerate(locations), lambda item: item[1][0].segment):
        with suppress(OSError), segment.data_path.open("rb", buffering=0) as file:
            for index, (block, row) in items:
                buffer = content[index]
                file.seek(block.offset + row * len(buffer))
                is_complete = file.readinto(buffer.data) == len(buffer)
                if is_complete and xxh3_64_intdigest(buffer) == block.checksums[row]:
                    indices.append(index)
    return indices
