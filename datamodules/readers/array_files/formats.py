"""Lists the variables of HDF5, netCDF and NumPy files. The format is detected from the content."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.readers.array_files import matlab
from datamodules.readers.array_files.variables import (
    TEXT,
    ArrayFile,
    Variable,
    describe_type,
    translate_read_errors,
    wrap_array,
)

NETCDF_SUFFIXES = (".nc", ".nc4", ".netcdf", ".cdf")
ARRAY_SUFFIXES = (".mat", ".h5", ".hdf5", ".hdf", *NETCDF_SUFFIXES)
NUMPY_SUFFIXES = (".npy", ".npz")
# netCDF-4 stores a dimension without coordinates as an empty dataset with this `NAME`.
_DIMENSION_NAME = "This is a netCDF dimension but not a netCDF variable"


@contextmanager
def open_array_file(path: Path) -> Iterator[ArrayFile]:
    """Open a MATLAB, HDF5, netCDF, .npy or .npz file."""
    with ExitStack() as stack:
        with translate_read_errors(path):
            file = ArrayFile(path, list(_list_variables(path, stack)))
        yield file


def _list_variables(path: Path, stack: ExitStack) -> Iterator[Variable]:
    with path.open("rb") as stream:
        signature = stream.read(10)
    if signature.startswith(np.lib.format.MAGIC_PREFIX):
        yield wrap_array(path.stem, np.load(path, mmap_mode="r"))
    elif signature.startswith(b"CDF"):
        yield from _list_netcdf3_variables(path, signature[3], stack)
    elif h5py.is_hdf5(path):
        # Cache one chunk of any size: an uncached one is read with a system call per row.
        file = stack.enter_context(h5py.File(path, rdcc_nbytes=2**32, rdcc_nslots=1))
        is_netcdf = "_NCProperties" in file.attrs or path.suffix.lower() in NETCDF_SUFFIXES
        if signature.startswith(b"MATLAB"):
            yield from matlab.list_hdf5_variables(file)
        else:
            yield from _list_hdf5_variables(file, "", is_netcdf, {file.id})
    elif path.suffix.lower() == ".mat":
        yield from matlab.list_variables(path)
    elif zipfile.is_zipfile(path):
        archive = stack.enter_context(np.load(path))
        yield from (wrap_array(name, array) for name, array in archive.items())
    else:
        raise ValueError("it is not a MATLAB, HDF5, netCDF or NumPy file")


def _list_hdf5_variables(
    group: h5py.Group, prefix: str, is_netcdf: bool, ancestors: set[Any]
) -> Iterator[Variable]:
    for key, item in group.items():
        name = prefix + key.removeprefix("_nc4_non_coord_")
        if isinstance(item, h5py.Group) and item.id not in ancestors:
            yield from _list_hdf5_variables(item, f"{name}/", is_netcdf, ancestors | {item.id})
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            dimensions = [axis[0].name if len(axis) else axis.label for axis in item.dims]
            if item.is_scale:
                dimensions[:1] = [item.name]
            kind = TEXT if h5py.check_string_dtype(item.dtype) else describe_type(item.dtype)
            variable = Variable(
                *(name, item.shape, kind, partial(group.get, key)),
                dimensions=tuple(dimensions),
                attributes=item.attrs,
                is_netcdf=is_netcdf,
            )
            if not variable.get_text_attribute("NAME").startswith(_DIMENSION_NAME):
                yield _join_characters(variable) if is_netcdf and item.dtype == "S1" else variable


def _list_netcdf3_variables(path: Path, version: int, stack: ExitStack) -> Iterator[Variable]:
    if version > 2:
        raise InputError(f"{path} is a CDF-{version} file. Convert it with `nccopy -k nc4`.")
    file = scipy.io.netcdf_file(path, mmap=True)
    stack.callback(_close_netcdf3, file)
    for name, item in file.variables.items():
        variable = Variable(
            *(name, item.shape, describe_type(item.data.dtype), item.data.view),
            dimensions=item.dimensions,
            attributes=item._attributes,
            is_netcdf=True,
        )
        yield _join_characters(variable) if item.typecode() == "c" else variable


def _close_netcdf3(file: Any) -> None:
    # SciPy warns that the memory map stays open until the variables are released.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        file.close()


def _join_characters(variable: Variable) -> Variable:
    """Convert a netCDF character array, whose last axis has the bytes of each string."""
    if len(variable.shape) < 2:
        return variable

    def read_strings() -> NDArray[np.bytes_]:
        return np.array(variable.open_values(), order="C").view(f"S{variable.shape[-1]}")[..., 0]

    shape, dimensions = variable.shape[:-1], variable.dimensions[:-1]
    return replace(variable, shape=shape, dimensions=dimensions, open_values=read_strings)
