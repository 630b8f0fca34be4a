"""The stimulus presentations of an NWB file, and their images if the file stores them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from datamodules.errors import InputError, format_truncated_list
from datamodules.images import FULL_SIZE_PX, Stimulus
from datamodules.readers.spikes import nwb_images
from datamodules.readers.spikes.nwb_images import ImageSet, is_image_container, read_image_set
from datamodules.readers.spikes.nwb_units import read_scalar_columns
from datamodules.readers.spikes.options import NwbSettings, SpikeOptions, TrialColumns
from datamodules.readers.spikes.pooling import format_label

_PRESENTATION_GROUP, _TEMPLATE_GROUP = "/stimulus/presentation", "/stimulus/templates"
# AllenSDK's column of image names, and its blanks. An IndexSeries stores -1 as uint32.
_ALLEN_IMAGE_COLUMN, _BLANKS = "image_name", ("", "N/A", "omitted", "-1", str(2**32 - 1))


@dataclass(frozen=True)
class Presentations:
    """A file's trials.

    Attributes:
        labels: Per column, a value for each trial. `onset_s` has the onsets.
        stimuli: Per trial, its image or None for a blank; None if the images are files.
        notes: Lines for the user about the objects that were read.
    """

    labels: dict[str, Any]
    stimuli: list[Stimulus | None] | None
    notes: list[str]


def read_presentations(
    nwb: Any, file: h5py.File, options: SpikeOptions, has_image_files: bool
) -> Presentations:
    """Read the table or stimulus series of `options.columns`; `file` is that of `nwb`."""
    path, columns, settings = Path(file.filename), options.columns, options.nwb
    source, image_column = _find_source(nwb, file, columns), columns.image or "image"
    notes = [f"Presentations are from '{source.name}'"] * (source.name != columns.table)
    if is_table := hasattr(source, "colnames"):
        labels = _read_table(source, path, columns)
        if image_column not in labels or (has_image_files and settings.images is None):
            return Presentations(labels, None, notes)
        values = [format_label(getattr(value, "name", value)) for value in labels[image_column]]
        is_omitted = [format_label(flag) in ("True", "1") for flag in labels.get("omitted", ())]
        values = ["" if any(is_omitted[i : i + 1]) else value for i, value in enumerate(values)]
        shown = set(values).difference(_BLANKS, columns.blanks)
        images = _find_image_set(file, source.name, shown, settings)
    else:
        images, values = _read_series(file, source.name, settings)
        labels = {"onset_s": np.asarray(source.get_timestamps(), np.float64)}
        shown = set(values).difference(_BLANKS, columns.blanks)
        if len(labels["onset_s"]) != len(values):
            problem = f"has {len(values)} stimuli but {len(labels['onset_s'])} timestamps"
            raise InputError(f"'{source.name}' in {path} {problem}. Give each stimulus one.")
    # Images may be named by numbers other than their indices.
    has_indices = settings.first_index is not None and all(map(str.isdecimal, shown))
    is_indexed = not is_table or (has_indices and images.has_order)
    indices = None if is_indexed else _match_names(images, shown)
    key = "name" if indices is not None else "index"
    if indices is None:
        indices = _parse_indices(images, shown, settings.first_index, is_table)
    blank_names = {name for name in columns.blanks if not name.isdecimal()}
    used = {label: i for label, i in indices.items() if images.names[i] not in blank_names}
    stimuli = images.open_stimuli(used.values(), settings)
    if not is_table and not images.has_names:
        # A series with a frame per presentation stores each repeat again.
        originals: dict[str, Stimulus] = {}
        stimuli = {i: originals.setdefault(image.digest, image) for i, image in stimuli.items()}
    by_trial = [stimuli[used[value]] if value in used else None for value in values]
    labels[image_column] = [stimulus.name if stimulus else "" for stimulus in by_trial]
    for stimulus in list(stimuli.values())[:1]:
        height, width, _ = stimulus.decode(FULL_SIZE_PX).shape
        notes.append(f"Images are from {images.name} by {key}, {width} px wide and {height} high")
    return Presentations(labels, by_trial, notes)


def _find_source(nwb: Any, file: h5py.File, columns: TrialColumns) -> Any:
    """Return the named table or series. If the default has no images, return the one that has."""
    series = {
        name: nwb.stimulus[name]
        for name, node in file.get(_PRESENTATION_GROUP, {}).items()
        if "data" in node and (is_image_container(node) or _get_indexed_path(node))
    }
    tables = {name: item for name, item in nwb.stimulus.items() if hasattr(item, "colnames")}
    tables |= dict(nwb.intervals)
    sources, image_columns = series | tables, {columns.image or "image", _ALLEN_IMAGE_COLUMN}
    candidates = [name for name in tables if image_columns & set(tables[name].colnames)]
    if columns.table == TrialColumns.table and columns.table not in candidates:
        candidates = candidates or ([] if columns.image else list(series))
        if len(candidates) == 1:
            return sources[candidates[0]]
        if candidates:
            raise InputError(
                f"{file.filename} presents images in {format_truncated_list(candidates, 20)}. "
                "Set `data.columns.table` to one of them."
            )
    if columns.table not in sources:
        raise InputError(
            f"{file.filename} has no table '{columns.table}'. It has "
            f"{format_truncated_list(sources, 20) or 'none'}. Set `data.columns.table`."
        )
    return sources[columns.table]


def _read_table(table: Any, path: Path, columns: TrialColumns) -> dict[str, Any]:
    labels = read_scalar_columns(table, {columns.onset, columns.image or "image", columns.category})
    if columns.onset not in labels:
        raise InputError(
            f"The table '{table.name}' of {path} has no column '{columns.onset}'. It has "
            f"{format_truncated_list(labels, 20)}. Set `data.columns.onset`."
        )
    if columns.image is None and _ALLEN_IMAGE_COLUMN in labels:
        labels.setdefault("image", labels[_ALLEN_IMAGE_COLUMN])
    return labels | {"onset_s": np.asarray(labels[columns.onset], np.float64)}


def _get_indexed_path(series: h5py.Group) -> str:
    """Return the HDF5 path of an IndexSeries' images; empty for any other series."""
    key = next((key for key in ("indexed_images", "indexed_timeseries") if key in series), None)
    link = key and series.get(key, getlink=True)
    return str(link.path if isinstance(link, h5py.SoftLink) else (key and series[key].name) or "")


