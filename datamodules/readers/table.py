"""The table layout: `images/` with `trials.csv` and `responses.npy`, or with `responses.csv`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from datamodules.io.files import write_atomically
from datamodules.io.missing_codes import find_missing_code
from datamodules.io.table_files import add_table_note, find_table
from datamodules.io.table_numbers import DecimalArray
from datamodules.io.tables import Table, read_table, unify_case, write_table
from datamodules.readers import columns
from datamodules.readers.arrays import StoredTrials, open_array
from datamodules.readers.joining import JoinedImages, join_images
from datamodules.recording import SubjectTrials, Trials

DESCRIPTION = "images/ with trials.csv and responses.npy (or .mat, .h5, .nc), or with responses.csv"
TRIAL_COLUMNS = ("image", "subject", "category", "split", "session", "run", "trial", "fold")
TARGET_COLUMNS = ("target", "subject", "hemisphere", "roi", "area", "space", "vertex", "ncsnr")
_SPLITS = {"train": "train", "training": "train", "val": "val", "validation": "val", "test": "test"}
_VALUES_PER_BLOCK = 2**20


def read_table_layout(
    root: Path, has_bins: bool = False, label_columns: Sequence[str] = ()
) -> Trials:
    """Read a directory in the table layout. `build_trials` describes the other parameters."""
    array_path, trial_path = root / "responses.npy", find_table(root, "trials")
    path, responses = find_table(root, "responses"), None
    if array_path.is_file() and (root / "responses.csv").is_file():
        raise InputError(f"{root} has both responses.npy and responses.csv. Remove one.")
    if array_path.is_file() and trial_path:
        if path:
            add_table_note(f"Read {array_path}, and not {path.name} beside it")
        path, responses = trial_path, array_path
    if path is None:
        actual = format_truncated_list(sorted(path.name for path in root.iterdir()), 8)
        raise InputError(f"{root} should hold {DESCRIPTION}. It holds {actual}.")
    target_path = find_table(root, "targets")
    targets = read_table(target_path, "target", TARGET_COLUMNS) if target_path else None
    trial_table = read_table(path, "image", (*TRIAL_COLUMNS, *label_columns))
    join = partial(join_images, directory=root / "images", create_error=trial_table.create_error)
    return build_trials(trial_table, targets, responses, join, label_columns, has_bins)


def build_trials(
    trial_table: Table,
    target_table: Table | None,
    responses: Path | NDArray[Any] | StoredTrials | None,
    join: Callable[["pd.Series[str]"], JoinedImages],
    label_columns: Sequence[str] = (),
    has_bins: bool = False,
) -> Trials:
    """Validate the tables, and build `Trials` whose responses are read by `StoredTrials`.

    Args:
        trial_table: A row per trial, with `image` and optionally the other `TRIAL_COLUMNS`.
        target_table: A row per target, with `target` and optionally the other `TARGET_COLUMNS`.
        responses: An (n_trials, n_targets) array, .npy file or reader with `rows`; None if the
            responses are columns of `trial_table`.
        join: Joins the `image` column to the stimuli, as `join_images` does.
        label_columns: Additional columns of `trial_table` that are labels, and never targets.
        has_bins: Whether `responses` has a third axis of time bins.
    """
    listed_targets = target_table.get_column("target") if target_table and responses is None else ()
    trial_table = columns.add_canonical_columns(trial_table, set(listed_targets))
    subject_names = pd.Categorical([""]).repeat(len(trial_table))
    if "subject" in trial_table:
        subject_names = pd.Categorical(trial_table.get_labels("subject", categorical=True))
        target_table = target_table and _match_subjects(target_table, subject_names.categories)
    # Responses that are not given as an array are columns of the trial table.
    source_table = trial_table if responses is None else None
    if responses is None:
        values, targets = _parse_responses(trial_table, target_table, label_columns)
        stored = StoredTrials((values,))
    else:
        stored = (
            responses
            if isinstance(responses, StoredTrials)
            else StoredTrials((responses,), has_bins=has_bins)
        )
        targets = _build_array_targets(stored, trial_table, target_table)
    stimuli, image_indices, copies = join(trial_table.get_labels("image", categorical=True))
    target_columns = targets["target"] if responses is None else ()
    labels = columns.read_trial_labels(trial_table, target_columns, label_columns)

    subjects = []
    for name in sorted(subject_names.categories):
        selected = _select_targets(name, targets, target_table)
        rows = np.flatnonzero(subject_names == name)
        stored_rows = rows if stored.rows is None else stored.rows[rows]
        read = replace(stored, rows=stored_rows, columns=selected.index.to_numpy())
        selected = selected.reset_index(drop=True)
        _check_missing_codes(read, selected["target"], source_table)
        subjects.append(SubjectTrials(name, selected, image_indices[rows], read, labels.iloc[rows]))
    splits = parse_splits(trial_table, stimuli, image_indices)
    categories: set[tuple[int, str]] = set()
    if "category" in labels:
        pairs = _find_distinct_pairs(image_indices, labels["category"])
        categories = set(zip(pairs["image"].tolist(), pairs["label"], strict=True))
    return Trials(stimuli, splits, subjects, {"copy_of_another": copies}, categories=categories)


def write_table_layout(
    root: Path, trials: pd.DataFrame, responses: NDArray[Any], targets: pd.DataFrame
) -> None:
    """Write the tables and the (n_trials, n_targets) `responses` beside an existing `images/`."""
    write_table(trials, root / "trials.csv")
    write_table(targets, root / "targets.csv")
    with write_atomically(root / "responses.npy") as path, path.open("wb") as file:
        np.save(file, np.ascontiguousarray(responses))


def _match_subjects(table: Table, subject_names: "pd.Index[str]") -> Table:
    """Rename the target table's subject column to `subject`, and spell it as `subject_names`."""
    spellings = {name.casefold(): name for name in subject_names}
    aliases = [str(name) for name in table.cells if columns.is_alias(str(name), "subject")]
    for column in ["subject"] if "subject" in table else aliases:
        names = unify_case(table.cells[column])
        matched = names.str.casefold().map(spellings)
        if matched.notna().any():
            cells = table.cells.assign(**{column: matched.fillna(names)})
            return Table(table.path, cells.rename(columns={column: "subject"}), table.index_name)
    return table


