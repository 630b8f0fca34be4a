"""A recording session, and the pooling of several sessions' units into one subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from datamodules.io.tables import normalize_text
from datamodules.readers.spikes import counts
from datamodules.readers.spikes.options import Spans
from datamodules.recording import SubjectTrials
from numerics.repeats import compute_repeat_indices


@dataclass(frozen=True)
class RecordingSession:
    """Units that were recorded in the same trials.

    Attributes:
        source: The file that lists the trials.
        units: A row per unit, with `target` and any labels.
        labels: Per column of the trial table, a value for each trial.
        spikes: The spikes of those units in those trials.
        name: Distinguishes sessions, and prefixes their units as in `day1:17`; may be empty.
        properties: A row of text per unit, for `data.units`.
        stimuli: Per trial, its image or None for a blank; None if the images are in `images/`.
        value_unit: The unit of a sampled signal, which may be empty; None for other values.
        notes: Lines for the user about how the file was interpreted.
    """

    source: Path
    units: pd.DataFrame
    labels: Mapping[str, Sequence[Any]]
    spikes: counts.SpikeSource
    name: str = ""
    properties: pd.DataFrame | None = None
    stimuli: Sequence[Stimulus | None] | None = None
    value_unit: str | None = None
    notes: Sequence[str] = ()

    @cached_property
    def trial_table(self) -> pd.DataFrame:
        """The labels as text."""
        return pd.DataFrame({key: [*map(format_label, self.labels[key])] for key in self.labels})

    def get_column(self, name: str) -> "pd.Series[str]":
        """Return a column of `trial_table`, or raise an error that lists the available ones."""
        if name not in self.labels:
            raise InputError(
                f"{self.source} has no column '{name}'. It has "
                f"{format_truncated_list(self.labels, 20)}. Set the name in `data.columns`."
            )
        return self.trial_table[name]


def format_label(value: object) -> str:
    """Convert a label from a binary file to text; 12.0 becomes `12`, and NaN becomes empty."""
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, np.ndarray) and not value.size:  # An empty MATLAB cell
        return ""
    return normalize_text(value.decode() if isinstance(value, bytes) else str(value)).strip()


def find_distinct_tables(
    sessions: Sequence[RecordingSession],
) -> tuple[list[RecordingSession], list[int]]:
    """Return one session of those that share a name and a `labels` object, and each one's index.

    A format with a file per unit repeats one table of trials for hundreds of units.
    """
    distinct: dict[tuple[str, int], tuple[int, RecordingSession]] = {}
    indices = [
        distinct.setdefault((session.name, id(session.labels)), (len(distinct), session))[0]
        for session in sessions
    ]
    return [session for _, session in distinct.values()], indices


def pool_sessions(
    sessions: Sequence[RecordingSession], index: pd.Index, images: Tensor, spans: Spans
) -> SubjectTrials:
    """Merge the n-th repeats of each image across sessions into one trial of all units.

    `index` has the (distinct table, trial index) pairs to use, and `images` their image indices.
    """
    distinct, table_indices = find_distinct_tables(sessions)
    tables = dict(enumerate(session.trial_table for session in distinct))
    labels = pd.concat(tables).loc[index].fillna("")
    session_indices, trial_indices = torch.tensor(index.tolist()).T
    groups = images
    if "session" in labels:
        # Only trials with the same `session` label are merged, so that each keeps one label.
        codes, distinct_labels = pd.factorize(labels["session"])
        groups = images * len(distinct_labels) + torch.from_numpy(codes)
    elif len({session.name for session in sessions}) > 1:
        labels["session"] = [distinct[number].name for number in session_indices.tolist()]
    repeats = compute_repeat_indices(groups * len(distinct) + session_indices)
    keys, pooled = (groups * len(labels) + repeats).unique(return_inverse=True)
    # A label column is dropped if merged trials disagree on it.
    grouped = labels.groupby(pooled.numpy())
    labels = grouped.first().loc[:, grouped.nunique().max() == 1]
    session_trials = torch.full((len(distinct), len(keys)), -1)
    session_trials[session_indices, pooled] = trial_indices
    units = pd.concat([session.units for session in sessions], ignore_index=True).fillna("")
    units["target"] = [
        f"{session.name}:{name}" if session.name else str(name)
        for session in sessions
        for name in session.units["target"]
    ]
    if len(duplicates := units["target"][units["target"].duplicated()].unique()):
        raise InputError(f"Duplicate unit names: {format_truncated_list(duplicates)}. Rename them.")
    sources = [session.spikes for session in sessions]
    spikes = counts.PooledSpikes(sources, session_trials[table_indices])
    pooled_images = torch.empty_like(keys).index_put_((pooled,), images)
    return SubjectTrials("", units, pooled_images, counts.RateReader(spikes, spans), labels)
