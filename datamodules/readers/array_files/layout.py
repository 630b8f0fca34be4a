"""Builds `Trials` from an array file and the tables beside it, which its variables can replace."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.table_files import find_table
from datamodules.io.tables import Table, read_table
from datamodules.readers import ReadOptions
from datamodules.readers.array_files import coordinates, image_names, time_bins
from datamodules.readers.array_files.axes import (
    REPEAT,
    TIME,
    TRIAL,
    UNIT,
    ResponseArray,
    resolve_axes,
    select_variable,
)
from datamodules.readers.array_files.blocks import load_responses
from datamodules.readers.array_files.formats import open_array_file
from datamodules.readers.array_files.variables import ArrayFile, Variable
from datamodules.readers.array_settings import ArraySettings
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.columns import add_canonical_columns, is_alias
from datamodules.readers.joining import join_images
from datamodules.readers.spikes.options import Spans, TrialColumns
from datamodules.readers.table import TARGET_COLUMNS, TRIAL_COLUMNS, build_trials
from datamodules.recording import Trials


class Layout(NamedTuple):
    """Trials whose responses are read by `StoredTrials`, and what is known about their values.

    Attributes:
        source: The file of the responses.
        bins: (n_bins, 2) in ms; None without a time axis.
        bin_source: The file that defines `bins`.
        value_unit: The unit that the file states, if any.
        blank_count: The number of skipped trials without an image.
        unit_properties: The file's labels for `data.units`, with a row per column of the array.
    """

    trials: Trials
    source: Path
    bins: Spans | None
    bin_source: Path
    value_unit: str = ""
    blank_count: int = 0
    unit_properties: pd.DataFrame | None = None


class _Content(NamedTuple):
    """What a file and its tables hold. `stored` has `repeat_count` rows per row of `trials`."""

    stored: StoredTrials
    repeat_count: int
    unit_count: int
    trials: Table
    targets: Table | None
    image_directory: Path
    bins: Spans | None
    bin_source: Path
    value_unit: str
    notes: list[str]
    unit_properties: pd.DataFrame | None


def read_array_layout(root: Path, path: Path, options: ReadOptions) -> Layout:
    """Read the responses in the array file `path`, with the tables and images in `root`."""
    content = _read_content(root, path, options)
    trials, targets, bins = content.trials, content.targets, content.bins
    # The rows of `stored`: NaN padding stays, as trials without a response.
    cells = add_canonical_columns(trials, ()).cells
    cells = cells.iloc[np.arange(len(trials)).repeat(content.repeat_count)]
    is_blank = cells["image"].isin(["", *options.spikes.columns.blanks]).to_numpy()
    rows = np.flatnonzero(~is_blank)
    if blank_count := int(is_blank.sum()):
        content.notes.append(f"Skipped {blank_count:,} blank trials")
    if not len(rows):
        raise InputError(f"Every trial of {path} is a blank.")
    cells = cells.iloc[rows]
    if "subject" not in cells and targets and "subject" in targets:
        # Each subject's units have a value, or NaN, in every row.
        names = targets.get_labels("subject").unique()
        if len(targets) == content.unit_count:
            cells = pd.concat(cells.assign(subject=name) for name in names)
            rows = np.tile(rows, len(names))
    trials = Table(trials.path, cells, trials.index_name)
    join = partial(
        join_images,
        directory=content.image_directory,
        create_error=trials.create_error,
        by_stem=True,
    )
    stored = replace(content.stored, rows=rows)
    result = build_trials(trials, targets, stored, join, options.label_columns, bins is not None)
    # Rows that repeat a line of the table have its index.
    subjects = [replace(s, labels=s.labels.reset_index(drop=True)) for s in result.subjects]
    result = replace(result, subjects=subjects, notes=content.notes)
    return Layout(
        *(result, path, bins, content.bin_source, content.value_unit),
        *(blank_count, content.unit_properties),
    )


def _read_content(root: Path, path: Path, options: ReadOptions) -> _Content:
    """Read the file and the tables. Returning releases the variables that were loaded whole."""
    settings, is_spikes = options.array or ArraySettings(), options.task == "spikes"
    trial_path, target_path = find_table(root, "trials"), find_table(root, "targets")
    label_columns = *TRIAL_COLUMNS, *options.label_columns
    trials = read_table(trial_path, "image", label_columns) if trial_path else None
    targets = read_table(target_path, "target", TARGET_COLUMNS) if target_path else None
    bin_path = find_table(root, "bins") if is_spikes else None
    bins = time_bins.read_bin_table(bin_path) if bin_path else None
    if bin_path and (settings.time, settings.start_ms, settings.bin_ms) != (None, None, None):
        raise InputError(f"Both {bin_path} and `data.array` give the bins. Remove one.")
    with open_array_file(path) as file:
        lengths = _list_lengths(file, settings, trials, targets, bins)
        variable = select_variable(file, settings.variable, lengths)
        if trials is None:
            array, trials, directory = _read_file_trials(root, file, variable, lengths, options)
        else:
            array, directory = resolve_axes(file, variable, settings.axes, lengths), root / "images"
            _check_length(file, array, TRIAL, trials.path, [len(trials)])
            image_names.check_image_order(file, variable, settings, trials)
            trials.get_labels("image")
        if targets is None:
            targets = coordinates.read_unit_table(file, array)
        else:
            _check_length(file, array, UNIT, targets.path, lengths[UNIT])
            coordinates.check_unit_order(file, array, targets)
        properties = None
        if options.spikes.reads_unit_properties:
            properties = coordinates.read_unit_properties(file, array, targets)
        if bin_path is None:
            bins = _read_file_bins(file, array, options)
        else:
            _check_length(file, array, TIME, bin_path, lengths[TIME])
        stored = load_responses(file, array, bins is not None)
        value_unit = variable.get_text_attribute("units") or variable.get_text_attribute("unit")
    if unread := [item.name for item in file.variables if item.name not in file.used_names]:
        file.notes.append(f"Variables that are not used: {format_truncated_list(unread, 20)}")
    return _Content(
        *(stored, array.get_length(REPEAT), array.get_length(UNIT), trials, targets, directory),
        *(bins, bin_path or path, value_unit, file.notes, properties),
    )


def _list_lengths(
    file: ArrayFile,
    settings: ArraySettings,
    trials: Table | None,
    targets: Table | None,
    bins: Spans | None,
) -> dict[str, Sequence[int]]:
    """Collect the axis lengths that the tables and the file's times allow."""
    lengths: dict[str, Sequence[int]] = {} if trials is None else {TRIAL: [len(trials)]}
    if targets is not None:
        # Subjects may share the columns, as in responses.npy.
        aliases = [name for name in targets.cells if is_alias(str(name), "subject")]
        counts = [int(targets.cells[name].value_counts().max()) for name in aliases]
        lengths[UNIT] = [len(targets), *counts]
    variables = time_bins.find_time_variables(file, settings.time)
    if bins is not None:
        lengths[TIME] = [len(bins)]
    elif settings.bin_ms is not None:
        lengths[TIME] = sorted({length for item in file.variables for length in item.shape} - {1})
    elif bin_counts := set[int]().union(*map(time_bins.list_bin_counts, variables)):
        lengths[TIME] = [1, *bin_counts]  # The times may belong to another variable.
    return lengths


