"""The variables of an array file, independent of its format."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list, translate_errors
from datamodules.readers.columns import split_words
from datamodules.readers.spikes.pooling import format_label

NUMERIC, TEXT, CELLS = "numeric", "text", "cell array"
# netCDF's values for elements that were never written, by NumPy type
_DEFAULT_FILL_VALUES = {
    **{"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
}


@dataclass(frozen=True, eq=False)
class Variable:
    """An array whose values stay on disk until they are read.

    Attributes:
        name: Its path through groups (`a/b`) or structs (`a.b`).
        shape: In the order of the language that wrote it.
        kind: `NUMERIC`, `TEXT`, or the name of an unsupported type.
        open_values: Returns a row-major array, or an object that is sliced like one.
        is_reversed: Whether that array has the axes in reverse order, as MATLAB stores them.
        dimensions: Each axis's name, with its group; empty for an axis without one.
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    open_values: Callable[[], Any] = list
    is_reversed: bool = False
    dimensions: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_netcdf: bool = False

    def __str__(self) -> str:
        dimensions = (name.rpartition("/")[2] for name in self.dimensions)
        sizes = [f"{next(dimensions, '')} {size}".strip() for size in self.shape]
        kind = "" if self.kind == NUMERIC else self.kind
        return f"'{self.name}' ({', '.join(filter(None, [' x '.join(sizes), kind])) or 'scalar'})"

    @property
    def base_name(self) -> str:
        """The last part of `name`."""
        return re.split(r"[./]", self.name)[-1]

    @property
    def key(self) -> str:
        """The last part of `name`, in snake case."""
        return convert_to_key(self.name)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """Whether it has numbers or text along at most one axis."""
        return self.kind in (NUMERIC, TEXT) and 0 < self.size == max(self.shape, default=1)

    def get_text_attribute(self, name: str) -> str:
        """Return an attribute as text; empty if it is missing."""
        return "".join(map(format_label, np.ravel(self.attributes.get(name, ""))))

    def decode_values(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Apply the CF conventions: NaN for fill values, then `scale_factor` and `add_offset`."""
        dtype = stored.dtype.newbyteorder("=")
        attributes = dict(self.attributes)
        if self.is_netcdf:
            attributes.setdefault("_FillValue", _DEFAULT_FILL_VALUES.get(dtype.str[1:], ()))
        fills, missing_values, scale, offset = (
            np.ravel(attributes.get(name, ()))
            for name in ("_FillValue", "missing_value", "scale_factor", "add_offset")
        )
        codes = [code for code in (*fills, *missing_values) if not np.isnan(float(code))]
        values = stored.astype(dtype, copy=False)
        if dtype.kind == "i" and self.get_text_attribute("_Unsigned") == "true":
            values = values.view(f"u{dtype.itemsize}")
        if not (codes or len(scale) or len(offset)):
            return values
        values = values.astype(np.result_type(values, np.float32, *scale, *offset))
        for code in codes:
            values[stored == (dtype.type(code) if dtype.kind == "f" else code)] = np.nan
        if len(scale) or len(offset):
            values *= scale.prod()
            values += offset.sum()
        return values


@dataclass
class ArrayFile:
    """An open file, which records the variables that were used and how.

    Attributes:
        notes: Lines for the user about how the variables were interpreted.
    """

    path: Path
    variables: list[Variable]
    used_names: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def create_error(self, problem: str) -> InputError:
        """Create an error that ends with the file's variables, the largest first."""
        variables = sorted(self.variables, key=lambda variable: -variable.size)
        listed = format_truncated_list(variables, 20) or "no variables"
        return InputError(f"{self.path}: {problem} The file has {listed}.")

    def get_variable(self, name: str, setting: str) -> Variable:
        """Return the variable that `data.array.{setting}` names. `.` and `/` are equivalent."""
        path = name.replace(".", "/").strip("/")
        for variable in sorted(self.variables, key=lambda variable: variable.name != name):
            if variable.name.replace(".", "/") == path:
                return variable
        raise self.create_error(f"`data.array.{setting}` is '{name}', which does not exist.")

    def read_values(self, variable: Variable) -> NDArray[Any]:
        """Read a whole variable, in the order of its `shape`."""
        with translate_read_errors(self.path):
            values = np.array(variable.open_values())
            values = variable.decode_values(values) if variable.kind == NUMERIC else values
        return values.T if variable.is_reversed else values

    def read_labels(self, variable: Variable) -> list[str]:
        """Read a vector as text. Missing values become empty strings."""
        values = self.read_values(variable).ravel()
        if variable.kind == NUMERIC:  # Decoding converts integers to floats, which rounds long ids.
            stored = np.ravel(variable.open_values())
            if stored.dtype.kind in "iu":
                values = np.where(values == stored, stored.astype(object), values)
        return list(map(format_label, values))


def translate_read_errors(path: Path) -> AbstractContextManager[None]:
    """Raise the block's errors as `InputError`. SciPy and h5py raise unrelated types."""
    fix = "The file may be partial or corrupt. Copy or download it again."
    return translate_errors(f"Cannot read {path}", fix, Exception)


def convert_to_key(name: str) -> str:
    """Convert the last part of a path such as `data.binEdges` to snake case: `bin_edges`."""
    return "_".join(split_words(re.split(r"[./]", name)[-1]))


def select_nearest(variables: Iterable[Variable], reference: Variable) -> list[Variable]:
    """Return those `variables` that share the most enclosing groups with `reference`."""
    groups = re.split(r"[./]", reference.name)[:-1]
    ranks = {}
    for variable in variables:
        parents = re.split(r"[./]", variable.name)[:-1]
        shared_count = len(os.path.commonprefix([groups, parents]))  # noqa: RUF071
        ranks[variable] = shared_count, len(parents) == shared_count
    return [variable for variable, rank in ranks.items() if rank == max(ranks.values())]


def describe_type(dtype: np.dtype[Any]) -> str:
    """Return the `Variable.kind` of an array of `dtype`."""
    return NUMERIC if dtype.kind in "fiub" else TEXT if dtype.kind in "SU" else dtype.name


def wrap_array(name: str, array: NDArray[Any]) -> Variable:
    """Wrap an array in memory or a memory map."""
    stored = array.T if np.isfortran(array) else array
    return Variable(name, array.shape, describe_type(array.dtype), stored.view, stored is not array)
