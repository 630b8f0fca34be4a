"""Betas in MATLAB's files up to -v7. SciPy would load the whole array, with temporary copies."""

import io
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.errors import InputError
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.glmsingle import describe_raw_array, find_variable, interpret_shape
from datamodules.readers.betas.streams import StreamedBetas, open_inflated

_HEADER_BYTES = 128
_COMPRESSED_TYPE = 15
_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 12: "i8", 13: "u8"}
_DTYPES |= {7: "f4", 9: "f8"}
_NUMERIC_CLASSES = range(6, 16)
# Objects, such as tables and strings, have no dimensions before their name.
_OPAQUE_CLASS = 17
_COMPLEX_FLAG = 0x800
# Enough for a variable's flags, dimensions and name, and for the tag of its values
_VARIABLE_HEADER_BYTES = 512


class _Element(NamedTuple):
    """A data element: its type, the byte range of its content, and where the next one starts."""

    data_type: int
    start: int
    stop: int
    next_offset: int


class _Variable(NamedTuple):
    """A matrix element, whose first bytes are `header`. It may start a zlib stream."""

    name: str
    flags: int
    shape: tuple[int, ...]
    header: bytes
    values_offset: int
    file_offset: int
    is_compressed: bool


def open_matlab_betas(path: Path) -> BetasFile:
    """Find the betas among the variables of a Level 5 MAT-file."""
    with path.open("rb") as file:
        byte_order = {b"IM": "<", b"MI": ">"}.get(file.read(_HEADER_BYTES)[-2:])
        if byte_order is None:
            raise ValueError("it has no header of a MAT-file")
        variables = {item.name: item for item in _iterate_variables(path, file, byte_order)}
    variable = variables[find_variable(path, variables)]
    if variable.flags & 0xFF not in _NUMERIC_CLASSES or variable.flags & _COMPLEX_FLAG:
        raise InputError(f"{variable.name} in {path} is not a real, full array. Save it as one.")
    # MATLAB may store an array of integral doubles in a smaller type.
    values = _parse_element(variable.header, variable.values_offset, byte_order)
    dtype = np.dtype(byte_order + _DTYPES[values.data_type])
    layout = interpret_shape(path, variable.shape, "F")
    if not variable.is_compressed:
        return describe_raw_array(layout, variable.file_offset + values.start, dtype, "F")
    open_stream = partial(open_inflated, path, variable.file_offset)
    return StreamedBetas(*layout, open_stream, values.start, dtype, True, volume_order="F")


def _iterate_variables(path: Path, file: io.BufferedIOBase, byte_order: str) -> Iterator[_Variable]:
    offset = _HEADER_BYTES
    while header := file.read(_VARIABLE_HEADER_BYTES):
        data_type, byte_count = struct.unpack_from(f"{byte_order}II", header)
        if is_compressed := data_type == _COMPRESSED_TYPE:
            with open_inflated(path, offset + 8) as stream:
                header = stream.read(_VARIABLE_HEADER_BYTES)
        (flags,) = struct.unpack_from(f"{byte_order}I", header, 16)
        if flags & 0xFF != _OPAQUE_CLASS:
            dimensions = _parse_element(header, 24, byte_order)
            name = _parse_element(header, dimensions.next_offset, byte_order)
            shape = np.frombuffer(header[dimensions.start : dimensions.stop], f"{byte_order}i4")
            yield _Variable(
                header[name.start : name.stop].decode("latin-1"),
                flags,
                tuple(shape.tolist()),
                header,
                name.next_offset,
                offset + 8 * is_compressed,
                is_compressed,
            )
        offset = file.seek(offset + 8 + byte_count)


def _parse_element(content: bytes, offset: int, byte_order: str) -> _Element:
    data_type, byte_count = struct.unpack_from(f"{byte_order}II", content, offset)
    if small_count := data_type >> 16:  # Up to 4 bytes of content are packed into the tag.
        return _Element(data_type & 0xFFFF, offset + 4, offset + 4 + small_count, offset + 8)
    stop = offset + 8 + byte_count
    return _Element(data_type, offset + 8, stop, stop + -byte_count % 8)
