"""Reading the rows of a delimited text file, and packing rows from any source."""

import codecs
import csv
import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.io.packed_cells import BLOCK_CELL_COUNT, PackedCells
from datamodules.io.table_header import find_header, normalize_text, take_first_lines

_BLOCK_LENGTH = 2**16


@dataclass(frozen=True)
class TableContent:
    """A table's column names, its cells, and each row's line or row number."""

    header: list[str]
    cells: PackedCells
    index: "pd.Index[int]"


class RowWidthError(Exception):
    """A row has fewer cells than the header, or values to the right of it."""

    def __init__(self, line: int, cell_count: int, width: int) -> None:
        self.line, self.cell_count, self.width = line, cell_count, width


def read_text_file(path: Path, keys: Sequence[str]) -> TableContent:
    """Read a file in UTF-8, UTF-16 or Windows-1252 whose header has one of the columns `keys`."""
    with path.open("rb") as file:
        if (prefix := file.read(4)) in (b"", codecs.BOM_UTF8):
            raise InputError(
                f"{path} holds no text. It needs a header with a column called '{keys[-1]}'."
            )
    # The first candidate covers UTF-8, and UTF-16 with or without a BOM. Latin-1 decodes any bytes,
    # which rules out statistical detection: that misreads short tables.
    for encoding in (json.detect_encoding(prefix), "windows-1252"):
        with suppress(UnicodeError):
            return _read_lines(path, encoding, keys)
    return _read_lines(path, "latin-1", keys)


def pack_rows(source: str, rows: Iterator[tuple[int, list[str]]]) -> TableContent:
    """Strip and pack numbered rows, of which the first is the header. Empty rows are skipped."""
    header = [name.strip() for name in next(rows)[1]]
    width = max(index for index, name in enumerate(header) if name) + 1
    packed, line_numbers = PackedCells(width), array("i")
    cells: list[str] = []

    def flush_cells() -> None:
        if cells:
            stripped = np.fromiter(map(str.strip, cells), object, len(cells))
            packed.append_rows(stripped.reshape(-1, width))
            cells.clear()

    for line, row in rows:
        if not (row and (row[0].strip() or "".join(row).strip())):
            continue
        if len(row) != width:
            if len(row) < width or "".join(row[width:]).strip():
                raise RowWidthError(line, len(row), width)
            del row[width:]
        cells.extend(row)
        line_numbers.append(line)
        if len(cells) >= BLOCK_CELL_COUNT:
            flush_cells()
    flush_cells()
    if not line_numbers:
        raise InputError(f"{source} has a header but no rows.")
    span = range(line_numbers[0], line_numbers[-1] + 1)
    index = pd.Index(span if len(span) == len(line_numbers) else np.array(line_numbers, np.int64))
    return TableContent(header[:width], packed, index)


def pack_frame(frame: pd.DataFrame) -> TableContent:
    """Pack a DataFrame of strings as it is."""
    packed, cells = PackedCells(frame.shape[1]), frame.to_numpy(object)
    step = max(1, BLOCK_CELL_COUNT // max(1, packed.column_count))
    for start in range(0, len(cells), step):
        packed.append_rows(cells[start : start + step])
    return TableContent(frame.columns.tolist(), packed, frame.index)


def _read_lines(path: Path, encoding: str, keys: Sequence[str]) -> TableContent:
    with path.open(encoding=encoding) as file:
        # Rows in Windows-1252 may have been appended to a file with a UTF-8 BOM.
        first_line = file.readline().removeprefix(codecs.BOM_UTF8.decode("latin-1"))
        blocks = chain([[first_line]], iter(partial(file.readlines, _BLOCK_LENGTH), []))
        lines = chain.from_iterable(
            block if all(map(str.isascii, block)) else map(normalize_text, block)
            for block in blocks
        )
        first_lines = take_first_lines(lines)
        start, separator = find_header(path, first_lines, keys)
        remaining = chain(first_lines[start:], lines)
        reader = csv.reader(remaining, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            return pack_rows(str(path), ((start + reader.line_num, row) for row in reader))
        except csv.Error as error:
            line = start + reader.line_num
            raise InputError(f"{path}, line {line}: {error}. Check its quotation marks.") from error
        except RowWidthError as error:
            raise InputError(
                f"{path}, line {error.line}: {error.cell_count} cells, but the header has "
                f"{error.width}. Give every line {error.width} cells, and quote the cells that "
                f"contain {separator!r}."
            ) from None