def _read_file_trials(
    root: Path,
    file: ArrayFile,
    variable: Variable,
    lengths: dict[str, Sequence[int]],
    options: ReadOptions,
) -> tuple[ResponseArray, Table, Path]:
    """Return the array, a trial table from the file's variables, and the image directory."""
    settings, names = options.array or ArraySettings(), options.spikes.columns
    settings = replace(settings, images=settings.images or names.image)
    is_default = names.category == TrialColumns.category
    # `category_name` is Brain-Score's spelling.
    columns = {"category": [names.category, *["category_name"] * is_default]}
    columns |= {name: [name] for name in options.label_columns if name not in columns}
    requested = [name for group in columns.values() for name in group]
    images = image_names.read_trial_images(root, file, variable, settings, requested, names.blanks)
    array = resolve_axes(file, variable, settings.axes, {**lengths, TRIAL: [len(images.frame)]})
    _check_length(file, array, TRIAL, "its list of images", [len(images.frame)])
    labels = coordinates.read_trial_labels(file, array, columns)
    if settings.image_index and not array.get_dimension(TRIAL):
        image_names.check_label_order(file, images, labels)
    frame = images.frame.assign(**labels)
    if category_columns := [name for name in columns["category"] if name in frame]:
        frame["category"] = frame[category_columns[0]]
    elif "category" not in frame and not is_default:
        raise file.create_error(f"`data.columns.category` is '{names.category}', which is missing.")
    table = Table.from_frame(frame, str(file.path), "image", options.label_columns)
    return array, Table(table.path, table.cells, "trial index"), images.directory


def _check_length(
    file: ArrayFile, array: ResponseArray, role: str, source: Path | str, expected: Sequence[int]
) -> None:
    if (actual := array.get_length(role)) not in expected:
        raise file.create_error(
            f"the {role} axis of {array.variable} has length {actual}, but {source} has "
            f"{expected[0]} rows. Check both, and `data.array.axes`."
        )


def _read_file_bins(file: ArrayFile, array: ResponseArray, options: ReadOptions) -> Spans | None:
    """Return the bins of the file or the settings; None if each unit has one value per trial."""
    if (bin_count := array.get_length(TIME)) > 1 and options.task != "spikes":
        raise InputError(
            f"{array.variable} of {file.path} has a time axis, which needs a config from spikes/."
        )
    bins = time_bins.read_bins(file, array, options.array or ArraySettings())
    if bins is None and bin_count > 1:
        raise file.create_error(
            f"the times of the {bin_count} bins are unknown. Set `data.array.time`, or "
            "`data.array.start_ms` and `data.array.bin_ms`, or add bins.csv."
        )
    if bin_count > 1 or bins is None:
        return bins
    file.notes.append("With one bin there is no time axis, and `data.windows` does not apply")
    return None
