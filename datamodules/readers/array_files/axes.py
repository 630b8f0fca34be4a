"""Selects the variable of responses, and determines what each of its axes is."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from datamodules.errors import InputError
from datamodules.readers.array_files.variables import (
    CELLS,
    NUMERIC,
    ArrayFile,
    Variable,
    convert_to_key,
    select_nearest,
)

# In the order of the array that is read. With `REPEAT`, the `TRIAL` axis has an entry per image.
ROLES = TRIAL, REPEAT, UNIT, TIME = "trial", "repeat", "unit", "time"
_AXIS_PATTERNS = {
    "image": "image|img|stim|stimulus|stimuli|condition",
    TRIAL: "trial|presentation",
    REPEAT: "repeat|repetition|rep",
    UNIT: "unit|target|neuroid|neuron|cell|cluster|channel|electrode|site|voxel|vertex|vertices",
    TIME: "time|bin|time_?bin|time_?point",
}
# By role, the possible lengths of its axis. Any length is possible for a role without an entry.
AxisLengths = Mapping[str, Collection[int]]


@dataclass(frozen=True)
class ResponseArray:
    """A variable of responses. `roles` has each axis's role, or "" for an axis of length 1."""

    variable: Variable
    roles: tuple[str, ...]

    def get_length(self, role: str) -> int:
        """Return the length of the axis of `role`; 1 if there is none."""
        return dict(zip(self.roles, self.variable.shape, strict=False)).get(role, 1)

    def find_vectors(self, file: ArrayFile, role: str) -> list[Variable]:
        """Find the vectors on the axis of `role`: by its dimension, or else by its length."""
        vectors = [
            vector
            for vector in file.variables
            if vector.is_vector and vector.size == self.get_length(role)
        ]
        if dimension := self.get_dimension(role):
            # HDF5 files often label only the axes of the responses.
            is_unique = self.variable.shape.count(self.get_length(role)) == 1
            return [
                vector
                for vector in vectors
                if vector.dimensions == (dimension,) or (is_unique and not any(vector.dimensions))
            ]
        return [vector for vector in vectors if vector is not self.variable]

    def find_vector(self, file: ArrayFile, role: str, keys: Sequence[str]) -> Variable | None:
        """Find the one vector on the axis of `role` that has the first possible of `keys`."""
        vectors = self.find_vectors(file, role)
        for key in keys:
            matches = select_nearest((item for item in vectors if item.key == key), self.variable)
            if len(matches) == 1:
                return matches[0]
        return None

    def get_dimension(self, role: str) -> str:
        """Return the name of the axis of `role`; empty if it has none."""
        return dict(zip(self.roles, self.variable.dimensions, strict=False)).get(role, "")


def select_variable(file: ArrayFile, name: str | None, lengths: AxisLengths) -> Variable:
    """Return the variable `name`, or else the only one that can hold the responses."""
    if name is not None:
        variable = file.get_variable(name, "variable")
        if variable.kind != NUMERIC or not variable.size:
            raise file.create_error(f"`data.array.variable` is {variable}, not a numeric array.")
        return variable
    arrays = [variable for variable in file.variables if variable.kind == NUMERIC and variable.size]
    candidates = [item for item in arrays if {TRIAL, UNIT} <= set(_parse_roles(item.dimensions))]
    # Other groups of a Brain-Score assembly hold metadata.
    candidates = [item for item in candidates if "/" not in item.name] or candidates
    candidates = candidates or [item for item in arrays if not item.is_vector] or arrays
    if len(candidates) > 1:
        # The largest array is probably the responses even if it does not match the tables.
        largest = max(candidates, key=lambda variable: variable.size)
        candidates = [
            variable
            for variable in candidates
            if variable is largest or not _is_excluded(variable, lengths)
        ]
    if len(candidates) != 1:
        problem = f"{len(candidates) or 'none'} of its variables could hold the responses."
        raise file.create_error(f"{problem} Set `data.array.variable`.")
    if cells := [item for item in file.variables if item.kind == CELLS and item.size > 1]:
        raise file.create_error(
            f"the responses may be in {cells[0]}, which must first be converted to one numeric "
            f"array. If they are in {candidates[0]}, set `data.array.variable`."
        )
    return candidates[0]


def resolve_axes(
    file: ArrayFile, variable: Variable, axes: Sequence[str] | None, lengths: AxisLengths
) -> ResponseArray:
    """Apply `axes`, or else the dimension names and the only assignment that fits `lengths`."""
    named_roles = _parse_roles(variable.dimensions) or [""] * len(variable.shape)
    if axes is not None:
        roles, source = _apply_setting(file, variable, axes, named_roles), "as set"
    else:
        assignments = _list_assignments(variable, named_roles, lengths)
        certain = [roles for roles in assignments if _is_supported(roles, named_roles, lengths)]
        if len(certain) != 1:
            raise _create_axes_error(file, variable, certain or assignments, lengths)
        roles = certain[0]
        source = "inferred from the " + ("names" if roles == tuple(named_roles) else "lengths")
    listed = ", ".join(filter(None, roles))
    file.notes.append(f"Read {variable} of {file.path}; its axes are {listed} ({source})")
    file.used_names.add(variable.name)
    return ResponseArray(variable, roles)


