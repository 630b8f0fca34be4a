"""Classification of a trial table's columns as subjects, sessions, other labels or targets."""

import re
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.table_numbers import DecimalArray
from datamodules.io.tables import Table

_ALIAS_SUFFIX = "(?:id|name|number|num|no|nr|index|idx|label|code)?"
# These names can also describe the stimulus.
_SPECIES = "monkey|animal|macaque|mouse|rat"
_ALIASES = {
    "subject": f"subject|subj|sub|sbj|participant|pid|patient|observer|viewer|volunteer|{_SPECIES}",
    "session": "session|sess|ses",
    "run": "run",
    "fold": "fold|cvfold",
}
_ALIAS_PATTERN = re.compile(
    f"(?:{'|'.join(f'(?P<{label}>{names})' for label, names in _ALIASES.items())}){_ALIAS_SUFFIX}"
)
_SUBJECT_VALUE_PATTERN = re.compile(r"(?i)(sub|subj|subject|participant)[-_ ]?\d+")
_BOOLEAN_TEXTS = ("0", "1", "0.0", "1.0", "true", "false", "yes", "no", "")
# A column is a label if its name has one of these words, and otherwise only qualifiers.
_LABEL_WORD_PATTERN = re.compile(
    "onset|offset|duration|dur|time|timestamp|date|day|isi|iti|soa|jitter|latency|rt|correct|corr"
    "|incorrect|accuracy|acc|hit|miss|error|choice|answer|key|keypress|button|confidence|reward"
    "|trial|block|repeat|repetition|rep|presentation|order|condition|cond|task|catch|oddball"
    "|stim|stimulus|image|file|filename|category|class|concept|label|group|age|sex|gender"
    "|handedness|id|index|idx|unnamed|pupil|eye|gaze|fd|framewise|motion|nsdid|cocoid"
)
_QUALIFIER_PATTERN = re.compile(
    "is|was|in|of|n|num|number|no|nr|name|type|code|ms|msec|s|sec|secs|seconds|start|stop|end|this"
    "|response|resp|reaction|pressed|press|keys|run|session|nsd|coco|log|size|x|y|displacement"
)
# Label names that also name regions, such as the subiculum and the anterior cingulate. As labels,
# their non-integer values lie between 0 and this maximum.
_LABEL_MAXIMA = {"sub": 0, "hit": 1, "acc": 1} | dict.fromkeys(("rt", "motion", "reward"), np.inf)
_BEHAVIOR_NAMES = ("response", "resp", "rating", "score")
_MIN_ROWS_FOR_CHECKS = 20
# A label column with more distinct values holds measurements, such as onsets.
_MAX_DISTINCT_LABELS = 2**14


def add_canonical_columns(trials: Table, target_names: Collection[str]) -> Table:
    """Add `subject`, `session`, `run` and `fold` from aliases that are not in `target_names`."""
    sources, names = {}, [name for name in trials.columns if name not in target_names]
    names = [name for name in names if _find_alias_label(name) or _has_subject_values(trials, name)]
    for label in (label for label in _ALIASES if label not in trials):
        aliases = [name for name in names if _is_alias_column(trials, name, label)]
        columns = (trials.get_categorical(name, ignore_case=True) for name in aliases)
        if len({column.cat.codes.to_numpy().tobytes() for column in columns}) > 1:
            raise InputError(
                f"{trials.path} has the columns {format_truncated_list(aliases)}, which group the "
                f"trials differently. Rename the one that names the {label} to '{label}'."
            )
        if aliases:
            if label == "subject":
                # Reports an empty cell under the alias.
                trials.get_labels(aliases[0], categorical=True)
            sources[label] = aliases[0]
    return trials.copy_columns(sources)


def read_trial_labels(
    trials: Table, target_names: Iterable[str], label_columns: Collection[str]
) -> pd.DataFrame:
    """Return the columns other than `target_names` as `SubjectTrials.labels`, in little memory.

    They are categorical, and `label_columns` are case-insensitive. Another column with very many
    distinct values cannot group trials, and becomes float64, with NaN for text.
    """
    excluded = set(target_names)
    columns: dict[str, Any] = {}
    for name in (name for name in trials.columns if name not in excluded):
        is_grouping = name in ("image", "category", *_ALIASES, *label_columns)
        if is_grouping or not _has_many_values(trials, name):
            ignore_case = name in label_columns and name != "image"
            columns[name] = trials.get_categorical(name, ignore_case).array
        else:
            columns[name] = trials.coerce_numbers(name)
    return pd.DataFrame(columns, trials.index, copy=False)


