"""Identifying a mesh's hemisphere and template from its file's path and its vertex count."""

import re
from dataclasses import replace
from pathlib import Path, PurePath

from datamodules.errors import InputError
from datamodules.grids import Grid, SurfaceGrid
from datamodules.readers.betas.entities import parse_entities
from datamodules.readers.betas.hemispheres import find_hemisphere

# By vertices per hemisphere.
_FSAVERAGE_SPACES = {
    642: "fsaverage3",
    2_562: "fsaverage4",
    10_242: "fsaverage5",
    40_962: "fsaverage6",
    163_842: "fsaverage",
}
# 163,842 vertices are fsaverage or fsLR 164k.
_SPACES_BY_COUNT = {10_242: "fsaverage5", 40_962: "fsaverage6", 32_492: "fsLR", 59_292: "fsLR"}
NATIVE_SPACE = "fsnative"
_SPACE_PATTERNS = {
    "fsaverage": r"fsaverage(?!_?(?:lr|sym))",
    "fsLR": r"fs(?:average)?_?lr",
    NATIVE_SPACE: r"fsnative|(?<![a-z])native|^individual$",
}


def get_relative_path(path: Path, root: Path) -> PurePath:
    """Return the part of `path` that may hold entities: below `root`, or else its name."""
    return path.relative_to(root) if path.is_relative_to(root) else PurePath(path.name)


def identify_mesh(grid: Grid, path: Path, root: Path) -> Grid:
    """Add the hemisphere and space that `path` names to a mesh. Return other grids unchanged."""
    if not isinstance(grid, SurfaceGrid):
        return grid
    hemisphere = find_hemisphere(get_relative_path(path, root))
    if {hemisphere, grid.hemisphere} == {"lh", "rh"}:
        raise InputError(
            f"The path of {path} names the hemisphere {hemisphere}, but its metadata names "
            f"{grid.hemisphere}. Correct the name or the file's AnatomicalStructurePrimary."
        )
    return identify_space(replace(grid, hemisphere=grid.hemisphere or hemisphere), path, root)


def identify_space(grid: Grid, path: Path, root: Path) -> Grid:
    """Like `identify_mesh`, for a CIFTI file, which has both meshes even if it is `L_V1`."""
    if not isinstance(grid, SurfaceGrid):
        return grid
    space = grid.space or _find_space(get_relative_path(path, root))
    if re.fullmatch(r"fsaverage\d?", space) and grid.location_count:
        # The resolution may be in another entity, and a mesh of any other size is not fsaverage.
        space = _FSAVERAGE_SPACES.get(grid.location_count, "")
    return replace(grid, space=space)


def infer_space(vertex_count: int, path: Path) -> str:
    """Return the template that has `vertex_count` vertices, or "" if none or several do."""
    if vertex_count == 163_842 and path.suffix in (".mgh", ".mgz"):
        return "fsaverage"  # fsLR data is not stored in FreeSurfer's format.
    return _SPACES_BY_COUNT.get(vertex_count, "")


def _find_space(relative_path: PurePath) -> str:
    """Return the `space` entity, or else the space in the last path component that has one."""
    entity = parse_entities(relative_path).get("space", "")
    if entity.lower().startswith(("mni", "t1w")):
        entity = ""  # A volume's space says nothing about the mesh.
    for text in [entity] if entity else reversed(relative_path.parts):
        spaces = [name for name, regex in _SPACE_PATTERNS.items() if re.search(regex, text.lower())]
        if spaces:
            # A name such as `native_to_fsaverage` is ambiguous.
            return spaces[0] if len(spaces) == 1 else ""
    return entity
