"""The image of each trial, from the names or ids that an array file holds."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.image_files import find_images
from datamodules.io.tables import Table
from datamodules.readers.array_files import stimulus_sets
from datamodules.readers.array_files.coordinates import UNIT_KEYS
from datamodules.readers.array_files.stimulus_sets import ID_COLUMNS
from datamodules.readers.array_files.variables import (
    NUMERIC,
    TEXT,
    ArrayFile,
    Variable,
    select_nearest,
)
from datamodules.readers.array_settings import ArraySettings
from datamodules.readers.joining import normalize_image_names

_NAME_KEYS = (*ID_COLUMNS, "image", "images", "image_name", "image_names")
# Labels that cannot describe an image
_TRIAL_LABELS = ("subject", "session", "run", "repetition", "onset", "onset_s", "onset_ms")


@dataclass(frozen=True)
class TrialImages:
    """The trials' images.

    Attributes:
        frame: A row per trial, with `image`, which is empty for a blank, and any labels.
        directory: The directory that `image` is relative to.
        variable: The vector of names or ids.
    """

    frame: pd.DataFrame
    directory: Path
    variable: Variable


def read_trial_images(
    root: Path,
    file: ArrayFile,
    responses: Variable,
    settings: ArraySettings,
    columns: list[str],
    blanks: Collection[str],
) -> TrialImages:
    """Read the images from `file`. A stimulus set also gives those of `columns` that it has."""
    identifier = responses.get_text_attribute("stimulus_set_identifier")
    id_variable, table_path = _find_id_variable(file, responses), None
    if settings.stimulus_set:
        table_path = root / settings.stimulus_set
    elif id_variable and settings.stimulus_set is None:
        table_path = stimulus_sets.find_stimulus_set(root, identifier)
    if table_path is None and identifier and not (root / "images").is_dir():
        raise InputError(
            f"{file.path} needs the stimulus set '{identifier}'. Put its .csv and .zip files in "
            f"{root}."
        )
    if settings.images:
        variable = _get_vector(file, settings.images, "images")
    elif table_path and id_variable:
        variable = id_variable
    else:
        variable = _infer_name_variable(root, file, responses, settings)
    names = _read_names(file, variable, responses, settings)
    file.used_names.add(variable.name)
    names = names.mask(names.isin(blanks), "")
    if table_path is None:
        file.notes.append(f"The image names are from '{variable.name}'")
        names = _strip_directories(names, _list_image_names(root))
        return TrialImages(pd.DataFrame({"image": names}), root / "images", variable)
    stimuli = stimulus_sets.read_stimulus_set(table_path, columns, variable.kind == NUMERIC)
    if unknown := format_truncated_list(names[~names.isin([*stimuli.index, ""])].unique()):
        raise InputError(
            f"{table_path} has no row for the ids {unknown} of {file.path}. Use the assembly's "
            "stimulus set. For a blank stimulus, add a row with an empty 'filename'."
        )
    expected = identifier and f"; the assembly names the set '{identifier}'"
    file.notes.append(f"Joined '{variable.name}' to {table_path}{expected}")
    frame = stimuli.reindex(names).fillna("").reset_index(drop=True)
    frame = frame.rename(columns={"filename": "image"})
    used_names = frame["image"][frame["image"] != ""]
    directory = stimulus_sets.find_image_directory(root, table_path, used_names)
    return TrialImages(frame, directory, variable)


def check_image_order(
    file: ArrayFile, responses: Variable, settings: ArraySettings, table: Table
) -> None:
    """Raise `InputError` if a vector of the file gives the trials other images than `table`."""
    expected = _get_stems(table.cells["image"])
    variables = [
        v for v in file.variables if v.kind == TEXT and v.is_vector and v.size == len(table)
    ]
    if settings.images is not None:
        variables = [_get_vector(file, settings.images, "images")] if settings.images else []
    differences = []
    for variable in variables:
        if settings.images is None and _find_index_variables(file, variable, responses):
            continue
        actual = _get_stems(_read_names(file, variable, responses, settings))
        if actual == expected:
            file.used_names.add(variable.name)
            file.notes.append(f"'{variable.name}' agrees with {table.path.name}")
            return
        if settings.images or pd.Series(actual).isin(expected).mean() > 0.5:
            differences.append((variable, actual))
    for variable, actual in differences:
        index = len(os.path.commonprefix([actual, expected]))  # noqa: RUF071
        raise table.create_error(
            table.index[min(index, len(table) - 1)],
            f"the image differs from that in {variable} of {file.path}. To use the file's names, "
            "remove the table. To ignore them, set `data.array.images` to ''.",
        )


def check_label_order(file: ArrayFile, images: TrialImages, labels: Collection[str]) -> None:
    """Reject labels that could follow either the trials or an indexed list of as many images."""
    ambiguous = [f"'{name}'" for name in labels if name not in _TRIAL_LABELS]
    if ambiguous and images.variable.size == len(images.frame):
        raise InputError(
            f"{file.path}: {format_truncated_list(ambiguous)} could be in the order of the trials "
            f"or of {images.variable}. Add trials.csv with each trial's 'image' and labels."
        )


def _get_stems(names: "pd.Series[str]") -> list[str]:
    return [PurePosixPath(name).stem for name in normalize_image_names(names)]


def _list_image_names(root: Path) -> set[str]:
    """List the files in `images/`, with and without their suffixes."""
    names = find_images(root / "images")
    return {*names, *(name.rpartition(".")[0] for name in names)}


def _get_vector(file: ArrayFile, name: str, setting: str) -> Variable:
    if not (variable := file.get_variable(name, setting)).is_vector:
        raise file.create_error(f"`data.array.{setting}` is {variable}, which is not a vector.")
    return variable


def _find_id_variable(file: ArrayFile, responses: Variable) -> Variable | None:
    """Find the coordinate of stimulus ids. BrainIO renames a dimension's only one after it."""
    dimensions = [(dimension,) for dimension in responses.dimensions if dimension]
    coordinates = {v.key: v for v in file.variables if v.is_vector and v.dimensions in dimensions}
    keys = list(ID_COLUMNS)
    if (item := coordinates.get("presentation")) and (item.name[-1] == "_" or item.kind == TEXT):
        keys.append("presentation")
    return next(filter(None, map(coordinates.get, keys)), None)


