"""Derives each image's group or predefined fold from the labels of its trials."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy
import torch
from torch import Tensor

from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from datamodules.io.table_files import add_table_note, find_table
from datamodules.io.tables import read_table
from datamodules.recording import Trials
from datamodules.sessions import SESSION_COLUMN

FOLD_COLUMN = "fold"
# The values of a key column may be unique only within its parent columns.
_PARENT_COLUMNS = {"run": ["subject", SESSION_COLUMN], SESSION_COLUMN: ["subject"]}


def collect_trial_labels(trials: Trials, stimuli: Sequence[Stimulus]) -> pd.DataFrame:
    """Collect the labels of the trials of `stimuli`, indexed by the index in `stimuli`.

    Categorical columns stay categorical. A column that a subject lacks is NaN in its trials.
    """
    index_by_name = {stimulus.name: index for index, stimulus in enumerate(stimuli)}
    # The last entry is for withheld trials, whose image index is -1.
    indices = np.array([*(index_by_name.get(image.name, -1) for image in trials.stimuli), -1])
    indices = indices.astype(np.int32)
    tables, subject_names = [], pd.Index([subject.name for subject in trials.subjects]).unique()
    for subject in trials.subjects:
        image_indices = indices[subject.image_indices.numpy()]
        labels = subject.labels.reset_index(drop=True).reindex(range(len(image_indices)))
        codes = np.full(len(labels), subject_names.get_loc(subject.name), np.int32)
        labels["subject"] = pd.Categorical.from_codes(codes, subject_names)
        labels = labels.set_axis(image_indices)
        tables.append(labels if (image_indices >= 0).all() else labels[image_indices >= 0])
    return pd.concat(tables)


def read_predefined_folds(
    labels: pd.DataFrame, names: Sequence[str], root: Path | None
) -> Tensor | None:
    """Read (n_images,) fold indices from the `fold` column, if any, in the order of its values."""
    try:
        values = _read_column(labels, FOLD_COLUMN, names, root)
    except InputError as error:  # A fit does not require images.csv, which may be unrelated.
        add_table_note(f"Not searched for a '{FOLD_COLUMN}' column: {error}")
        return None
    if values is None or (values == "").all():
        return None
    _check_not_empty(values, FOLD_COLUMN, names)
    pairs = pd.DataFrame({"image": values.index, "fold": values.array}).drop_duplicates()
    values = pairs.set_index("image")["fold"].astype(object)
    numbers = pd.to_numeric(values, errors="coerce")
    keys = values if numbers.isna().any() else numbers
    if len(conflicts := keys.groupby(level=0).nunique().loc[lambda count: count > 1]):
        index = conflicts.index[0]
        raise InputError(
            f"The trials of '{names[index]}' have the folds "
            f"{format_truncated_list(values[index].unique())}, so it would be scored by a model "
            f"that was trained on it. Give each image one '{FOLD_COLUMN}', or rename the column."
        )
    keys = keys.groupby(level=0).first()
    # As in scikit-learn's PredefinedSplit, fold -1 is never held out, and stays -1.
    fold = pd.factorize(keys.where(keys != -1), sort=True)[0]
    if len(set(fold)) < 2:
        raise InputError(
            f"'{FOLD_COLUMN}' is {keys.iloc[0]} for every image. Give at least two folds."
        )
    return torch.tensor(fold)


def read_groups(
    labels: pd.DataFrame, column: str, names: Sequence[str], root: Path | None, fold_count: int
) -> Tensor:
    """Read (n_images,) group indices from `column`. Values that share an image are one group."""
    values = _read_column(labels, column, names, root)
    if values is None:
        raise InputError(
            f"`data.group_by` is '{column}', but there is no such column in the trials "
            f"({format_truncated_list(labels.columns, 12)})"
            + (f" or in {find_table(root, 'images') or root / 'images.csv'}." if root else ".")
        )
    _check_not_empty(values, column, names)
    groups = _find_connected_images(values, len(names))
    parents = [name for name in _PARENT_COLUMNS.get(column.lower(), ()) if name in labels]
    if groups.max() + 1 < fold_count and parents and values.index.equals(labels.index):
        for name in parents:
            codes, distinct = pd.factorize(_fill_missing(labels[name]))
            values = pd.Series(pd.factorize(values)[0] * len(distinct) + codes, values.index)
        groups = _find_connected_images(values, len(names))
    if groups.max() == 0:
        raise InputError(
            f"`data.group_by` is '{column}', which leaves one group: the trials have "
            f"{values.nunique()} value(s) of it, and values that share an image must share a "
            "fold. Group by a column whose values have different images."
        )
    return groups


def _read_column(
    labels: pd.DataFrame, column: str, names: Sequence[str], root: Path | None
) -> "pd.Series[str] | None":
    """Read `column` from the trials, or else from images.csv, indexed by image index."""
    for name in labels:
        if str(name).casefold() == column.casefold():
            return _fill_missing(labels[name])
    if root is None or (path := find_table(root, "images")) is None:
        return None
    if column not in (table := read_table(path, "image", [column])):
        return None
    cells = pd.DataFrame({name: table.get_column(name) for name in ("image", column)})
    images = pd.DataFrame({"image": names}).reset_index()
    return images.merge(cells, "left", "image").set_index("index")[column].fillna("")


def _fill_missing(labels: "pd.Series[str]") -> "pd.Series[str]":
    return labels.astype(object).fillna("") if labels.hasnans else labels


def _check_not_empty(values: "pd.Series[str]", column: str, names: Sequence[str]) -> None:
    if images := [names[index] for index in values.index[values == ""].unique()]:
        raise InputError(f"'{column}' is empty for {format_truncated_list(images)}. Enter a value.")


def _find_connected_images(values: "pd.Series[str]", image_count: int) -> Tensor:
    """Label the connected components of the graph that links images to their trials' `values`."""
    edges = values.index.to_numpy(), image_count + pd.factorize(values)[0]
    node_count = image_count + values.nunique()
    graph = scipy.sparse.coo_array((np.ones(len(values)), edges), (node_count, node_count))
    return torch.tensor(
        scipy.sparse.csgraph.connected_components(graph, directed=False)[1][:image_count]
    ).long()
