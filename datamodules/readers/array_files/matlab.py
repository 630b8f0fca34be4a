"""Lists the variables of MATLAB files, with the fields of structs, in MATLAB's axis order."""

import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.readers.array_files.variables import (
    CELLS,
    NUMERIC,
    TEXT,
    Variable,
    describe_type,
    wrap_array,
)
from datamodules.readers.spikes.pooling import format_label

_INTEGER_CLASSES = [f"{sign}int{bit_count}" for sign in ("", "u") for bit_count in (8, 16, 32, 64)]
_NUMERIC_CLASSES = ("double", "single", "logical", *_INTEGER_CLASSES)
_TEXT_CLASSES = ("char", "canonical empty")
_OBJECT_KIND = "MATLAB object: convert it with cellstr or double"


def list_variables(path: Path) -> Iterator[Variable]:
    """Load a file before v7.3, whose variables have at most 2 GB."""
    # SciPy names every object `None`, and warns about the second.
    with warnings.catch_warnings(action="ignore", category=scipy.io.matlab.MatReadWarning):
        content = scipy.io.loadmat(path)
    for name, value in content.items():
        if not name.startswith("__"):
            yield from _convert_value(name, value)


def list_hdf5_variables(group: h5py.Group, prefix: str = "") -> Iterator[Variable]:
    """List a v7.3 file, or a struct in it. HDF5 has each array's axes in reverse order."""
    for key, item in group.items():
        name, matlab_class = prefix + key, _get_class(item)
        if key.startswith("#") or item.attrs.get("MATLAB_empty"):
            continue
        if "MATLAB_sparse" in item.attrs:
            shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
            yield Variable(name, shape, NUMERIC, partial(_read_sparse, item, shape), True)
        elif isinstance(item, h5py.Group):
            yield from list_hdf5_variables(item, f"{name}.")
        elif matlab_class in _NUMERIC_CLASSES:
            kind = describe_type(item.dtype)
            yield Variable(name, item.shape[::-1], kind, partial(group.get, key), True)
        elif matlab_class == "char":
            yield Variable(name, item.shape[-1:], TEXT, partial(_read_characters, item))
        elif h5py.check_ref_dtype(item.dtype):  # A cell array, or a field of a struct array
            is_text = _get_class(item.file[item[(0,) * item.ndim]]) in _TEXT_CLASSES
            kind = TEXT if is_text else CELLS
            yield Variable(
                name, item.shape[::-1], kind, cache(partial(_read_text_cells, item)), True
            )
        else:
            yield Variable(name, (), _OBJECT_KIND)


def _convert_value(name: str, value: Any) -> Iterator[Variable]:
    if scipy.sparse.issparse(value):
        yield Variable(name, value.shape, describe_type(value.dtype), value.T.toarray, True)
    elif isinstance(value, scipy.io.matlab.MatlabOpaque):
        yield Variable(value["s0"][0].decode() if name == "None" else name, (), _OBJECT_KIND)
    elif not isinstance(value, np.ndarray):
        yield Variable(name, (), "unreadable")
    elif value.dtype.names:
        for field in value.dtype.names:
            content = value[field].item() if value.size == 1 else value[field]
            yield from _convert_value(f"{name}.{field}", content)
    elif value.dtype != object:
        yield wrap_array(name, value)
    elif all(map(_is_string, value.flat)):
        strings = ["".join(cell.flat) for cell in value.flat]
        yield wrap_array(name, np.array(strings, str).reshape(value.shape))
    else:
        yield Variable(name, value.shape, CELLS)


def _is_string(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.size <= (cell.dtype.kind == "U")


def _get_class(item: h5py.HLObject) -> str:
    return format_label(item.attrs.get("MATLAB_class", ""))


def _read_sparse(group: h5py.Group, shape: tuple[int, int]) -> Any:
    """Read the transpose of a matrix in compressed columns. One of zeros has only `jc`."""
    data, rows, pointers = (np.asarray(group.get(key, [])) for key in ("data", "ir", "jc"))
    matrix = scipy.sparse.csr_array((data, rows.astype(int), pointers.astype(int)), shape[::-1])
    return matrix.toarray()


def _read_characters(dataset: h5py.Dataset) -> list[str]:
    """Read a character matrix as a string per row. MATLAB writes UTF-16, hdf5storage also 32."""
    codes = dataset[()].T
    encoding = f"utf-{8 * codes.itemsize}"
    return [row.tobytes().decode(encoding) for row in codes]


def _read_text_cells(dataset: h5py.Dataset) -> NDArray[np.str_]:
    file, strings = dataset.file, []
    for reference in dataset[()].flat:
        if (cell := file[reference]).attrs.get("MATLAB_empty"):
            strings.append("")
        elif _get_class(cell) == "char":
            strings.append("".join(_read_characters(cell)))
        else:
            raise InputError(f"{file.filename}: {dataset.name} has both text and other values.")
    return np.array(strings).reshape(dataset.shape)
