"""Finding a study's files, and pairing betas with events by the entities in their paths."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from datamodules.errors import InputError, format_truncated_list
from datamodules.readers.betas.entities import (
    RUN_KEYS,
    are_compatible,
    normalize_label,
    parse_entities,
)
from datamodules.readers.betas.hemispheres import find_hemisphere
from datamodules.readers.betas.settings import (
    DEFAULT_EVENTS,
    BetasSettings,
    Patterns,
    list_patterns,
)

# A glob such as `*_dseg.*` also matches the files that describe an image.
_SIDECAR_SUFFIXES = (".json", ".tsv", ".csv", ".txt", ".ctab", ".lut")


@dataclass(frozen=True)
class StudyFile:
    """A file, with its path relative to the data directory and its labels for `RUN_KEYS`."""

    path: Path
    name: Path
    entities: dict[str, str]


@dataclass(frozen=True)
class Block:
    """One file of betas, or one per hemisphere, with its events files in the trials' order."""

    betas: list[StudyFile]
    events: list[StudyFile]


def match_pattern(root: Path, pattern: str) -> list[StudyFile]:
    """Return the file `pattern`, or else a glob's matches. Without a slash it matches any depth."""
    names = [pattern]
    if not (root / pattern).is_file():
        pattern = pattern if "/" in pattern else f"**/{pattern}"
        names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips ._ files)
    files = []
    for path in sorted(root / name for name in names if not (root / name).is_dir()):
        name = Path(os.path.relpath(path, root))
        entities = {key: label for key, label in parse_entities(name).items() if key in RUN_KEYS}
        files.append(StudyFile(path, name, entities))
    return files


def has_events(root: Path, patterns: Patterns = None) -> bool:
    """Return whether a file below `root` matches `patterns` or the default name of events."""
    return any(match_pattern(root, item) for item in (*list_patterns(patterns), DEFAULT_EVENTS))


def resolve_inherited_settings(
    settings: BetasSettings, fit_settings: Mapping[str, Any], root: Path
) -> BetasSettings:
    """Return `settings`, or none if they are those of a fit and `root` has another format."""
    inherited = {
        name: patterns
        for name, patterns in asdict(settings).items()
        if patterns and patterns == fit_settings.get(name)
    }
    if not inherited or root.resolve() == Path(fit_settings["root"]):
        return settings
    if settings == BetasSettings(**inherited) and not has_events(root, settings.events):
        return BetasSettings()
    for name in ("betas", "events"):
        if any(Path(pattern).is_absolute() for pattern in list_patterns(inherited.get(name))):
            raise InputError(
                f"The model was fitted on {fit_settings['root']} with the {name} "
                f"{inherited[name]}, which may not be those of {root}. Set `data.{name}` to a path "
                "or glob relative to `data.root`."
            )
    return settings


def find_files(root: Path, patterns: Patterns, setting: str) -> list[StudyFile]:
    """Return the files that `data.SETTING` names. Each of its `patterns` must match one."""
    files: dict[Path, StudyFile] = {}
    sidecars = (".json",) if setting == "events" else _SIDECAR_SUFFIXES
    for pattern in list_patterns(patterns):
        matches = [
            file for file in match_pattern(root, pattern) if file.path.suffix not in sidecars
        ]
        if not matches:
            raise InputError(
                f"No file below {root} matches '{pattern}'. Set `data.{setting}` to a path or "
                "glob relative to `data.root`."
            )
        files |= {file.name: file for file in matches}
    # A NIfTI pair is one image.
    duplicates = {name.with_suffix(".img") for name in files if name.suffix == ".hdr"}
    return [file for name, file in files.items() if name not in duplicates]


