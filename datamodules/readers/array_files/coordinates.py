"""The labels of trials and units that an array file holds."""

from collections.abc import Mapping, Sequence

import pandas as pd

from datamodules.io.tables import Table
from datamodules.readers.array_files.axes import TRIAL, UNIT, ResponseArray
from datamodules.readers.array_files.variables import ArrayFile, convert_to_key
from datamodules.readers.table import TARGET_COLUMNS

_SUBJECT_KEYS = ("subject", "subject_id", "animal", "animal_id", "monkey", "participant")
_UNIT_NAMES = ("target", "neuroid", "unit", "neuron", "channel", "electrode", "voxel")
# For each column, the names of the variables that can give it, in order of precedence
_TRIAL_COLUMNS = {
    "subject": _SUBJECT_KEYS,
    "session": ("session", "session_id"),
    "run": ("run", "run_id"),
    **{name: (name,) for name in ("split", "fold", "repetition", "onset", "onset_s", "onset_ms")},
}
_UNIT_COLUMNS = {
    "target": [
        name + end for name in _UNIT_NAMES for end in ("_id", "_ids", "_name", "_names", "")
    ],
    "subject": _SUBJECT_KEYS,
    "roi": ("roi", "rois", "area", "areas", "region", "regions", "brain_area", "brain_region"),
    **{name: (name,) for name in ("hemisphere", "quality", "ncsnr")},
}
UNIT_KEYS = {key for keys in _UNIT_COLUMNS.values() for key in keys}


def read_trial_labels(
    file: ArrayFile, array: ResponseArray, columns: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """Read the known labels of the trials, and `columns`, which maps each to its possible names."""
    keys = {column: list(map(convert_to_key, names)) for column, names in columns.items()}
    return _read_columns(file, array, TRIAL, {**keys, **_TRIAL_COLUMNS})


def read_unit_table(file: ArrayFile, array: ResponseArray) -> Table | None:
    """Read the known labels of the units and, if their axis has a name, all its coordinates."""
    columns = _read_columns(file, array, UNIT, _UNIT_COLUMNS)
    for variable in array.find_vectors(file, UNIT) if array.get_dimension(UNIT) else ():
        if variable.name not in file.used_names and variable.key not in columns:
            columns[variable.key] = file.read_labels(variable)
            file.used_names.add(variable.name)
    if not columns:
        return None
    frame = pd.DataFrame(columns)
    if "target" in frame:
        names = frame.reindex(columns=["target", "subject"])
        if names.duplicated().any() or (frame["target"] == "").any():
            file.notes.append("The units' ids are not unique, so they are named by their indices")
            frame = frame.rename(columns={"target": "original_id"})
    if "target" not in frame:
        frame.insert(0, "target", frame.index)
    return Table.from_frame(frame, f"{file.path}, the units", "target", TARGET_COLUMNS)


def read_unit_properties(
    file: ArrayFile, array: ResponseArray, table: Table | None
) -> pd.DataFrame:
    """Read the vectors on the unit axis under the file's own names, except columns of `table`."""
    table_columns = {name.casefold() for name in table.columns} if table else set()
    columns = {}
    for vector in array.find_vectors(file, UNIT):
        is_nearest = array.find_vector(file, UNIT, [vector.key]) is vector
        if is_nearest and vector.base_name.casefold() not in table_columns:
            columns[vector.base_name] = file.read_labels(vector)
            file.used_names.add(vector.name)
    return pd.DataFrame(columns, range(array.get_length(UNIT)))


def check_unit_order(file: ArrayFile, array: ResponseArray, table: Table) -> None:
    """Raise `InputError` if the file lists the targets of `table` in another order."""
    if variable := array.find_vector(file, UNIT, _UNIT_COLUMNS["target"]):
        actual, expected = file.read_labels(variable), table.cells["target"]
        if sorted(actual) == sorted(expected):
            file.used_names.add(variable.name)
            if (is_different := expected != actual).any():
                problem = f"the target differs from that in {variable} of {file.path}."
                raise table.create_error(is_different.idxmax(), f"{problem} Use the file's order.")


def _read_columns(
    file: ArrayFile, array: ResponseArray, role: str, keys: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    # Without dimension names, a vector of this length could describe either axis.
    is_square = array.get_length(TRIAL) == array.get_length(UNIT)
    columns = {}
    for column, names in keys.items():
        if is_square and column in _TRIAL_COLUMNS.keys() & _UNIT_COLUMNS:
            names = names if array.get_dimension(role) else ()
        if variable := array.find_vector(file, role, names):
            columns[column] = file.read_labels(variable)
            file.used_names.add(variable.name)
    return columns
