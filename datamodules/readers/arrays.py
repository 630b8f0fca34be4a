"""NumPy files: memory-mapped response arrays, and pickled label names."""

from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from datamodules.errors import InputError, translate_errors
from datamodules.io.npy_files import load_pickled_object, read_npy_header
from datamodules.io.table_numbers import DecimalArray
from datamodules.limits import MAX_AXIS_LENGTH, check_array_shape
from numerics.arrays import convert_to_tensor


def open_array(
    path: Path, has_bins: bool = False, max_axis_length: int = MAX_AXIS_LENGTH
) -> NDArray[Any]:
    """Memory-map a numeric (rows, columns[, bins]) array. A vector becomes one column."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download it again.")
    problem = f"{path} is not a NumPy array of numbers"
    with translate_errors(problem, "Save it with numpy.save.", ValueError, EOFError):
        with path.open("rb") as file:
            shape, dtype, _, offset = read_npy_header(file)
            check_array_shape(path, shape, max_axis_length)
            if not dtype.hasobject:
                check_file_size(path, offset + dtype.itemsize * prod(shape))
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    has_valid_axes = array.ndim == 3 if has_bins else array.ndim in (1, 2)
    if array.dtype.kind not in "fiub" or not has_valid_axes or array.size == 0:
        expected = "(trials, units, bins) values" if has_bins else "a numeric vector or matrix"
        message = f"{path} should hold {expected}, but holds {array.dtype} of shape {array.shape}."
        if array.ndim == 3 and not has_bins:
            message += " A time axis needs bins.csv and a config from spikes/."
            message += " For an axis of repeats, set `data.array.axes`."
        raise InputError(message)
    return array if has_bins else array.reshape(len(array), -1)


def check_file_size(path: Path, expected_bytes: int) -> None:
    """Raise `InputError` if the file is smaller than the `expected_bytes` that its header gives."""
    if (actual_bytes := path.stat().st_size) < expected_bytes:
        raise InputError(
            f"{path} is truncated: it has {actual_bytes:,} of {expected_bytes:,} bytes. Copy or "
            "download it again."
        )


@dataclass(frozen=True)
class StoredTrials:
    """Reads one subject's responses on demand, as `SubjectTrials.read_responses`.

    Attributes:
        sources: Arrays or .npy files, which are concatenated along the column axis.
        rows: (n_trials,) each trial's row in the sources; by default the trial's index.
        columns: The subject's column indices; by default all.
        has_bins: Whether the arrays have a third axis of time bins.
        name: The user's file and variable, if the source is a copy of it.
    """

    sources: tuple[Path | NDArray[Any] | DecimalArray, ...]
    rows: NDArray[np.intp] | None = None
    columns: NDArray[np.intp] | None = None
    has_bins: bool = False
    name: str = ""

    def __call__(self, trial_indices: Tensor) -> Tensor:
        """Read the (n, n_targets) responses of (n,) `trial_indices` as a tensor."""
        return convert_to_tensor(self.read_raw(trial_indices))

    def read_raw(self, trial_indices: Tensor) -> NDArray[Any]:
        """Read the (n, n_targets[, n_bins]) values of (n,) `trial_indices` in the stored dtype.

        The result may be a view of a source, and must not be modified.
        """
        rows = trial_indices.numpy() if self.rows is None else self.rows[trial_indices.numpy()]
        blocks = []
        for source in self.sources:
            # A new mapping per call releases the pages that earlier calls read.
            array = open_array(source, self.has_bins) if isinstance(source, Path) else source
            block = (
                array[rows]
                if isinstance(array, DecimalArray)
                else _select_rows(np.asarray(array), rows)
            )
            blocks.append(block)
            if block.dtype.kind == "f" and np.isinf(block).any():
                row, column = np.argwhere(np.isinf(block))[0][:2]
                raise InputError(
                    f"{source if isinstance(source, Path) else 'The response array'} has an "
                    f"infinite value at [{rows[row]}, {column}]. Mark missing values with NaN."
                )
        values = np.hstack(blocks) if len(blocks) > 1 else blocks[0]
        if self.columns is None or np.array_equal(self.columns, np.arange(values.shape[1])):
            return values
        return values.take(self.columns, 1)


def _select_rows(array: NDArray[Any], rows: NDArray[np.intp]) -> NDArray[Any]:
    """Return `array[rows]`, as a view if the rows are consecutive."""
    is_inside = len(rows) and rows[0] >= 0 and rows[-1] < len(array)
    return (
        array[rows[0] : rows[-1] + 1] if is_inside and (np.diff(rows) == 1).all() else array[rows]
    )


def read_label_names(path: Path) -> dict[int, str]:
    """Read a {label: name} dict that `numpy.save` pickled, without executing code from the file."""
    problem = f"{path} should hold only a dict from labels to names"
    error_types = EOFError, ValueError, TypeError, AttributeError
    with translate_errors(problem, "Download it again.", *error_types), path.open("rb") as file:
        read_npy_header(file)
        return {int(label): str(name) for label, name in load_pickled_object(file).items()}
