"""Spike counts in arbitrary windows: from bins, from spike times, and across sessions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.errors import InputError
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.spikes.options import Signal, Spans
from numerics.arrays import split_range

_TOLERANCE_MS = 1e-6
# Bounds the memory of the bins that are read at once.
_CHUNK_VALUE_COUNT = 2**21
_MAX_TIME = np.iinfo(np.int64).max
Nanoseconds = NDArray[np.int64]


class SpikeSource(Protocol):
    """The spikes of a set of units in a set of trials."""

    def count_spikes(self, trials: Tensor, spans: Spans) -> Tensor:
        """(n,) trial indices, (n_spans, 2) -> (n, n_units, n_spans) float32; NaN if unrecorded."""


@dataclass(frozen=True)
class RateReader:
    """A `SubjectTrials.read_responses` of rates in spikes/s, with a column per unit and span.

    A continuous signal gives its means instead. The value in the span `baseline_ms` is subtracted
    within each trial and unit, so that no trial affects another.
    """

    spikes: SpikeSource
    spans: Spans
    unit_indices: Tensor | None = None
    baseline_ms: tuple[float, float] | None = None

    def __call__(self, trials: Tensor) -> Tensor:
        """(n,) trial indices -> (n, n_units * n_spans)."""
        spans = np.vstack([self.spans, self.baseline_ms]) if self.baseline_ms else self.spans
        counts = self.spikes.count_spikes(trials, spans)
        if self.unit_indices is not None:
            counts = torch.from_numpy(counts.numpy().take(self.unit_indices.numpy(), 1))
        rates = counts.mul_(torch.tensor(1000 / np.diff(spans)[:, 0]).float())
        return (rates[..., :-1] - rates[..., -1:] if self.baseline_ms else rates).flatten(1)

    def select_units(self, mask: Tensor) -> "RateReader":
        """Return a reader of the units in an (n_units,) mask."""
        indices = torch.arange(len(mask)) if self.unit_indices is None else self.unit_indices
        return replace(self, unit_indices=indices[mask])


@dataclass(frozen=True)
class BinnedSpikes:
    """Values in time bins.

    Attributes:
        stored: Reads (n, n_units, n_bins) values.
        bins: (n_bins, 2), not overlapping.
        source: The file that defines the bins.
        signal: Rates and continuous signals are integrated over seconds, so that `RateReader`
            returns their mean in each window.
    """

    stored: StoredTrials
    bins: Spans
    source: Path
    signal: Signal | None = None

    def select_bins(self, spans: Spans) -> NDArray[np.bool_]:
        """Return the (n_bins, n_spans) mask of each span's bins, which must cover it exactly."""
        starts, ends = self.bins[:, :1] + _TOLERANCE_MS, self.bins[:, 1:] - _TOLERANCE_MS
        is_inside = (starts >= spans[:, 0]) & (ends <= spans[:, 1])
        self._check_coverage(spans, np.diff(self.bins)[:, 0] @ is_inside)
        return is_inside

    def count_spikes(self, trials: Tensor, spans: Spans) -> Tensor:
        """Sum the bins of each span."""
        is_inside = self.select_bins(spans)
        first_bin, last_bin = np.flatnonzero(is_inside.any(1))[[0, -1]]
        used_bins = slice(first_bin, last_bin + 1)
        scale = 1 if self.signal in (None, "counts") else np.diff(self.bins) / 1000
        weights = torch.tensor((is_inside * scale)[used_bins], dtype=torch.float32)
        unit_count = self.stored.read_raw(trials[:0]).shape[1]
        counts = torch.from_numpy(np.empty((len(trials), unit_count, len(spans)), np.float32))
        chunk_size = max(1, _CHUNK_VALUE_COUNT // (unit_count * len(self.bins)))
        for rows in split_range(len(trials), chunk_size):
            raw = self.stored.read_raw(trials[rows])[..., used_bins]
            values = torch.from_numpy(raw.astype(np.float32))
            if raw.dtype.kind == "f" and (is_missing := values.isnan()).any():
                sums = values.nan_to_num_() @ weights
                counts[rows] = sums.masked_fill_(is_missing.float() @ weights > 0, torch.nan)
            else:
                counts[rows] = values @ weights
        return counts

    def _check_coverage(self, spans: Spans, covered_ms: NDArray[np.float64]) -> None:
        first, last = self.bins.min(), self.bins.max()
        for start, end in spans[np.abs(covered_ms - np.diff(spans)[:, 0]) > 1e3 * _TOLERANCE_MS]:
            problem = f"has bins of {np.median(np.diff(self.bins)):g} ms that cannot form"
            if start < first or end > last:
                problem = f"covers {first:g} to {last:g} ms from onset, which does not contain"
            hint = "If its times are in seconds, convert them to ms. " if last - first < 10 else ""
            raise InputError(
                f"{self.source} {problem} the window from {start:g} to {end:g} ms. {hint}"
                "Change `data.windows` or `data.baseline_ms`. Unit selection also needs -150 to "
                "200 ms, and preceding rates need bins of 2 ms or less from 64 ms before the "
                "first window."
            )


@dataclass(frozen=True)
class TrialClock:
    """The trials of a continuous recording, in integer nanoseconds so that window edges are exact.

    Attributes:
        onsets: (n_trials,).
        invalid: Pairs of a (2,) interval and an (n_units,) mask of the units that it invalidates.
        outside_trial_count: Trials whose onset is missing or outside the recording.
    """

    onsets: Nanoseconds
    invalid: Sequence[tuple[Nanoseconds, NDArray[np.bool_]]]
    outside_trial_count: int

    def mask_invalid_times(
        self, values: NDArray[np.float32], start: Nanoseconds, end: Nanoseconds
    ) -> None:
        """Set (n, n_units, n_spans) `values` to NaN where the (n, n_spans) times are invalid."""
        for (invalid_start, invalid_end), unit_mask in self.invalid:
            trial, span = np.nonzero((start < invalid_end) & (end > invalid_start))
            values[trial[:, None], np.flatnonzero(unit_mask), span[:, None]] = np.nan

    def count_invalid_trials(self, spans: Spans) -> int:
        """Count the trials in which an invalid interval of any unit overlaps the spans."""
        extent_s = np.array([[spans.min()], [spans.max()]]) / 1000
        start, end = self.onsets + convert_to_nanoseconds(extent_s)
        is_invalid = np.zeros(len(self.onsets), bool)
        for (invalid_start, invalid_end), unit_mask in self.invalid:
            is_invalid |= (start < invalid_end) & (end > invalid_start) & unit_mask.any()
        return int(is_invalid.sum())


@dataclass(frozen=True)
class SpikeTimes:
    """Spike times on the trials' clock.

    Attributes:
        times: Per unit, ascending.
        observed: Per unit, (n, 2) ascending intervals in which the unit was recorded.
        clock: The trials' onsets.
    """

    times: Sequence[Nanoseconds]
    observed: Sequence[Nanoseconds]
    clock: TrialClock

    def count_spikes(self, trials: Tensor, spans: Spans) -> Tensor:
        """Count by binary search for each span's edges."""
        offsets, edge_indices = np.unique(convert_to_nanoseconds(spans / 1000), return_inverse=True)
        edges = self.clock.onsets[trials.numpy(), None] + offsets
        first, last = edge_indices.reshape(-1, 2).T
        start, end = edges[:, first], edges[:, last]
        counts = np.empty((len(trials), len(self.times), len(spans)), np.float32)
        earliest, latest = edges.min(initial=_MAX_TIME), edges.max(initial=-_MAX_TIME)
        for unit, (times, observed) in enumerate(zip(self.times, self.observed, strict=True)):
            cumulative = times.searchsorted(edges)
            counts[:, unit] = cumulative[:, last] - cumulative[:, first]
            if ((observed[:, 0] <= earliest) & (observed[:, 1] >= latest)).any():
                continue
            # The appended end serves index -1: a span that starts before the first interval.
            observed_ends = np.append(observed[:, 1], -_MAX_TIME)
            is_observed = end <= observed_ends[observed[:, 0].searchsorted(start, "right") - 1]
            counts[:, unit][~is_observed] = np.nan
        self.clock.mask_invalid_times(counts, start, end)
        return torch.from_numpy(counts)


@dataclass(frozen=True)
class PooledSpikes:
    """The units of several sessions. A pooled trial holds each session's n-th trial of one image.

    `session_trials` is (n_sessions, n_trials): the trial's index in each session, or -1 for none.
    """

    sources: Sequence[SpikeSource]
    session_trials: Tensor

    def count_spikes(self, trials: Tensor, spans: Spans) -> Tensor:
        """Concatenate the sessions' units, with NaN where a session has fewer repeats."""
        parts = []
        for source, indices in zip(self.sources, self.session_trials[:, trials], strict=True):
            parts.append(counts := source.count_spikes(indices.clamp(min=0), spans).numpy())
            counts[indices.numpy() < 0] = np.nan
        return torch.from_numpy(np.hstack(parts))


def convert_to_nanoseconds(seconds: NDArray[np.floating]) -> Nanoseconds:
    """Round times in seconds to integer nanoseconds."""
    return np.asarray(np.round(np.asarray(seconds, np.float64) * 1e9), np.int64)
