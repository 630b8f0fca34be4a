"""Naming the labels of ROI files, and assigning the names to targets."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list
from datamodules.readers.betas import label_names
from datamodules.readers.betas.label_maps import LabelMap
from datamodules.readers.betas.label_names import is_background
from datamodules.readers.betas.meshes import get_relative_path
from datamodules.readers.betas.segments import Segment
from datamodules.readers.cortex import join_rois


def name_rois(maps: list[LabelMap], root: Path) -> tuple[list[LabelMap], list[str]]:
    """Return `maps` with a name for each label that is an ROI, and notes on the names' origin."""
    # An atlas is one layer of the files that differ only by hemisphere or session.
    atlases: dict[tuple[PurePath, str], list[LabelMap]] = defaultdict(list)
    for label_map in maps:
        shared_path = label_names.get_shared_path(get_relative_path(label_map.path, root))
        atlases[shared_path, label_map.layer].append(label_map)
    notes: list[str] = []
    named = {
        key: _name_atlas(members, root, len(atlases) > 1, notes) for key, members in atlases.items()
    }
    atlases_by_name = defaultdict(set)
    for key, members in named.items():
        for name in (name for member in members for name in member.names.values()):
            atlases_by_name[name].add(key)
    if repeated := [name for name, keys in atlases_by_name.items() if len(keys) > 1]:
        notes.append(
            "ROI names that several atlases or masks define are prefixed with their file's: "
            f"{format_truncated_list(repeated)}."
        )
    results = []
    for (shared_path, layer), members in named.items():
        prefix = "_".join(filter(None, [*shared_path.parts, layer]))
        for member in members:
            names = {
                label: (f"{prefix}_{name}" if name in repeated else name).replace(";", ",")
                for label, name in member.names.items()
            }
            results.append(replace(member, names=names))
    return results, list(dict.fromkeys(notes))


def assign_rois(segment: Segment, maps: list[LabelMap]) -> list[str]:
    """Return the ROI names of the (n,) locations of `segment`, joined with `;`."""
    rows_by_index = np.full(segment.grid.location_count, -1)
    rows_by_index[segment.indices] = np.arange(row_count := len(segment.indices))
    # ROIs that do not overlap share a column, so hundreds of masks cost as much as one atlas.
    columns: list[NDArray[np.object_]] = []
    for label_map in (label_map for label_map in maps if label_map.applies_to(segment.grid)):
        labels, codes = np.unique(label_map.labels, return_inverse=True)
        names = np.array([label_map.names.get(label, "") for label in labels.tolist()], object)
        rows, names = rows_by_index[label_map.indices], names[codes]
        is_pending = (rows >= 0) & (names != "")
        rows, names = rows[is_pending], names[is_pending]
        for column in columns:
            is_free = (column[rows] == "") | (column[rows] == names)
            column[rows[is_free]] = names[is_free]
            rows, names = rows[~is_free], names[~is_free]
        if len(rows):
            columns.append(np.full(row_count, "", object))
            columns[-1][rows] = names
    return join_rois([column.tolist() for column in columns], row_count)


def describe_empty_rois(maps: list[LabelMap], target_rois: set[str]) -> list[str]:
    """Return a note on the ROIs of `maps` that are in none of the joined names `target_rois`."""
    assigned = {name for names in target_rois for name in names.split(";")}
    defined = dict.fromkeys(name for label_map in maps for name in label_map.names.values())
    empty = [name for name in defined if name not in assigned]
    return [f"These ROIs contain no target: {format_truncated_list(empty, 10)}."] * bool(empty)


def _name_atlas(
    members: list[LabelMap], root: Path, has_others: bool, notes: list[str]
) -> list[LabelMap]:
    """Name the labels that occur in one atlas or mask, and append to `notes`."""
    path, layer = members[0].path, members[0].layer
    file_name = label_names.get_file_roi_name(get_relative_path(path, root))
    is_layer_named = layer and not layer.isdecimal()
    atlas_name = layer if is_layer_named else "_".join(filter(None, [file_name, layer]))
    label_sets = [np.unique(member.labels).tolist() for member in members]
    is_binary = all(len(labels) < 2 for labels in label_sets)
    results = []
    for member, labels in zip(members, label_sets, strict=True):
        source, table = member.path, dict(member.names)
        table_path = None if any(table.values()) else label_names.find_name_table(source, root)
        # Text beside a single mask is its data or description.
        if table_path and not (is_binary and not layer and table_path.suffix in (".txt", ".csv")):
            source, table = table_path, label_names.read_name_table(table_path)
            notes.append(f"The ROI names of {member.path.name} are from {source.name}.")
            if is_binary and layer:
                table = _get_layer_name(table, source, member)
        if is_binary and not any(label in table for label in labels or table):
            # An empty mask is named too, so that the notes list it.
            names = dict.fromkeys(labels or [1], atlas_name)
        else:
            names = {label: table.get(label, "") for label in labels}
            if unnamed := [label for label in labels if not names[label]]:
                notes.append(_describe_unnamed(member.path, unnamed, source, table))
                names |= {label: f"{atlas_name}_" * has_others + str(label) for label in unnamed}
            names = {label: name for label, name in names.items() if not is_background(name)}
        results.append(replace(member, names=names))
    return results


def _get_layer_name(table: dict[int, str], source: Path, member: LabelMap) -> dict[int, str]:
    """Return the name of a stack's binary layer, which is that of the table's row of its number."""
    names = [name for _, name in sorted(table.items()) if not is_background(name)]
    if not member.layer.isdecimal():
        return {}
    if len(names) != member.layer_count:
        raise InputError(
            f"{source} has {len(names)} names, but {member.path} has {member.layer_count} masks. "
            "List one name per mask."
        )
    return {int(member.labels.max(initial=1)): names[int(member.layer) - 1]}


def _describe_unnamed(path: Path, labels: list[int], source: Path, table: dict[int, str]) -> str:
    listed = format_truncated_list(labels)
    if not table:
        return (
            f"The ROIs of {path.name} are named by their labels. To name them, add a .tsv file of "
            "the same name, with the columns 'index' and 'name'."
        )
    if source != path and not is_background(table.get(0, "unknown")):
        raise InputError(
            f"{source} names the background label 0 '{table[0]}' and lacks the labels {listed} of "
            f"{path}, so its indices are probably shifted. List each name with its label."
        )
    return f"{source.name} has no name for the labels {listed}, which are named by their numbers."