def _find_distinct_pairs(image_indices: Tensor, labels: "pd.Series[str]") -> pd.DataFrame:
    """Return the first trial of each pair of `image` index and `label`, indexed by its line."""
    pairs = pd.DataFrame({"image": image_indices.numpy(), "label": labels}, copy=False)
    # Blocks bound the size of the hash tables.
    blocks = (pairs.iloc[start : start + 2**16] for start in range(0, len(pairs), 2**16))
    return pd.concat([block.drop_duplicates() for block in blocks]).drop_duplicates()


def _describe_source(stored: StoredTrials) -> str:
    source = stored.sources[0]
    return stored.name or (str(source) if isinstance(source, Path) else "`responses`")


def _check_missing_codes(
    stored: StoredTrials, target_names: "pd.Series[str]", source_table: Table | None
) -> None:
    """Raise `InputError` for a code such as -999, naming its array row or `source_table` line."""
    assert stored.rows is not None
    indices = torch.arange(len(stored.rows))
    blocks = indices.split(max(1, _VALUES_PER_BLOCK // stored.read_raw(indices[:1]).size))
    if (match := find_missing_code(lambda: map(stored.read_raw, blocks))) is None:
        return
    trial_index, column, description = match
    row = stored.rows[trial_index]
    problem = f"in the target '{target_names[column]}', {description}"
    if source_table is not None:
        line = source_table.index[row]
        raise source_table.create_error(line, f"{problem}. Leave such cells empty.")
    source = _describe_source(stored)
    raise InputError(f"{source}, row {row}: {problem}. Mark missing values with NaN.")


def _parse_targets(table: Table) -> pd.DataFrame:
    key_columns = [name for name in ("target", "subject") if name in table]
    targets = table.cells.assign(**{name: table.get_labels(name) for name in key_columns})
    if (is_duplicate := targets.duplicated(key_columns)).any():
        name = targets["target"][is_duplicate].iloc[0]
        raise table.create_error(is_duplicate.idxmax(), f"'{name}' is listed twice. Rename one.")
    if "roi" not in table:
        targets = targets.rename(columns={"area": "roi"})
    if "ncsnr" in table:
        targets["ncsnr"] = table.parse_measurements("ncsnr")
    return targets.reset_index(drop=True)


def _build_array_targets(
    stored: StoredTrials, trial_table: Table, target_table: Table | None
) -> pd.DataFrame:
    """Check the response array's shape, and return the targets indexed by their column in it."""
    (source,) = stored.sources
    array = open_array(source, stored.has_bins) if isinstance(source, Path) else source
    name, (row_count, column_count) = _describe_source(stored), array.shape[:2]
    if stored.rows is None and row_count != len(trial_table):
        is_transposed = column_count == len(trial_table)
        fix = "Transpose the array" + ", or set `data.array.axes`" * isinstance(source, Path)
        raise InputError(
            f"{name} has {row_count} rows but {trial_table.path} has {len(trial_table)}. "
            + (f"{fix}." if is_transposed else "Both need one row per trial.")
        )
    if target_table is None:
        return pd.DataFrame({"target": [str(column) for column in range(column_count)]})
    targets = _parse_targets(target_table)
    if len(targets) != column_count and "subject" in targets:
        # Each subject's targets occupy the leftmost columns, and the rest is padding.
        targets = targets.set_axis(targets.groupby("subject").cumcount().to_numpy())
    if (target_count := targets.index.max() + 1) != column_count:
        raise InputError(
            f"{name} has {column_count} columns but {target_table.path} lists {target_count} "
            "targets. It needs one row per column."
        )
    return targets


def _parse_responses(
    table: Table, target_table: Table | None, label_columns: Sequence[str]
) -> tuple[DecimalArray, pd.DataFrame]:
    """Return a table's (n_trials, n_columns) responses, and the targets indexed by column."""
    candidates = [name for name in table.columns if name not in (*TRIAL_COLUMNS, *label_columns)]
    if target_table is None:
        names = [name for name in candidates if not columns.is_label_column(table, name)]
        targets = pd.DataFrame({"target": names})
    else:
        targets = _parse_targets(target_table)
        names = [str(name) for name in targets["target"].unique()]
    if missing := format_truncated_list(sorted(set(names) - set(candidates))):
        raise InputError(f"{table.path} has no column for {missing}, which targets.csv lists.")
    if not names:
        raise InputError(
            f"{table.path} has only label columns. Add a column per target, or list the targets "
            "in targets.csv."
        )
    try:
        values = table.parse_decimals(names)
    except InputError as error:
        raise InputError(f"{error} If it is a label, list the targets in targets.csv.") from error
    if target_table is None:
        columns.check_targets(table, names, values)
    return values, targets.set_axis(pd.factorize(targets["target"])[0])


def _select_targets(subject: str, targets: pd.DataFrame, table: Table | None) -> pd.DataFrame:
    """Return the rows of `targets`, which were parsed from `table`, that belong to `subject`."""
    if table is None or "subject" not in targets:
        return targets
    listed = targets["subject"].unique()
    if subject not in listed and (subject or len(listed) > 1):
        problem = f"none for '{subject}'" if subject else "the trials have no 'subject' column"
        raise InputError(
            f"{table.path} lists targets for {format_truncated_list(listed)}, but {problem}."
        )
    return targets[targets["subject"] == (subject or listed[0])].drop(columns="subject")


def parse_splits(table: Table, stimuli: list[Stimulus], image_indices: Tensor) -> list[str]:
    """Return each image's split, which must be the same in all its trials."""
    if "split" not in table:
        return ["train"] * len(stimuli)
    first_trials: dict[int, tuple[str, object]] = {}
    pairs = _find_distinct_pairs(image_indices, table.get_labels("split", categorical=True))
    for line, index, text in pairs.itertuples():
        if (split := _SPLITS.get(text.lower())) is None:
            raise table.create_error(line, f"the split is '{text}'. Use train, val or test.")
        first_split, first_line = first_trials.setdefault(index, (split, line))
        if split != first_split:
            raise table.create_error(
                line,
                f"the image '{stimuli[index].name}', or a copy of it, is '{text}' here but "
                f"'{first_split}' on {table.index_name} {first_line}. Give all trials of an "
                "image one split.",
            )
    return [first_trials[index][0] for index in range(len(stimuli))]