def group_betas(betas: Iterable[StudyFile]) -> list[list[StudyFile]]:
    """Group the hemispheres of each run or session, and sort the groups by their entities."""
    groups = defaultdict(list)
    for file in betas:
        groups[_get_sort_key(file)].append(file)
    for files in groups.values():
        # A GIFTI file may state its hemisphere only in its metadata, which `order_parts` checks.
        is_gifti = all(file.path.suffix == ".gii" for file in files)
        has_hemispheres = is_gifti or {find_hemisphere(file.name) for file in files} == {"lh", "rh"}
        if len(files) > (2 if has_hemispheres else 1):
            raise _create_duplicate_error(files, "betas")
    # A file of a whole session beside the files of its runs would count each trial twice.
    for first, second in combinations((files[0] for files in groups.values()), 2):
        if are_compatible(first.entities, second.entities):
            raise _create_duplicate_error([first, second], "betas")
    return [groups[key] for key in sorted(groups)]


def pair_events(betas: list[StudyFile], events: list[StudyFile]) -> Block:
    """Select and order the `events` of one group of `betas`."""
    entities = betas[0].entities
    matches = [file for file in events if are_compatible(file.entities, entities)]
    # By BIDS's inheritance principle, a more specific file replaces a general one.
    matches = [
        file for file in matches if not any(_is_more_specific(other, file) for other in matches)
    ]
    if not matches:
        raise InputError(
            f"No events file has the subject, session, task and run of {betas[0].path}. The events "
            f"files are {format_truncated_list(file.name for file in events)}. Add its events, or "
            "exclude it from `data.betas`."
        )
    for first, second in combinations(matches, 2):
        if _get_sort_key(first) == _get_sort_key(second):
            raise _create_duplicate_error([first, second], "events")
        if not _have_known_order(first, second):
            raise InputError(
                f"{first.path} and {second.path} both match {betas[0].path}, and their run and "
                "session numbers do not give their order. Add the missing entities, such as "
                "sub-01, ses-pre or task-images, to the betas' name, or narrow `data.events`."
            )
    return Block(betas, sorted(matches, key=_get_sort_key))


def find_subject(file: StudyFile, events: list[StudyFile]) -> str:
    """Return a name such as `sub-01` from the path of `file` or of its `events`, or else ""."""
    matches = (other for other in [file, *events] if are_compatible(other.entities, file.entities))
    return next(
        (f"sub-{other.entities['sub']}" for other in matches if "sub" in other.entities), ""
    )


def select_subject_files(files: list[StudyFile], subject: str, setting: str) -> list[Path]:
    """Return the masks or ROI files whose paths name `subject` or no subject."""
    entities = {"sub": subject.removeprefix("sub-")} if subject else {}
    selected = [file for file in files if are_compatible(file.entities, entities)]
    labels = {normalize_label(file.entities["sub"]) for file in selected if "sub" in file.entities}
    if (files and not selected) or len(labels) > 1:
        raise InputError(
            f"`data.{setting}` matches {format_truncated_list(file.name for file in files)}, but "
            f"the betas are those of {subject or 'a subject that their paths do not name'}. Give "
            "each subject a file with its sub- entity, or all subjects one without."
        )
    return [file.path for file in selected]


def _get_sort_key(file: StudyFile) -> tuple[tuple[str, int], ...]:
    """Split each label into text and a final number, so that run 2 precedes run 10."""
    labels = (file.entities.get(key, "").casefold() for key in RUN_KEYS)
    matches = (re.fullmatch(r"(.*?)(\d*)", label) for label in labels)
    return tuple((match[1], int(match[2] or -1)) for match in matches if match)


def _is_more_specific(file: StudyFile, other: StudyFile) -> bool:
    has_more_keys = file.entities.keys() > other.entities.keys()
    return has_more_keys and are_compatible(file.entities, other.entities)


def _have_known_order(first: StudyFile, second: StudyFile) -> bool:
    """Return whether two files differ only in the numbers of their session and run."""
    labels = zip(RUN_KEYS, _get_sort_key(first), _get_sort_key(second), strict=True)
    return all(
        left == right or (key in ("ses", "run") and left[0] == right[0])
        for key, left, right in labels
    )


def _create_duplicate_error(files: list[StudyFile], setting: str) -> InputError:
    return InputError(
        f"The paths of {format_truncated_list(file.path for file in files)} do not tell their "
        f"trials apart. Narrow `data.{setting}`, or give each run or session one file, with "
        "entities such as sub-01_ses-1_run-2_hemi-L in its name."
    )
