"""Parsing a table's cells as numbers, and storing short numbers in few bytes."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.io.packed_cells import CELL_SEPARATOR, TextBlock, split_cells

MISSING_TEXTS = ["", "na", "nan", "n/a", "#n/a", "null", "none", "."]
_MISSING_SPELLINGS = [
    "".join(letters)
    for text in MISSING_TEXTS
    for letters in product(*({letter, letter.upper()} for letter in text))
]
# These patterns match after a separator, and up to the next one. "1,234" is 1234 or 1.234,
# depending on the locale.
_DECIMAL_COMMA_PATTERN = re.compile(r"\r(?![-+]?[1-9]\d{0,2},\d{3}\r)[^\r,]*,")
_DECIMAL_POINT_PATTERN = re.compile(r"\r[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?\r")
# Shorter text is not worth the setup time of `read_csv`, which parses three times faster.
_MIN_READ_CSV_LENGTH = 2**14
# The integer types and divisors of `DecimalArray`, from the narrowest
_FORMATS = list(product((np.int8, np.int16, np.int32), (10.0**power for power in range(10))))
# A block, and its (n_rows, n_columns) values
NumberBlock = tuple[TextBlock, NDArray[np.float64]]


def parse_blocks(read_blocks: Callable[[], Iterable[TextBlock]]) -> Iterator[NumberBlock]:
    """Parse blocks of cells. Missing values become NaN, and invalid cells infinite."""

    def has_match(pattern: re.Pattern[str], character: str) -> bool:
        texts = (block.text for block in read_blocks() if character in block.text)
        return any(pattern.search(f"\r{_replace_minus(text)}\r") for text in texts)

    # Commas are decimal separators if one cannot separate thousands and no number has a point.
    has_decimal_commas = None
    for block in read_blocks():
        text = _replace_minus(block.text)
        if "," in text:
            if has_decimal_commas is None:
                has_points = has_match(_DECIMAL_POINT_PATTERN, ".")
                has_decimal_commas = not has_points and has_match(_DECIMAL_COMMA_PATTERN, ",")
            text = text.replace(",", ".") if has_decimal_commas else text
        yield block, _parse_text(text).reshape(-1, len(block.columns))


@dataclass(frozen=True)
class DecimalArray:
    """A float64 matrix that stores short decimals, such as 0.25, as integers without loss.

    Attributes:
        stored: The values times `divisor`, with the integer type's minimum for NaN; or float64.
        divisor: A power of 10, or None if `stored` holds the values themselves.
    """

    stored: NDArray[Any]
    divisor: float | None = None

    @classmethod
    def from_blocks(
        cls, read_blocks: Callable[[], Iterable[NumberBlock]], shape: tuple[int, int]
    ) -> Self:
        """Store the blocks in the narrowest format, starting again when one needs a wider one."""
        formats = _FORMATS
        while formats:
            dtype, divisor = formats[0]
            stored = np.empty(shape, dtype)
            for block, values in read_blocks():
                if (integers := _encode_decimals(values, dtype, divisor)) is None:
                    formats = [
                        item for item in formats if _encode_decimals(values, *item) is not None
                    ]
                    break
                stored[block.rows, block.columns] = integers
            else:
                return cls(stored, divisor)
        return cls(join_blocks(read_blocks(), shape, np.float64))

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and columns."""
        return self.stored.shape

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: Any) -> NDArray[np.float64]:
        stored: NDArray[Any] = self.stored[index]
        if self.divisor is None:
            return stored
        # Both operands are exact, so the quotient is rounded as the parser rounds the decimal.
        values: NDArray[np.float64] = stored / self.divisor
        values[stored == np.iinfo(stored.dtype).min] = np.nan
        return values


def join_blocks(blocks: Iterable[NumberBlock], shape: tuple[int, int], dtype: Any) -> NDArray[Any]:
    """Copy `blocks` into one array. Values beyond the range of `dtype` become infinite."""
    array = np.empty(shape, dtype)
    for block, values in blocks:
        with np.errstate(over="ignore"):
            array[block.rows, block.columns] = values
    return array


def _encode_decimals(
    values: NDArray[np.float64], dtype: Any, divisor: float
) -> NDArray[np.float64] | None:
    """Return `values` as in `DecimalArray.stored`, or None if that would change one."""
    limits, is_missing = np.iinfo(dtype), np.isnan(values)
    integers = np.rint(values.clip(-limits.max / divisor, limits.max / divisor) * divisor)
    is_exact = ((integers / divisor == values) | is_missing).all()
    return np.where(is_missing, limits.min, integers) if is_exact else None


def _replace_minus(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")


def _parse_text(text: str) -> NDArray[np.float64]:
    # `read_csv` would end a cell at either control character.
    if len(text) >= _MIN_READ_CSV_LENGTH and "\0" not in text and "\x01" not in text:
        with suppress(ValueError):
            # The first line, a float, prevents Booleans from being converted.
            column = pd.read_csv(
                io.BytesIO(f"0.0\r{text}\r".encode()),
                sep="\x01",
                lineterminator=CELL_SEPARATOR,
                quoting=csv.QUOTE_NONE,
                header=None,
                dtype=np.float64,
                na_values=_MISSING_SPELLINGS,
                keep_default_na=False,
                skip_blank_lines=False,
                low_memory=False,
            )
            return column.to_numpy(np.float64)[1:, 0]
    cells = split_cells(text)
    values = np.asarray(pd.to_numeric(cells, errors="coerce"), np.float64)
    unparsed = np.flatnonzero(np.isnan(values))
    values[[index for index in unparsed if cells[index].lower() not in MISSING_TEXTS]] = np.inf
    return values