def is_alias(name: str, label: str) -> bool:
    """Return whether a column `name` means `label`: `subject`, `session`, `run` or `fold`."""
    return _find_alias_label(name) == label


def is_label_column(trials: Table, name: str) -> bool:
    """Return whether the column `name` describes the trials, and so is not a target."""
    words = split_words(name)
    other_words = [word for word in words if not _LABEL_WORD_PATTERN.fullmatch(word)]
    has_label_name = other_words != words and all(map(_QUALIFIER_PATTERN.fullmatch, other_words))
    if has_label_name or words[:1] == ["unnamed"] or _find_alias_label(name):
        return not _is_region(trials, name)
    return _has_subject_values(trials, name)


def check_targets(trials: Table, names: list[str], values: DecimalArray) -> None:
    """Raise `InputError` if some columns of the (n_trials, n_names) `values` resemble labels."""
    problems: dict[str, str] = {}
    binary_names, continuous_count = [], 0
    for index, name in enumerate(names):
        column = values[:, index]
        continuous_count += bool((column > np.floor(column)).any())
        if len(column := column[~np.isnan(column)]) < _MIN_ROWS_FOR_CHECKS:
            continue
        steps = np.diff(column)
        # Responses rise in about half of the steps, which spares most columns the median.
        step = np.median(steps) if np.count_nonzero(steps > 0) > 0.9 * len(steps) else 0
        if step > 0 and np.mean((steps >= step / 2) & (steps <= 2 * step)) > 0.9:
            problems[name] = "increases steadily, like a timestamp or a counter"
        elif name.lower() in _BEHAVIOR_NAMES and not (column % 1).any():
            problems[name] = "may hold behavioral responses"
        if ((column == 0) | (column == 1)).all() and 0.2 < column.mean() < 1:
            binary_names.append(name)
    if continuous_count >= len(names) / 2:
        problems |= dict.fromkeys(binary_names, "holds only 0 and 1")
    if 0 < len(problems) < len(names):
        listed = (f"'{name}' {problems[name]}" for name in names if name in problems)
        raise InputError(
            f"In {trials.path}, the column {format_truncated_list(listed)}. List the target "
            "columns under 'target' in targets.csv."
        )


def _find_alias_label(name: str) -> str | None:
    match = _ALIAS_PATTERN.fullmatch("".join(split_words(name)))
    return match.lastgroup if match else None


def split_words(name: str) -> list[str]:
    """Split a name such as `binEdges` or `bin_edges` into lower-case words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _is_region(trials: Table, name: str) -> bool:
    """Return whether a column whose `name` is both a label and a region holds measurements."""
    if name.lower() not in _LABEL_MAXIMA:
        return False
    values = pd.to_numeric(trials.get_column(name).str.replace(",", "."), errors="coerce")
    is_measured = (values % 1 > 0) & ~values.between(0, _LABEL_MAXIMA[name.lower()])
    return bool(is_measured.mean() > 0.05)


def _has_subject_values(trials: Table, name: str) -> bool:
    if not _SUBJECT_VALUE_PATTERN.fullmatch(trials.get_first_cell(name)):
        return False
    return all(map(_SUBJECT_VALUE_PATTERN.fullmatch, chain.from_iterable(trials.iter_cells(name))))


def _has_many_values(trials: Table, name: str) -> bool:
    distinct: set[str] = set()
    for cells in trials.iter_cells(name):
        distinct.update(cells)
        if len(distinct) > _MAX_DISTINCT_LABELS:
            return True
    return False


def _is_alias_column(trials: Table, name: str, label: str) -> bool:
    if not is_alias(name, label):
        return label == "subject" and name != "image" and _has_subject_values(trials, name)
    values = trials.get_categorical(name).str.casefold()
    if _is_region(trials, name) or (values == "").all():
        return False
    if not re.fullmatch(_SPECIES, name.lower()):
        return True
    if values.groupby(trials.get_column("image")).nunique().max() > 1:
        return True
    if values.isin(_BOOLEAN_TEXTS).all():
        return False
    if values.nunique() > 1:
        raise InputError(
            f"In {trials.path}, '{name}' has one value per image, so it may name the subject or "
            "describe the stimulus. Rename it to 'subject' or to 'category'."
        )
    return True
