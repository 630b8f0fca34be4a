"""The names of ROIs: from the table beside a label image, or from a mask's file name."""

import re
from pathlib import Path, PurePath

from datamodules.errors import InputError
from datamodules.io.tables import normalize_text, read_table
from datamodules.readers.betas.entities import parse_entities
from datamodules.readers.betas.hemispheres import remove_hemisphere

_BACKGROUND_PATTERN = re.compile(
    r"(?:ctx[-_])?(?:[lr]h?[-_.])?(?:\?+|unknown|unlabell?ed|none|background(?:\+.*)?|"
    r"(?:freesurfer_defined_)?medial[-_. ]?wall)(?:[-_.][lr]h?)?",
    re.IGNORECASE,
)
_EXTENSION_PATTERN = re.compile(
    r"(?:\.(?:[dp]?label|[dp]scalar|dtseries|func|shape))?\.(?:nii|gii|mg[hz]|annot|label|img|hdr)"
    r"(?:\.gz)?$",
    re.IGNORECASE,
)
_SUBJECT_PATTERN = r"(?:sub|ses)-[a-z0-9+]+|sub(?:j|ject)?[-_]?\d+"
# The endings of a name table, after the image's name with or without its extension.
_TABLE_ENDINGS = [
    f"{suffix}.{extension}"
    for suffix in ("", "_dseg", "_labels", "_lut", "lut")
    for extension in ("tsv", "csv", "ctab", "lut", "txt")
]


def is_background(name: str) -> bool:
    """Return whether a label's `name` means that its locations are in no ROI."""
    return bool(_BACKGROUND_PATTERN.fullmatch(name.strip()))


def get_shared_path(relative_path: PurePath) -> PurePath:
    """Return the path without extension, subject, session and hemisphere."""
    *directories, name = relative_path.parts
    stem = _EXTENSION_PATTERN.sub("", name)
    parts = [
        _remove_words(remove_hemisphere(part), _SUBJECT_PATTERN) for part in (*directories, stem)
    ]
    return PurePath(*parts) if any(parts) else PurePath(stem)


def get_file_roi_name(relative_path: PurePath) -> str:
    """Return the name that a file gives its ROI or atlas, for all subjects and hemispheres."""
    shared_path = get_shared_path(relative_path)
    for key in ("label", "roi", "atlas", "seg", "desc"):
        # In `roi-FFA-1`, the label continues after the second hyphen.
        if match := re.search(rf"(?:^|_){key}-([^_]+)", shared_path.name):
            return match[1]
    # `V1_mask` and `V1/mask` are V1, but `roi_1` stays.
    generic_words = r"(?:mask|roi)s?(?![-_.]\d)|(?:space|res|den)-[a-z0-9+]+"
    names = (_remove_words(part, generic_words) for part in reversed(shared_path.parts))
    return next(filter(None, names), shared_path.name)


def find_name_table(path: Path, root: Path) -> Path | None:
    """Return the table that names the labels of the image `path`, if there is one."""
    stem = _EXTENSION_PATTERN.sub("", path.name)
    stems = [path.name, stem, remove_hemisphere(path.name), remove_hemisphere(stem)]
    candidates = [f"{name}{ending}".lower() for name in stems for ending in _TABLE_ENDINGS]
    if re.search("(?:aseg|wmparc)(?:_dseg)?$", stem):
        candidates.append("freesurfercolorlut.txt")
    siblings = {sibling.name.lower(): sibling for sibling in path.parent.iterdir()}
    if name := next((name for name in candidates if name in siblings), None):
        return siblings[name]
    return _find_inherited_table(path, root) if stem.endswith("dseg") else None


def read_name_table(path: Path) -> dict[int, str]:
    """Read the names by label in a BIDS `dseg.tsv`, or in a FreeSurfer lookup table."""
    if path.suffix.lower() in (".tsv", ".csv"):
        table = read_table(path, "index", ["name"])
        if "name" not in table:
            raise InputError(f"{path} needs a column called 'name' beside 'index'.")
        numbers = table.parse_numbers(["index"])[:, 0].tolist()
        rows = list(zip(table.index, numbers, table.cells["name"], strict=True))
    else:
        rows = _read_lookup_table(path)
    names: dict[int, str] = {}
    for line, number, name in rows:
        if not number.is_integer() or names.setdefault(int(number), name) != name:
            raise InputError(
                f"{path}, line {line}: the index {number:g} of '{name}' is repeated or is not an "
                "integer. Give each name its own label."
            )
    if not (names := {label: name for label, name in names.items() if name not in ("", "n/a")}):
        raise InputError(f"{path} names no label. List each label with its name, or remove it.")
    return names


def _read_lookup_table(path: Path) -> list[tuple[int, float, str]]:
    """Return the line number, label and name of each line `LABEL NAME [R G B A]`."""
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "latin-1"]).unicode_markup
    rows = []
    for line, content in enumerate(normalize_text(text or "").splitlines(), 1):
        content = content.partition("#")[0].strip()
        if match := re.fullmatch(r"(-?\d+)\s+(?![\d\s.]+$)(.+?)(?:(?:\s+[\d.]+){3,5})?", content):
            rows.append((line, float(match[1]), match[2]))
        elif content:
            raise InputError(
                f"{path}, line {line}: expected a label and a name, as in '1 V1', but found "
                f"'{content[:60]}'. Correct the line, or start it with #."
            )
    return rows


def _find_inherited_table(path: Path, root: Path) -> Path | None:
    """Return the nearest `dseg.tsv` whose entities the image shares, as BIDS defines."""
    entities = parse_entities(PurePath(path.name)).items()
    for directory in path.parents:
        tables = {
            table: parse_entities(PurePath(table.name)).items()
            for table in sorted(directory.glob("*dseg.tsv"))
            if re.fullmatch(r"(?:[a-zA-Z]+-[^_]+_)*dseg\.tsv", table.name)
        }
        if matching := [table for table in tables if tables[table] <= entities]:
            return max(matching, key=lambda table: len(tables[table]))
        if directory == root or not directory.is_relative_to(root):
            break
    return None


def _remove_words(name: str, pattern: str) -> str:
    """Remove the words that match `pattern` from a file name, each with one separator."""
    word = rf"(?<![^-_.])(?i:{pattern})(?![^-_.])"
    return re.sub(rf"{word}[-_.]?", "", name).rstrip("-_.")
