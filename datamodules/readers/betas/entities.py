"""The BIDS entities, such as subject, session and run, in a file's path."""

import re
from collections.abc import Mapping
from pathlib import PurePath

# The entities that identify a run. Others, such as `space` and `desc`, describe its processing.
RUN_KEYS = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run")
_ENTITY_PATTERN = re.compile(r"(?:^|[_.])([a-zA-Z]+)-([a-zA-Z0-9+]+)(?=[_.]|$)")
# Spellings outside BIDS, such as `subj01`, `session_2` and `Run3`
_NUMBERED_PATTERN = re.compile(
    r"(?i)(?:^|(?<=[_. ]))(sub(?:j|ject)?|ses(?:s|sion)?|run)[-_ ]?(\d+)(?=[-_. ]|$)"
)


def parse_entities(path: PurePath) -> dict[str, str]:
    """Return the labels in a relative `path` by key. The file's name overrides its directories."""
    entities: dict[str, str] = {}
    for part in path.parts:
        entities |= {key[:3].lower(): label for key, label in _NUMBERED_PATTERN.findall(part)}
        entities |= {key.lower(): label for key, label in _ENTITY_PATTERN.findall(part)}
    return entities


def normalize_label(label: str) -> str:
    """Return the form in which labels are compared, so that `run-1` matches `run-01`."""
    return str(int(label)) if label.isdecimal() else label.casefold()


def are_compatible(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether two files have equal labels for all keys that both have."""
    return all(
        normalize_label(first[k]) == normalize_label(second[k]) for k in first.keys() & second
    )
