"""Builds `Trials` from arrays in memory, with the table layout's validation."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray

from datamodules.copies import load_pixel_digests, merge_copies
from datamodules.errors import InputError, format_exception, format_truncated_list
from datamodules.feature_arrays import (
    FeatureArray,
    FeatureRow,
    convert_bands,
    convert_to_numeric_array,
    find_conflicting_row,
    find_first_equal_rows,
)
from datamodules.image_inputs import Images, is_image_directory, load_stimuli
from datamodules.images import (
    FeatureOnlyStimulus,
    InMemoryStimulus,
    Stimulus,
    attach_bands,
    create_feature_only_stimuli,
)
from datamodules.io.tables import Table
from datamodules.readers.joining import JoinedImages, join_images, normalize_image_names
from datamodules.readers.table import TARGET_COLUMNS, TRIAL_COLUMNS, build_trials
from datamodules.recording import Trials

# A table, or the values of its key column
TableLike = pd.DataFrame | Mapping[str, Any] | Sequence[Any] | ArrayLike


def read_arrays(
    responses: ArrayLike,
    features: Mapping[str, ArrayLike] | None,
    images: Images | None,
    trials: TableLike | None,
    targets: TableLike | None,
    label_columns: Sequence[str] = (),
) -> tuple[Trials, list[str]]:
    """Validate and copy the arguments of `ArrayDataModule`. Also return lines for `describe`."""
    values, target_table = _convert_responses(responses, targets)
    features = {} if features is None else features
    bands = convert_bands(features)
    if images is None and not bands:
        raise InputError("Both `features` and `images` are missing. Pass at least one.")
    _check_index_order({"responses": responses, "trials": trials, "images": images, **features})
    frame = pd.DataFrame(index=range(len(values)))
    if trials is not None:
        frame = _convert_to_frame(trials, "trials", "image")
    has_names = any(str(column).strip().casefold() == "image" for column in frame)
    is_directory = is_image_directory(images)
    stimuli = [] if images is None or (is_directory and has_names) else load_stimuli(images)
    row_counts = {f"features['{band}']": len(array) for band, array in bands.items()}
    row_counts |= {"trials": len(frame), "images": len(stimuli) or len(values)}
    for argument, row_count in row_counts.items():
        if row_count != len(values):
            raise InputError(
                f"`responses` has shape {values.shape}, but `{argument}` has {row_count} rows. "
                "Both need one row per trial, with a repeated image in each of its trials."
            )
    lines = [f"Band '{band}': {array[0].size:,} features" for band, array in bands.items()]
    if not has_names:
        if is_directory:
            _check_file_order(stimuli)
            lines.append(f"The rows are the files in {images}, in the order of their names")
        image_names = _name_images(stimuli) if stimuli else find_first_equal_rows(bands)
        frame = frame.assign(image=image_names)
    table = Table.from_frame(frame, "`trials`", "image", (*TRIAL_COLUMNS, *label_columns))

    def join(names: "pd.Series[str]") -> JoinedImages:
        if images is not None and not stimuli:
            joined = join_images(names, Path(str(images)), table.create_error)
        else:
            joined = _join_rows(normalize_image_names(names), stimuli, bands, has_names)
        return _attach_features(joined, bands) if bands else joined

    result = build_trials(table, target_table, values, join, label_columns)
    if not has_names:
        lines.append(
            f"Rows with identical {'pixels' if stimuli else 'features'} are repeats of one image, "
            f"since `trials` names no images: {len(values):,} rows, {len(result.stimuli):,} images"
        )
    elif names := [
        image.name
        for image in result.stimuli
        if isinstance(image, FeatureOnlyStimulus) and image.digest == image.named_digest
    ]:
        lines.append(
            f"{len(names):,} images have the same features as an image with another name, which "
            f"may be in another fold: {format_truncated_list(names)}"
        )
    return result, lines


def _convert_to_frame(table: Any, argument: str, key: str) -> pd.DataFrame:
    """Convert a DataFrame, a dict of columns, or the values of the `key` column to a DataFrame."""
    if isinstance(table, pd.DataFrame):
        return table
    columns = table if isinstance(table, Mapping) else {key: table}
    try:
        lists = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in columns.items()}
        return pd.DataFrame(lists).map(_check_scalar)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`{argument}` must be a DataFrame, a dict of equally long columns, or a sequence of "
            f"{key} names: {format_exception(error)}."
        ) from error


def _check_scalar(value: object) -> object:
    if isinstance(value, Mapping | list | tuple | np.ndarray):
        raise TypeError(f"one of its cells is a {type(value).__name__}")
    return value


def _convert_responses(
    responses: Any, targets: TableLike | None
) -> tuple[NDArray[Any], Table | None]:
    """Return the (n_trials, n_targets) responses, and a table with a row per column of them."""
    if isinstance(responses, pd.Series):
        responses = responses.to_frame()
    header = responses.columns if isinstance(responses, pd.DataFrame) else ()
    columns = [] if isinstance(header, pd.RangeIndex) else [str(column) for column in header]
    if labels := [column for column in columns if column.casefold() in TRIAL_COLUMNS]:
        raise InputError(
            f"`responses` has the label columns {format_truncated_list(labels)}. Move them to "
            "`trials`."
        )
    values = convert_to_numeric_array(responses, "`responses`")
    if values.ndim > 2:
        raise InputError(
            f"`responses` has shape {values.shape}, but must be (n_trials, n_targets). Give each "
            "repeat its own row; for time bins, use `SpikeDataModule`."
        )
    # A read-only array, such as a memory map, needs no copy to protect it from later changes,
    # unless it is a view of a DataFrame.
    if values.flags.writeable or isinstance(responses, pd.DataFrame):
        values = values.copy()
    values = values.reshape(len(values), -1)
    column_table = None
    if columns:
        column_table = Table.from_frame(pd.DataFrame({"target": columns}), "`responses`", "target")
    if targets is None:
        return values, column_table
    frame = _convert_to_frame(targets, "targets", "target")
    table = Table.from_frame(frame, "`targets`", "target", TARGET_COLUMNS)
    if column_table is None:
        return values, table
    actual, expected = pd.Index(column_table.cells["target"]), table.cells["target"]
    if unmatched := sorted(set(actual) ^ set(expected) | set(actual[actual.duplicated()])):
        raise InputError(
            "Each name in `targets` must be exactly one column of `responses`, and each column "
            f"must be listed. Check {format_truncated_list(unmatched)}."
        )
    return values[:, actual.get_indexer(pd.Index(expected))], table


def _check_index_order(arguments: Mapping[str, object]) -> None:
    """Reject pandas objects whose indexes show that their rows are in different orders."""
    indexes = {
        name: value.index
        for name, value in arguments.items()
        if isinstance(value, pd.DataFrame | pd.Series) and type(value.index) is not pd.RangeIndex
    }
    for (first, index), (second, other_index) in combinations(indexes.items(), 2):
        if not index.equals(other_index) and set(index) == set(other_index):
            raise InputError(
                f"`{first}` and `{second}` have the same index labels in different orders, but "
                "rows are matched by position. Put them in the same order."
            )


def _check_file_order(stimuli: Sequence[Stimulus]) -> None:
    """Reject a directory whose files sort differently as text and by their numbers."""
    names = [re.sub(r"\d+", lambda match: match[0].zfill(30), image.name) for image in stimuli]
    if names != sorted(names):
        raise InputError(
            "`images` is a directory whose files sort differently by text and by number (10 before "
            "or after 2), so their rows are ambiguous. Pass each row's file name as `trials`, or "
            "pass a list of paths as `images`."
        )


def _name_images(stimuli: Sequence[Stimulus]) -> list[str]:
    """Name a file relative to the common directory, and other images by their first row."""
    first_names: dict[str, str] = {}
    names = [
        first_names.setdefault(image.digest, image.name)
        if isinstance(image, InMemoryStimulus)
        else Path(image.name).as_posix()
        for image in stimuli
    ]
    prefix_length = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071
    return [name[prefix_length:] for name in names]


def _join_rows(
    names: "pd.Series[str]",
    row_stimuli: Sequence[Stimulus],
    bands: Mapping[str, FeatureArray],
    has_names: bool,
) -> JoinedImages:
    """Create one stimulus per name from its first row, and merge those with identical pixels."""
    distinct = names.drop_duplicates()
    first_rows: dict[str, int] = dict(zip(distinct, distinct.index, strict=True))
    if has_names or not names.str.isdigit().all():  # Row indices keep their numeric order.
        first_rows = dict(sorted(first_rows.items()))
    if not row_stimuli:
        rows = {name: FeatureRow(bands, row) for name, row in first_rows.items()}
        stimuli = create_feature_only_stimuli(rows)
    else:
        by_digest = {stimulus.digest: stimulus for stimulus in row_stimuli}
        load_pixel_digests(list(by_digest.values()))
        images = [by_digest[stimulus.digest] for stimulus in row_stimuli]
        for row, name in enumerate(names):
            if images[row].pixel_digest != images[first_rows[name]].pixel_digest:
                raise InputError(
                    f"Rows {first_rows[name]} and {row} are both named '{name}', but have "
                    "different pixels in `images`. Give different images different names."
                )
        stimuli = [images[row].replace_fields(name=name) for name, row in first_rows.items()]
    stimuli, index_by_name, copy_names = merge_copies(stimuli)
    return stimuli, torch.tensor([index_by_name[name] for name in names]), copy_names


def _attach_features(joined: JoinedImages, bands: Mapping[str, FeatureArray]) -> JoinedImages:
    """Give each image the features of its first trial, which its other trials must equal."""
    stimuli, image_indices, copy_names = joined
    first_rows = np.unique(image_indices.numpy(), return_index=True)[1]
    reference_rows = first_rows[image_indices.numpy()]
    for band, array in bands.items():
        if (row := find_conflicting_row(array, reference_rows)) is not None:
            raise InputError(
                f"Rows {reference_rows[row]} and {row} are trials of the image "
                f"'{stimuli[image_indices[row]].name}', but differ in `features['{band}']`. "
                "Repeats are averaged, so they need equal features. Check the order of the rows."
            )
    return attach_bands(stimuli, bands, first_rows.tolist()), image_indices, copy_names
