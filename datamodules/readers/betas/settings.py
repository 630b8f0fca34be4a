"""The settings that name a lab's fMRI files."""

import os
from dataclasses import dataclass
from pathlib import Path

# One or more paths or globs below the data directory
Patterns = str | list[str] | None
DEFAULT_EVENTS = "*events.tsv"
DEFAULT_BETAS = (
    *(f"*betas*.{suffix}" for suffix in ("nii", "nii.gz", "gii")),
    *(f"*TYPED_FITHRF_GLMDENOISE_RR.{suffix}" for suffix in ("hdf5", "mat", "npy")),
)


@dataclass(frozen=True)
class BetasSettings:
    """The `ResponseDataModule` arguments of the same names."""

    betas: Patterns = None
    events: Patterns = None
    mask: Patterns = None
    rois: Patterns = None


def list_patterns(patterns: Patterns) -> list[str]:
    """Return `patterns` as a list, which is empty for None."""
    return [patterns] if isinstance(patterns, str) else patterns or []


def convert_patterns(patterns: Patterns | Path, root: Path | None) -> Patterns:
    """Convert paths to strings, and make those that start with `root` relative to it.

    An evaluation inherits them, and must read its own directory's files instead of the fit's.
    """
    if isinstance(patterns, str | Path):
        return _remove_root(str(patterns), root)
    return [_remove_root(str(pattern), root) for pattern in patterns] if patterns else None


def _remove_root(pattern: str, root: Path | None) -> str:
    if root is None:
        return pattern
    prefixes = [root.absolute(), root.resolve()]
    # A shell completes paths from the working directory, but those below `root` take precedence.
    if not (root / (relative_root := Path(os.path.relpath(root)))).exists():
        prefixes.append(relative_root)
    prefix = next(filter(Path(pattern).is_relative_to, prefixes), None)
    # Without a slash, a glob would match at any depth.
    return f"./{Path(pattern).relative_to(prefix).as_posix()}" if prefix else pattern
