"""BIDS events tables, as one row per beta."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.table_files import add_table_note
from datamodules.io.tables import Table, read_table
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.entities import normalize_label
from datamodules.readers.betas.pairing import Block, StudyFile
from datamodules.readers.columns import add_canonical_columns
from datamodules.readers.table import TRIAL_COLUMNS

_COLUMN_BY_KEY = {"sub": "subject", "ses": "session", "run": "run"}
# The formats of GLMsingle, whose betas are in chronological order
_CHRONOLOGICAL_SUFFIXES = (".hdf5", ".mat", ".npy")
# Onsets that are closer than this, or than their duration, belong to different runs.
_MIN_ONSET_GAP_S = 0.1
# Onsets that decrease more often than once in this many rows are shuffled, not concatenated runs.
_MIN_RUN_LENGTH = 3
_ORDER_FIX = (
    "Sort the rows by session, run and onset or, if the betas follow the rows, rename the column "
    "'onset'."
)


def read_subject_events(
    blocks: list[Block], betas: list[BetasFile], label_columns: Sequence[str]
) -> pd.DataFrame:
    """Return a row of text per trial of one subject, indexed by its file and line.

    `betas` has a file per block. `image` is empty for a blank, which has a row only if the betas
    have values for it.
    """
    files = {file.name: file for block in blocks for file in block.events}
    tables = {
        name: _select_rows(_read_events(file.path, label_columns), file, blocks[0].betas[0], "sub")
        for name, file in files.items()
    }
    block_events = [
        _select_block_events(block, file, tables) for block, file in zip(blocks, betas, strict=True)
    ]
    _check_shared_events(blocks, block_events)
    events = pd.concat(block_events).fillna("")
    paired = set(events.index)
    rows = (_label_rows(_drop_blanks(table), name).index for name, table in tables.items())
    if unpaired := [row for index in rows for row in index if row not in paired]:
        add_table_note(f"{len(unpaired):,} rows of events have no betas, from {unpaired[0]}")
    return events


def _select_block_events(block: Block, betas: BetasFile, tables: dict[Path, Table]) -> pd.DataFrame:
    """Return the rows of the `tables`, which are keyed by file name, in the order of `betas`."""
    selected = {
        file.name: _add_entity_columns(
            _select_rows(tables[file.name], file, block.betas[0], "ses", "run"),
            file.entities | block.betas[0].entities,
        )
        for file in block.events
    }
    images = {name: _drop_blanks(table) for name, table in selected.items()}
    row_count, image_count = (sum(map(len, item.values())) for item in (selected, images))
    if betas.trial_count not in (row_count, image_count):
        paths = format_truncated_list(file.path for file in block.events)
        blanks = f" and {row_count - image_count} without" * (image_count < row_count)
        raise InputError(
            f"{betas.path} has {betas.trial_count} trials, but its events, {paths}, have "
            f"{image_count} rows with a stim_file{blanks}. Each trial needs one row. Several files "
            "pair by the sub-, ses- and run- entities in their names, or by such columns."
        )
    trials = images if betas.trial_count == image_count else selected
    return pd.concat(
        _label_rows(table, name).iloc[_order_by_onset(table, betas.path)]
        for name, table in trials.items()
    )


def _drop_blanks(table: Table) -> Table:
    return Table(table.path, table.cells[table.cells["image"] != ""], table.index_name)


def _label_rows(table: Table, name: Path) -> pd.DataFrame:
    """Return the cells, indexed by the file's `name` and their line."""
    return table.cells.set_axis([f"{name}, {table.index_name} {line}" for line in table.index])


def _check_shared_events(blocks: list[Block], tables: list[pd.DataFrame]) -> None:
    """Reject rows that describe several of a subject's runs, unless BIDS's inheritance says so."""
    first_blocks: dict[str, Block] = {}
    for block, table in zip(blocks, tables, strict=True):
        first = first_blocks.setdefault(table.index[0], block)
        if first is not block and "task" not in block.events[0].entities:
            raise InputError(
                f"{block.events[0].path} matches both {first.betas[0].path} and "
                f"{block.betas[0].path}. Give each its own events file, or add the columns 'run' "
                "and 'session'. If all runs have the same trials, name it task-NAME_events.tsv."
            )


