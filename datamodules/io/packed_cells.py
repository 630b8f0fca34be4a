"""Compressed storage of a table's cells. As Python strings, they take 15 times the file's size."""

import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

# Follows each packed cell but the last. Text files are read with universal newlines, so it occurs
# in none of their cells.
CELL_SEPARATOR = "\r"
# The number of cells that are decoded at once
BLOCK_CELL_COUNT = 2**16
# A wider table has several columns per strip, so that its compressed blocks are not tiny.
_MAX_STRIP_COUNT = 64


@dataclass(frozen=True)
class TextBlock:
    """Some rows of some requested columns.

    Attributes:
        rows: The row indices.
        columns: Indices into the requested columns.
        text: The cells in row-major order, joined by `CELL_SEPARATOR`.
    """

    rows: slice
    columns: list[int]
    text: str


class PackedCells:
    """A matrix of strings, stored in strips of adjacent columns that are decoded separately."""

    def __init__(self, column_count: int) -> None:
        self.column_count = column_count
        self.first_row: list[str] = []
        self._strip_width = max(1, -(-column_count // _MAX_STRIP_COUNT))
        # Per call of `append_rows`, the compressed strips and their byte offsets. Unlike memory
        # from `malloc`, a mapping returns to the system when the table is deleted.
        self._blocks: list[tuple[mmap.mmap, list[int]]] = []
        self._row_counts: list[int] = []

    def append_rows(self, cells: NDArray[Any]) -> None:
        """Append an (n_rows, column_count) array of strings, with n_rows above 0."""
        self.first_row = self.first_row or cells[0].tolist()
        self._row_counts.append(len(cells))
        parts = []
        for start in range(0, self.column_count, self._strip_width):
            texts = cells[:, start : start + self._strip_width].ravel().tolist()
            if (text := CELL_SEPARATOR.join(texts)).count(CELL_SEPARATOR) >= len(texts):
                text = CELL_SEPARATOR.join(cell.replace(CELL_SEPARATOR, "\n") for cell in texts)
            parts.append(isal_zlib.compress(text.encode(errors="surrogatepass"), 1))
        offsets = list(accumulate(map(len, parts), initial=0))
        buffer = mmap.mmap(-1, max(1, offsets[-1]))
        buffer.write(b"".join(parts))
        self._blocks.append((buffer, offsets))

    def iter_blocks(self, columns: Sequence[int]) -> Iterator[TextBlock]:
        """Decode `columns` strip by strip, and each strip from its first row to its last."""
        positions_by_start = defaultdict(list)
        for position, column in enumerate(columns):
            positions_by_start[column - column % self._strip_width].append(position)
        row_edges = list(accumulate(self._row_counts, initial=0))
        # Each call of `append_rows` added about BLOCK_CELL_COUNT cells to all strips together.
        step = max(1, self.column_count // self._strip_width)
        block_edges = [*range(0, len(self._row_counts), step), len(self._row_counts)]
        for start, positions in positions_by_start.items():
            width = min(self._strip_width, self.column_count - start)
            offsets = [columns[position] - start for position in positions]
            strip = start // self._strip_width
            for first, last in pairwise(block_edges):
                parts = (
                    isal_zlib.decompress(buffer[edges[strip] : edges[strip + 1]])
                    for buffer, edges in self._blocks[first:last]
                )
                text = CELL_SEPARATOR.encode().join(parts).decode(errors="surrogatepass")
                if offsets != list(range(width)):
                    cells = split_cells(text).reshape(-1, width)[:, offsets]
                    text = CELL_SEPARATOR.join(cells.ravel().tolist())
                yield TextBlock(slice(row_edges[first], row_edges[last]), positions, text)


def split_cells(text: str) -> NDArray[np.object_]:
    """Split the text of a `TextBlock` into a flat array of strings."""
    return np.array(text.split(CELL_SEPARATOR), object)