def _read_series(file: h5py.File, name: str, settings: NwbSettings) -> tuple[ImageSet, list[str]]:
    """Return the images of an IndexSeries or of a series of frames, and each trial's index."""
    path, series = Path(file.filename), file[_PRESENTATION_GROUP][name]
    if not (indexed_path := _get_indexed_path(series)):
        images, first = read_image_set(path, series, settings), settings.first_index or 0
        return images, [str(first + frame) for frame in range(len(images.names))]
    if not is_image_container(file[indexed_path]):
        raise InputError(
            f"{indexed_path} in {path} refers to external files. Put those in images/, and name "
            "them in a table of presentations."
        )
    indices = list(map(format_label, series["data"][:]))
    return read_image_set(path, file[indexed_path], settings), indices


def _find_image_set(
    file: h5py.File, table_name: str, labels: Collection[str], settings: NwbSettings
) -> ImageSet:
    """Return the set that `settings` names, or else the only one that a table can refer to."""
    path, parents = Path(file.filename), [_TEMPLATE_GROUP, _PRESENTATION_GROUP]
    parents += ["/acquisition"] * bool(settings.images)
    nodes = (node for parent in parents for node in file.get(parent, {}).values())
    groups = {node.name: node for node in nodes if is_image_container(node)}
    names = [
        name for name in groups if name.removesuffix("_unwarped") not in groups.keys() - {name}
    ]
    if settings.images:
        names = [name for name in groups if name.endswith(f"/{settings.images.lstrip('/')}")]
    elif not groups:
        raise InputError(f"{path} stores no stimulus images. Put their files in images/.")
    # AllenSDK names a table after its template.
    names = [name for name in names if f"{name}_presentations".endswith(f"/{table_name}")] or names
    sets = [read_image_set(path, groups[name], settings) for name in names]
    sets = [images for images in sets if _match_names(images, labels)] or sets
    if len(sets) != 1:
        raise InputError(
            f"{path} stores images in {format_truncated_list(groups, 20) or 'no container'}. Set "
            f"`data.nwb.images` to the one that the table '{table_name}' refers to."
        )
    return sets[0]


def _match_names(images: ImageSet, labels: Collection[str]) -> dict[str, int] | None:
    """Return each label's image index if all labels are names, with or without an extension."""
    indices = _index_names(images)
    return {label: indices[label] for label in labels} if indices.keys() >= set(labels) else None


def _index_names(images: ImageSet) -> dict[str, int]:
    names = images.names if images.has_names else []
    stems = {nwb_images.remove_suffix(name): index for index, name in enumerate(names)}
    return (stems if len(stems) == len(names) else {}) | {name: i for i, name in enumerate(names)}


def _parse_indices(
    images: ImageSet, labels: Collection[str], first_index: int | None, is_table: bool
) -> dict[str, int]:
    """Return each label's 0-based index. Unlike an IndexSeries, a table may count from 1."""
    source, first = f"{images.name} in {images.path}", first_index or 0
    hint = "List stimuli without an image in `data.columns.blanks`."
    if not (images.has_order and all(map(str.isdecimal, labels))):
        unknown = sorted(
            set(labels).difference(_index_names(images)), key=lambda s: (s.isdecimal(), s)
        )
        order = "" if images.has_order else ", and no order_of_images for indices"
        raise InputError(
            f"{source} has no image called {format_truncated_list(unknown)}. It has "
            f"{format_truncated_list(images.names)}{order}. {hint}"
        )
    indices = {label: int(label) - first for label in labels}
    low, high = min(indices.values(), default=0), max(indices.values(), default=0)
    if low < 0 or high >= len(images.names) or (is_table and low > 0 and first_index is None):
        raise InputError(
            f"The presentations have indices from {low + first} to {high + first}, and {source} "
            f"has {len(images.names)} images. Set `data.nwb.first_index` to the index of its first "
            f"image, 0 or 1. {hint}"
        )
    return indices
