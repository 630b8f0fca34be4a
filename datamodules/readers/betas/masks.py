"""Combining masks, and selecting their locations."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list
from datamodules.readers.betas.label_maps import LabelMap, read_label_maps
from datamodules.readers.betas.segments import Segment, describe_grid

_RUN_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:(?:ses|task|acq|dir|run)-[a-z0-9+]+|(?:run|sess?|session)_?\d+)[_/]?",
    re.IGNORECASE,
)


def read_masks(paths: list[Path], root: Path) -> list[LabelMap]:
    """Read the files of `data.mask`, each of which must have one layer."""
    masks = [mask for path in paths for mask in read_label_maps(path, root, "data.mask")]
    if stack := next((mask for mask in masks if mask.layer), None):
        raise InputError(f"{stack.path} has several volumes or maps, but `data.mask` needs one.")
    return masks


def select_masked(segment: Segment, masks: list[LabelMap]) -> NDArray[np.bool_]:
    """Return whether each of the (n,) locations of `segment` is in the combined `masks`.

    Masks whose paths differ only by session or run are intersected, because a target needs data
    in every run. All others, such as the masks of several regions, are united.
    """
    is_selected = np.zeros(segment.grid.location_count, bool)
    for group in _group_masks(segment, masks):
        indices = np.concatenate([mask.indices for mask in group])
        is_selected |= np.bincount(indices, minlength=len(is_selected)) == len(group)
    return is_selected[segment.indices]


def describe_masks(segments: list[Segment], masks: list[LabelMap]) -> list[str]:
    """Return notes on how `masks` were combined, and on the segments that none of them covers."""
    notes = []
    for segment in segments:
        groups = _group_masks(segment, masks)
        if not groups:
            notes.append(
                f"`data.mask` does not cover the grid of {describe_grid(segment.grid)} in "
                f"{segment.path.name}, which therefore has no targets."
            )
        if len(groups) > 1:
            names = format_truncated_list(group[0].path.name for group in groups)
            notes.append(f"The targets are the union of the masks {names}.")
        for group in (group for group in groups if len(group) > 1):
            names = format_truncated_list((mask.path.name for mask in group), 2)
            notes.append(f"The masks of different runs or sessions were intersected: {names}.")
    return list(dict.fromkeys(notes))


def _group_masks(segment: Segment, masks: list[LabelMap]) -> list[list[LabelMap]]:
    groups = defaultdict(list)
    for mask in masks:
        if mask.applies_to(segment.grid):
            groups[_RUN_PATTERN.sub("", mask.path.as_posix())].append(mask)
    return list(groups.values())