def _read_events(path: Path, label_columns: Sequence[str]) -> Table:
    """Read a table, and rename its `stim_file` column to `image`."""
    labels = (*TRIAL_COLUMNS, "onset", "duration", *label_columns)
    table = read_table(path, ("image", "stim_file"), labels)
    cells = table.cells
    if "stim_file" in table:
        cells = cells.rename(columns={"image": "image_label", "stim_file": "image"})
    cells = cells.astype(object).replace(["n/a", "N/A"], "")
    return add_canonical_columns(Table(path, cells, table.index_name), ())


def _select_rows(table: Table, events: StudyFile, betas: StudyFile, *keys: str) -> Table:
    """Select the rows of `betas` by the columns that replace the entities `keys` of `events`."""
    cells = table.cells
    for key in keys:
        column = _COLUMN_BY_KEY[key]
        if column in table and key in betas.entities and key not in events.entities:
            prefix = re.compile(rf"(?i)^{key}[a-z]*[-_ ]?(?=\d)|^{key}-")
            labels, expected = cells[column].unique(), normalize_label(betas.entities[key])
            matches = [text for text in labels if normalize_label(prefix.sub("", text)) == expected]
            if not matches:
                raise InputError(
                    f"{betas.path} is {key}-{betas.entities[key]}, but '{column}' in {table.path} "
                    f"is {format_truncated_list(labels)}. Use the same labels."
                )
            cells = cells[cells[column].isin(matches)].assign(**{column: betas.entities[key]})
    return table if cells is table.cells else Table(table.path, cells, table.index_name)


def _add_entity_columns(table: Table, entities: dict[str, str]) -> Table:
    """Set the subject, session and run that the paths state, and add their other entities."""
    cells = table.cells
    for key, column in _COLUMN_BY_KEY.items():
        values = cells[column].loc[lambda labels: labels != ""].unique() if column in table else []
        if len(values) > 1 and (key in entities or key == "sub"):
            raise InputError(
                f"'{column}' in {table.path} is {format_truncated_list(values)}, but its betas "
                f"are those of one {column}. Rename the column, or give each {column} its own "
                f"file of betas, with {key}- in its name."
            )
    labels = {
        _COLUMN_BY_KEY.get(key, key): normalize_label(label)
        for key, label in entities.items()
        if key in _COLUMN_BY_KEY or key not in table
    }
    cells = cells.assign(**labels).drop(columns="subject", errors="ignore")
    return Table(table.path, cells, table.index_name)


def _order_by_onset(table: Table, betas_path: Path) -> NDArray[np.intp]:
    """Return the row indices in the betas' order; raise `InputError` if that is ambiguous."""
    order = np.arange(len(table))
    if "onset" not in table or not len(table):
        return order
    times = table.cells.reindex(columns=["session", "run"]).reset_index(drop=True)
    times["onset"] = table.parse_numbers(["onset"])[:, 0]
    ambiguity = f"the trials of {betas_path} may be in the order of either the rows or the onsets"
    if (has_run := times["run"] != "").any():  # A blank may belong to no run.
        times = times[has_run]
    for _, run in times.groupby(["session", "run"], dropna=False):
        if len(gaps := np.flatnonzero(np.diff(times.index.get_indexer(run.index)) > 1)):
            raise table.create_error(
                table.index[run.index[gaps[0] + 1]],
                f"an earlier run continues after the rows of another, so {ambiguity}. {_ORDER_FIX} "
                "If run numbers restart in each session, add a column 'session'.",
            )
        onsets = run["onset"].dropna()
        if not len(decreases := onsets.index[onsets.diff() < 0]):
            continue
        is_single_run = _is_single_run(table, onsets)
        if not is_single_run and _MIN_RUN_LENGTH * len(decreases) <= len(onsets):
            continue
        if not is_single_run or betas_path.suffix not in _CHRONOLOGICAL_SUFFIXES:
            raise table.create_error(
                table.index[decreases[0]],
                f"the onset precedes that of the previous trial, so {ambiguity}. {_ORDER_FIX}",
            )
        order[run.index] = run["onset"].sort_values(kind="stable").index
        add_table_note(f"Sorted the rows of {table.path.name} by onset, as GLMsingle's betas are")
    return order


def _is_single_run(table: Table, onsets: "pd.Series[float]") -> bool:
    """Return False if trials would overlap, as in concatenated runs that each start at 0 s."""
    if "run" in table:
        return True
    durations = table.parse_numbers(["duration"])[onsets.index, 0] if "duration" in table else [0]
    return bool(
        np.diff(np.sort(onsets)).min() >= np.fmax(_MIN_ONSET_GAP_S, 0.9 * np.min(durations))
    )
