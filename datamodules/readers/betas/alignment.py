"""Checking the grids of runs, masks and ROIs against each other, and completing the betas'."""

from dataclasses import replace
from pathlib import Path

from datamodules.errors import InputError, format_truncated_list
from datamodules.grids import SurfaceGrid, VolumeGrid
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.hemispheres import find_hemisphere, remove_hemisphere
from datamodules.readers.betas.label_maps import LabelMap
from datamodules.readers.betas.meshes import (
    get_relative_path,
    identify_mesh,
    identify_space,
    infer_space,
)
from datamodules.readers.betas.segments import (
    Segment,
    check_same_grid,
    create_grid_error,
    get_hemisphere,
)
from datamodules.readers.cortex import HEMISPHERES

_HEMISPHERE_FIX = "Add `hemi-L` or `hemi-R` to its name."


def find_file_hemisphere(file: BetasFile, root: Path) -> str:
    """Return the hemisphere in the metadata or path of `file`, or ""."""
    hemisphere = get_hemisphere(identify_mesh(file.grid, file.path, root))
    return hemisphere or find_hemisphere(get_relative_path(file.path, root))


def order_parts(blocks: list[list[BetasFile]], root: Path) -> list[list[BetasFile]]:
    """Order each block's files left then right, and check that all blocks have the same grids."""
    blocks = [sorted(block, key=lambda file: find_file_hemisphere(file, root)) for block in blocks]
    for block in blocks:
        paths = format_truncated_list(file.path for file in block)
        hemispheres = tuple(find_file_hemisphere(file, root) for file in block)
        has_volume = any(isinstance(file.grid, VolumeGrid) for file in block)
        if len(block) > 1 and (hemispheres != HEMISPHERES or has_volume):
            raise InputError(
                f"{paths} belong to one run, but are not its left and right surface. Narrow "
                "`data.betas` to one file per run, or one per hemisphere."
            )
        if len(block) != len(blocks[0]):
            raise InputError(
                f"One run has {paths}, but another has "
                f"{format_truncated_list(file.path for file in blocks[0])}. Give every run the "
                "same hemispheres."
            )
    for files in zip(*blocks, strict=True):
        reference = get_reference_file(list(files), root)
        reference_grid = identify_mesh(reference.grid, reference.path, root)
        for file in files:
            check_same_grid(
                file.path, identify_mesh(file.grid, file.path, root), reference.path, reference_grid
            )
    return blocks


def get_reference_file(files: list[BetasFile], root: Path) -> BetasFile:
    """Return the first of the runs' `files` that states the most about their grid."""

    def count_unknowns(file: BetasFile) -> int:
        grid = identify_mesh(file.grid, file.path, root)
        if isinstance(grid, SurfaceGrid):
            return 2 * (not grid.hemisphere) + (not grid.space)
        return isinstance(grid, VolumeGrid) and grid.affine is None

    return min(files, key=count_unknowns)


def align_segments(
    segments: list[Segment], maps: list[LabelMap], root: Path
) -> tuple[list[Segment], list[str]]:
    """Complete the grids of `segments` from `maps`, check each map, and return notes too."""
    notes: list[str] = []
    segments = [_identify_segment(segment, root) for segment in segments]
    segments = _assign_hemisphere(segments, maps, notes)
    segments = [_complete_grid(segment, maps, notes) for segment in segments]
    used_paths = set()
    for label_map in maps:
        for segment in (segment for segment in segments if label_map.applies_to(segment.grid)):
            _check_map(label_map, segment)
            used_paths.add(label_map.path)
    used_names = {remove_hemisphere(path.as_posix()) for path in used_paths}
    for label_map in (label_map for label_map in maps if label_map.path not in used_paths):
        if remove_hemisphere(label_map.path.as_posix()) not in used_names:
            raise create_grid_error(
                label_map.path, label_map.file_grid, segments[0].path, segments[0].grid
            )
        notes.append(f"{label_map.path.name} was not used: the betas lack its hemisphere.")
    return segments, list(dict.fromkeys(notes))


def _identify_segment(segment: Segment, root: Path) -> Segment:
    identify = identify_mesh if segment.structures is None else identify_space
    return replace(segment, grid=identify(segment.grid, segment.path, root))


def _assign_hemisphere(
    segments: list[Segment], maps: list[LabelMap], notes: list[str]
) -> list[Segment]:
    """Give a mesh without a hemisphere that of `maps`; raise `InputError` if it is ambiguous."""
    meshes = [segment for segment in segments if isinstance(segment.grid, SurfaceGrid)]
    paths = {each.grid.hemisphere: each.path for each in maps if isinstance(each.grid, SurfaceGrid)}
    if len(meshes) > 1 and "" in paths:
        raise InputError(
            f"The hemisphere of {paths['']} is unknown, and the betas have both. {_HEMISPHERE_FIX}"
        )
    paths.pop("", None)
    segment = segments[0]
    if not paths or not isinstance(segment.grid, SurfaceGrid) or segment.grid.hemisphere:
        return segments
    if len(paths) > 1:
        raise InputError(
            f"The hemisphere of {segment.path} is unknown, and the masks or ROIs have both: "
            f"{format_truncated_list(dict.fromkeys(paths.values()))}. {_HEMISPHERE_FIX}"
        )
    [(hemisphere, path)] = paths.items()
    notes.append(
        f"{segment.path.name} names no hemisphere, and takes {hemisphere} from {path.name}."
    )
    return [replace(segment, grid=replace(segment.grid, hemisphere=hemisphere))]


def _complete_grid(segment: Segment, maps: list[LabelMap], notes: list[str]) -> Segment:
    """Take a missing affine or space from the first map with the same size that has one."""
    grid = segment.grid
    for label_map in (label_map for label_map in maps if label_map.applies_to(grid)):
        other = label_map.grid
        if isinstance(grid, VolumeGrid) and isinstance(other, VolumeGrid):
            if grid.affine is None and grid.shape == other.shape:
                notes.append(f"The betas have no affine, and take that of {label_map.path.name}.")
                return replace(segment, path=label_map.path, grid=other)
        elif isinstance(grid, SurfaceGrid) and isinstance(other, SurfaceGrid):
            is_same_size = grid.location_count == other.location_count
            if is_same_size and other.space and not grid.space:
                return replace(segment, path=label_map.path, grid=replace(grid, space=other.space))
    if isinstance(grid, SurfaceGrid) and not grid.space:
        # Other templates, such as CIVET and onavg, have fsaverage's vertex counts.
        if (space := infer_space(grid.location_count, segment.path)).startswith("fsaverage"):
            notes.append(
                f"The mesh of {grid.location_count:,} vertices was taken as {space}. If it is "
                "another, add its name to the betas' file names, as in `space-fsnative`."
            )
        return replace(segment, grid=replace(grid, space=space))
    return segment


def _check_map(label_map: LabelMap, segment: Segment) -> None:
    grid, reference = label_map.grid, segment.grid
    if isinstance(reference, VolumeGrid) and segment.structures is None:
        grid = label_map.file_grid  # A volume would silently lose a CIFTI file's cortex.
    if (
        isinstance(grid, SurfaceGrid)
        and isinstance(reference, SurfaceGrid)
        and not grid.location_count
    ):
        # A `.label` fits any mesh that has its vertices, in any resolution of fsaverage.
        count = max(reference.location_count, int(label_map.indices.max(initial=0)) + 1)
        space = reference.space if reference.space.startswith(grid.space) else grid.space
        grid = replace(grid, location_count=count, space=space)
    check_same_grid(label_map.path, grid, segment.path, reference)