def _infer_name_variable(
    root: Path, file: ArrayFile, responses: Variable, settings: ArraySettings
) -> Variable:
    """Find the one vector whose values name files in `images/`, or else whose name says so."""
    known_names = _list_image_names(root)
    vectors = [v for v in file.variables if v.is_vector and v.size > 1 and v.key not in UNIT_KEYS]
    matches = {}
    for variable in (variable for variable in vectors if variable.kind == TEXT):
        names = _strip_directories(pd.Series(file.read_labels(variable), dtype=str), known_names)
        if names.drop_duplicates().isin(known_names).mean() >= 0.5:
            matches[variable] = tuple(names)
    # Equal vectors count as one.
    candidates = list({names: variable for variable, names in matches.items()}.values())
    candidates = candidates or [variable for variable in vectors if variable.key in _NAME_KEYS]
    if not settings.image_index:
        candidates = [item for item in candidates if item.size in responses.shape] or candidates
    if len(candidates := select_nearest(candidates, responses)) != 1:
        raise file.create_error(
            f"{len(candidates) or 'none'} of its variables name the files in {root / 'images'}. "
            "Set `data.array.images`, or add trials.csv with each trial's 'image'."
        )
    return candidates[0]


def _read_names(
    file: ArrayFile, variable: Variable, responses: Variable, settings: ArraySettings
) -> "pd.Series[str]":
    """Read `variable`, or its elements at the indices of `settings.image_index`."""
    names = pd.Series(file.read_labels(variable), dtype=str)
    if not settings.image_index:
        if not settings.images and (indices := _find_index_variables(file, variable, responses)):
            raise file.create_error(
                f"{indices[0]} may give each trial's index into {variable}. If so, set "
                f"`data.array.image_index` to '{indices[0].name}'. If the names are in the trials' "
                f"order, set `data.array.images` to '{variable.name}'."
            )
        return names
    index_variable = _get_vector(file, settings.image_index, "image_index")
    values = pd.to_numeric(pd.Series(file.read_labels(index_variable)), errors="coerce")
    # A first index of 0 and a last one of len(names) each show the base. NaN marks a blank.
    bases = [base for base in (0, 1) if values.dropna().isin(np.arange(len(names)) + base).all()]
    if file.path.suffix.lower() == ".mat" and 1 in bases:
        bases = [1]
    if len(bases) != 1:
        raise InputError(
            f"{file.path}: {index_variable} ranges from {values.min():g} to {values.max():g}, "
            f"which does not show whether it counts the elements of {variable} from 0 or from 1. "
            "Add trials.csv with each trial's 'image'."
        )
    file.used_names.add(index_variable.name)
    file.notes.append(f"'{index_variable.name}' counts the images from {bases[0]}")
    return names.reindex(values - bases[0]).fillna("").reset_index(drop=True)


def _find_index_variables(file: ArrayFile, names: Variable, responses: Variable) -> list[Variable]:
    """Find the vectors that could reorder or repeat `names`, unless it is a coordinate."""
    if set(names.dimensions).intersection(responses.dimensions) - {""}:
        return []
    candidates = []
    for variable in file.variables:
        if variable.kind == NUMERIC and variable.is_vector and variable.size in responses.shape:
            values = file.read_values(variable).ravel().astype(float)
            distinct = np.unique(values[~np.isnan(values)])
            is_identity = len(values) == len(distinct) == names.size and (values == distinct).all()
            is_inside = np.isin(distinct, np.arange(names.size + 1)).all()
            if is_inside and len(distinct) > 0.9 * names.size and not is_identity:
                candidates.append(variable)
    return [variable for variable in candidates if variable is not names]


def _strip_directories(names: "pd.Series[str]", known_names: set[str]) -> "pd.Series[str]":
    """Remove the directory that all `names` share, as far as needed to find the files."""
    names = normalize_image_names(names)
    prefix = os.path.commonprefix([name for name in names.unique() if "/" in name])  # noqa: RUF071
    for length in (0, *(index + 1 for index, character in enumerate(prefix) if character == "/")):
        if (stripped := names.str.removeprefix(prefix[:length])).isin(known_names).any():
            return stripped
    return names
