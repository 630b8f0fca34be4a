"""Selecting and naming one subject's targets, from its betas, masks and ROI files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list
from datamodules.grids import Grid, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.readers.betas import alignment, vectors
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.label_maps import LabelMap, read_label_maps
from datamodules.readers.betas.masks import describe_masks, read_masks, select_masked
from datamodules.readers.betas.rois import describe_empty_rois, name_rois
from datamodules.readers.betas.segments import Segment, create_grid_error, split_grid
from datamodules.readers.betas.store import find_measured_locations
from datamodules.readers.betas.target_table import build_target_table


@dataclass(frozen=True)
class TargetSelection:
    """The targets of one subject. A block is a run or session, and its parts are its files.

    Attributes:
        blocks: The blocks, each with one part, or with the left and then the right hemisphere.
        locations: Per part, the (n,) indices of its targets among the file's locations.
        targets: A row per target, in the order of `locations`.
        grids: Per part, the grid with what paths, masks and ROIs add to it. One vector that
            holds both hemispheres has two.
        notes: What was assumed or left out, as sentences.
    """

    blocks: list[list[BetasFile]]
    locations: list[NDArray[np.intp]]
    targets: pd.DataFrame
    grids: tuple[Grid, ...]
    notes: list[str]


def select_targets(
    root: Path, blocks: list[list[BetasFile]], mask_paths: list[Path], roi_paths: list[Path]
) -> TargetSelection:
    """Select the locations in the masks, or all with data if there is no mask, and label them."""
    blocks = alignment.order_parts(blocks, root)
    parts = [list(files) for files in zip(*blocks, strict=True)]
    files = [alignment.get_reference_file(part, root) for part in parts]
    masks = read_masks(mask_paths, root)
    rois = [each for path in roi_paths for each in read_label_maps(path, root, "data.rois")]
    segments, file_grids = _split_files(files, masks or rois, root)
    segments, notes = alignment.align_segments(segments, [*masks, *rois], root)
    # A CIFTI grid is complete. Every other grid is one segment.
    grids = (*file_grids, *(each.grid for each in segments if each.structures is None))
    notes += describe_masks(segments, masks) if masks else []
    selected = []
    for index, (file, part) in enumerate(zip(files, parts, strict=True)):
        members = [segment for segment in segments if segment.part == index]
        if isinstance(file.grid, VectorGrid) and (masks or rois):
            members, note = vectors.locate_in_vector(file, members, masks, rois)
            notes.append(note)
        selected += _select_locations(members, part, masks, notes)
    if not any(len(segment.indices) for segment in selected):
        betas = format_truncated_list(file.path for file in files)
        if masks:
            listed = format_truncated_list(mask_paths)
            raise InputError(
                f"The mask {listed} selects no location of {betas}. Change `data.mask`."
            )
        raise InputError(f"No location of {betas} has data: all are 0 or NaN.")
    named_rois, name_notes = name_rois(rois, root)
    targets = build_target_table(selected, named_rois, masks)
    notes += name_notes + describe_empty_rois(named_rois, set(targets.get("roi", ())))
    if (
        selected[0].structures is None
        and isinstance(grids[0], VolumeGrid)
        and "hemisphere" in targets
    ):
        notes.append(
            f"{(targets['hemisphere'] != '').sum():,} of {len(targets):,} voxels take a hemisphere "
            "from the name of a mask or ROI file. Results per hemisphere cover only those."
        )
    locations = [
        np.concatenate([segment.locations for segment in selected if segment.part == index])
        for index in range(len(parts))
    ]
    return TargetSelection(blocks, locations, targets, grids, notes)


def _split_files(
    files: list[BetasFile], maps: list[LabelMap], root: Path
) -> tuple[list[Segment], list[Grid]]:
    """Return the segments of the parts `files`, and their dense CIFTI grids."""
    segments, dense_grids = [], []
    for index, file in enumerate(files):
        grid = file.grid
        if isinstance(grid, VectorGrid) and maps:
            grid, members = vectors.split_vector(file, index, maps, root)
            if len(files) > 1 and not isinstance(grid, SurfaceGrid):
                raise create_grid_error(members[0].path, grid, file.path, file.grid)
        else:
            if isinstance(grid, VectorGrid) and len(files) > 1:
                grid = SurfaceGrid(grid.location_count)
            members = split_grid(file.path, grid, index)
        segments += members
        dense_grids += [grid] * (members[0].structures is not None)
    return segments, dense_grids


def _select_locations(
    segments: list[Segment], files: list[BetasFile], masks: list[LabelMap], notes: list[str]
) -> list[Segment]:
    """Restrict one part's `segments` to the masks, or else to the locations with data."""
    if masks:
        return [segment.select_rows(select_masked(segment, masks)) for segment in segments]
    is_measured = find_measured_locations(files)
    if not is_measured.all():
        notes.append(
            f"Without `data.mask`, the targets are the {is_measured.sum():,} of "
            f"{len(is_measured):,} locations of {files[0].path.name} that have data."
        )
    return [segment.select_rows(is_measured[segment.locations]) for segment in segments]
