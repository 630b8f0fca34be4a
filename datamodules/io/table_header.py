"""Detection of a table's header and separator."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from datamodules.errors import InputError

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 20
# Of a very wide table, only the header and two rows are searched: their cells are not packed.
_MAX_SEARCHED_LENGTH = 2**18
# A cell that is data rather than a column name: a number or an image file's name.
_VALUE_PATTERN = re.compile(
    r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?|.+\.(jpe?g|png|bmp|gif|tiff?|webp|p[pg]m)"
)


def normalize_text(text: str) -> str:
    """Compose the accents that macOS decomposes, and replace Excel's no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def normalize_name(name: str) -> str:
    """Convert a column name to lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


def take_first_lines(lines: Iterable[str]) -> list[str]:
    """Consume the lines that are searched for a header."""
    first_lines: list[str] = []
    for line in islice(lines, _MAX_TITLE_LINES):
        first_lines.append(line)
        if sum(map(len, first_lines[:-2])) > _MAX_SEARCHED_LENGTH:
            break
    return first_lines


def find_header(path: Path, first_lines: Sequence[str], keys: Sequence[str]) -> tuple[int, str]:
    """Return the index of the header line, which has one of the columns `keys`, and its separator.

    The error for a missing header names the last of `keys`.
    """
    names = {normalize_name(key) for key in keys}
    # Spaces are the last resort, since a title or another column name may contain `key` as a word.
    has_separator = any(separator in line for line in first_lines for separator in _SEPARATORS)
    for separators in [_SEPARATORS] if has_separator else [_SEPARATORS, " "]:
        rows_by_separator = {
            separator: [_split_line(line, separator) for line in first_lines]
            for separator in separators
        }
        matches = [
            (index, separator)
            for index in range(len(first_lines))
            for separator, rows in rows_by_separator.items()
            if not names.isdisjoint(rows[index])
        ]
        candidates = [
            (index, separator)
            for index, separator in matches
            if not any(_is_data_row(rows, index) for rows in rows_by_separator.values())
        ]
        if candidates:
            chosen = candidates[0][1]
            indices = [index for index, separator in candidates if separator == chosen]
            return _select_header(rows_by_separator[chosen], indices, chosen), chosen
    actual = f"its first line is {first_lines[0].strip()[:80]!r}"
    if matches:
        actual += (
            f", and line {matches[0][0] + 1} is a data row. Rename the column, or delete the "
            "lines above the header"
        )
    raise InputError(f"{path} needs a header with a column called '{keys[-1]}', but {actual}.")


def find_header_row(rows: Iterable[Sequence[str]], keys: Sequence[str]) -> int | None:
    """Like `find_header`, but for the rows of a worksheet. Returns None if there is no header."""
    names = {normalize_name(key) for key in keys}
    first_rows = [_normalize_row(row) for row in islice(rows, _MAX_TITLE_LINES)]
    indices = [
        index
        for index, row in enumerate(first_rows)
        if not names.isdisjoint(row) and not _is_data_row(first_rows, index)
    ]
    return _select_header(first_rows, indices, "\t") if indices else None


def _split_line(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = line.split(separator)
    return _normalize_row(cells)


def _normalize_row(cells: Sequence[str]) -> list[str]:
    """Normalize the cells as names, and drop the trailing empty ones."""
    names = [normalize_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _has_values(cells: list[str]) -> bool:
    return any(map(_VALUE_PATTERN.fullmatch, cells))


def _is_data_row(rows: list[list[str]], index: int) -> bool:
    """Return whether `rows[index]` belongs to a table whose header is above it."""
    cells, width = rows[index], max(map(len, rows[index:]))
    # In a header, only the first column (a row index) may be unnamed.
    has_header_above = any(
        1 < len(cells) <= len(row) <= width + 1 and all(row[1:]) and not _has_values(row)
        for row in rows[:index]
    )
    if not has_header_above:
        return False
    is_repeated_below = any(
        cell and cell == cell_below
        for row in rows[index + 1 :]
        for cell, cell_below in zip(cells, row, strict=False)
    )
    # A title is followed by an empty line, or contains a colon or a phrase of several words.
    previous = rows[index - 1]
    follows_title = not previous or any(":" in cell or cell.count("_") > 1 for cell in previous)
    return (
        _has_values(cells) or is_repeated_below or not (follows_title or len(previous) < len(cells))
    )


def _select_header(rows: list[list[str]], indices: list[int], separator: str) -> int:
    """Return the first of `indices` whose row is as wide as the table, which excludes titles."""
    for index in indices:
        width = max(map(len, rows[index + 1 :]), default=0)
        if len(rows[index]) == width or (len(rows[index]) > width and separator != " "):
            return indices[0] if _has_values(rows[index]) else index
    return indices[0]
