"""The hemisphere marker in a file's path, as BIDS, FreeSurfer and the HCP write it."""

import re
from pathlib import PurePath

# The label of one of these entities is not a hemisphere: `sub-RH` and `task-left`, for example.
_OTHER_ENTITIES = "".join(f"(?<!{key}-)" for key in ("sub", "ses", "task", "run", "acq", "dir"))
_MARKER = (
    rf"(?<![^-_./ ]){_OTHER_ENTITIES}"
    r"(?:(?i:hemi(?:sphere)?[-_]?(?:left|right|[lr]h?)|(?:cortex_?)?(?:left|right)|[lr]h)|[LR])"
    r"(?![^-_./ ])"
)
_LEFT_PATTERN = re.compile(r"(?i)(?:left|lh?)$")


def find_hemisphere(relative_path: PurePath | str) -> str:
    """Return `lh` or `rh` from the last path component with a marker; "" for none or both."""
    for name in reversed(PurePath(relative_path).parts):
        markers = re.findall(_MARKER, name)
        if hemispheres := {"lh" if _LEFT_PATTERN.search(marker) else "rh" for marker in markers}:
            return hemispheres.pop() if len(hemispheres) == 1 else ""
    return ""


def remove_hemisphere(name: str) -> str:
    """Return a file name or POSIX path without its markers, which both hemispheres then share."""
    return re.sub(rf"[-_. ]{_MARKER}|{_MARKER}[-_./ ]?", "", name)