def _parse_roles(names: Sequence[str]) -> list[str]:
    """Return the role of each axis name, or "". Beside an axis of images, trials are repeats."""
    patterns = {
        role: f"(n_?)?({text})s?(_(id|name|index|ms))?" for role, text in _AXIS_PATTERNS.items()
    }
    roles = [
        next((role for role in patterns if re.fullmatch(patterns[role], convert_to_key(name))), "")
        for name in names
    ]
    if "image" in roles:
        roles = [{"image": TRIAL, TRIAL: REPEAT}.get(role, role) for role in roles]
    return [role if roles.count(role) == 1 else "" for role in roles]


def _is_excluded(variable: Variable, lengths: AxisLengths) -> bool:
    """Return whether `variable` has no axis for the trials or the units, or holds bins' bounds."""
    is_bounds = variable.key.endswith(("bins", "bounds", "bnds", "edges")) and 2 in variable.shape
    return is_bounds or any(
        role in lengths and not {1, *variable.shape}.intersection(lengths[role])
        for role in (TRIAL, UNIT)
    )


def _apply_setting(
    file: ArrayFile, variable: Variable, axes: Sequence[str], named_roles: list[str]
) -> tuple[str, ...]:
    roles, setting = _parse_roles(axes), f"`data.array.axes` is {list(axes)}"
    if "" in roles or TRIAL not in roles:
        raise InputError(
            f"{setting}, but must list 'trial' (or 'image') and any of 'unit' (or 'voxel'), 'time' "
            "and 'repeat', each once."
        )
    # Axes of length 1 need no name, and MATLAB drops those at the end.
    if len(roles) < len(variable.shape) and len(roles) == sum(n > 1 for n in variable.shape):
        remaining = iter(roles)
        roles = [next(remaining) if length > 1 else "" for length in variable.shape]
    if len(roles) < len(variable.shape) or (
        len(roles) > len(variable.shape) and file.path.suffix.lower() != ".mat"
    ):
        raise InputError(f"{setting}, but {file.path} has {variable}. Name each of its axes.")
    # A file's `trial` may be a repeat.
    pairs = zip(roles, named_roles, strict=False)
    if any(a and b and a != b and (a, b) != (REPEAT, TRIAL) for a, b in pairs):
        raise InputError(f"{setting}, which contradicts the names in {variable} of {file.path}.")
    return tuple(roles)


def _list_assignments(
    variable: Variable, named_roles: list[str], lengths: AxisLengths
) -> list[tuple[str, ...]]:
    """List the roles that the unnamed axes can have. The names need not fit `lengths`."""
    shape = variable.shape
    free_axes = [axis for axis, role in enumerate(named_roles) if not role and shape[axis] > 1]
    free_roles = [role for role in ROLES if role not in named_roles]
    assignments = []
    for selected in permutations(free_roles, len(free_axes)):
        assigned = dict(zip(free_axes, selected, strict=True))
        roles = tuple(assigned.get(axis, role) for axis, role in enumerate(named_roles))
        actual = dict.fromkeys(free_roles, 1) | {assigned[axis]: shape[axis] for axis in assigned}
        if TRIAL in roles and all(n in lengths.get(role, [n]) for role, n in actual.items()):
            assignments.append(roles)
    # Without evidence, the only further axis has the units.
    with_units = [roles for roles in assignments if UNIT in roles]
    return [
        roles
        for roles in assignments
        if UNIT in roles or not with_units or (TIME in lengths and set(roles) == {TRIAL, TIME})
    ]


def _is_supported(roles: Sequence[str], named_roles: list[str], lengths: AxisLengths) -> bool:
    """Return whether `roles` follow from evidence: time and repeats are otherwise alike."""
    inferred = set(roles).difference(named_roles)
    if TIME in inferred and TIME not in lengths and REPEAT not in named_roles:
        return False
    return REPEAT not in inferred or {UNIT, TIME} <= set(roles)


def _create_axes_error(
    file: ArrayFile, variable: Variable, assignments: list[tuple[str, ...]], lengths: AxisLengths
) -> InputError:
    options = [f"'[{', '.join(filter(None, roles))}]'" for roles in assignments[:6]]
    if options:
        problem = f"the axes of {variable} are ambiguous."
        return file.create_error(f"{problem} Set `data.array.axes` to {' or '.join(options)}.")
    counts = [f"{max(lengths[role])} for {role}" for role in ROLES if role in lengths]
    return file.create_error(
        f"{variable} does not have the expected lengths ({', '.join(counts)}) and at most an axis "
        "each of trials, units, time and repeats. Check the tables, or set `data.array.variable`."
    )
