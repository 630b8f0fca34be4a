"""Detection of sentinel values, such as -999, that encode a missing value."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Conventional codes, the limits of integer types, and the fill values of netCDF and GIS programs.
_MAGNITUDES = (
    *(99, 99.9, 99.99, 888, 999, 999.25, 999.9, 999.99, 8888, 9999, 9999.9, 99999, 999999, 9999999),
    *(2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32, 1e20, 1e30, 9.96921e36, 1e38, 3.4028235e38),
)
_CODES = np.outer((-1, 1), _MAGNITUDES).ravel().astype(np.float32)
# Minimum distance of a code from its column's other values, in multiples of their range. A
# measurement often equals 99, sometimes another integer code, and almost never if it has decimals.
_GAP_TWO_DIGITS, _GAP_AMONG_INTEGERS, _GAP_AMONG_DECIMALS = 5, 3, 0.25
# (n_rows, n_columns[, n_bins]) values in blocks of rows
Blocks = Iterable[NDArray[Any]]


def is_missing_code(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the `values` that equal a common missing-value code."""
    with np.errstate(over="ignore"):
        return np.isin(values.astype(np.float32), _CODES)


def find_missing_code(read_blocks: Callable[[], Blocks]) -> tuple[int, int, str] | None:
    """Return the row, column and description of a code that is an outlier in its column, if any."""
    extremes = _compute_extremes(read_blocks())
    columns = np.flatnonzero(is_missing_code(extremes).any(0))
    if not len(columns):
        return None
    gap_factors = np.full(len(columns), float(_GAP_AMONG_INTEGERS))

    def mask_codes(block: NDArray[Any]) -> NDArray[Any]:
        values = np.where(is_missing_code(block[:, columns]), np.nan, block[:, columns])
        if block.itemsize > 2:  # float16 has no decimals near the codes.
            gap_factors[np.atleast_3d(values % 1 > 0).any((0, 2))] = _GAP_AMONG_DECIMALS
        return values

    minima, maxima = _compute_extremes(map(mask_codes, read_blocks()))
    extremes = extremes[:, columns]
    gaps = np.stack([minima - extremes[0], extremes[1] - maxima])
    min_gaps = np.where(abs(extremes) < 100, _GAP_TWO_DIGITS, gap_factors) * (maxima - minima)
    for extreme_index, index in np.argwhere(is_missing_code(extremes) & (gaps > min_gaps))[:1]:
        code, column = extremes[extreme_index, index], int(columns[index])
        matches = [np.atleast_3d(block)[:, column] == code for block in read_blocks()]
        description = (
            f"{code:.8g} looks like a code for a missing value, as the other values range from "
            f"{minima[index]:.4g} to {maxima[index]:.4g}"
        )
        return int(np.concatenate(matches).any(1).argmax()), column, description
    return None


def _compute_extremes(blocks: Blocks) -> NDArray[np.float64]:
    """Return the (2, n_columns) minima and maxima, ignoring NaN."""
    minima: Any = np.nan
    maxima: Any = np.nan
    for block in blocks:
        # Rows are reduced before bins, because that loop is vectorized.
        bin_axes = tuple(range(1, block.ndim - 1))
        lowest, highest = (
            ufunc.reduce(ufunc.reduce(block), bin_axes) for ufunc in (np.fmin, np.fmax)
        )
        minima = np.fmin(minima, lowest.astype(np.float64))
        maxima = np.fmax(maxima, highest.astype(np.float64))
    return np.stack([minima, maxima])
