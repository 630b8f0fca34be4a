"""Validating spike times and stimulus onsets against each other."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.readers.spikes.counts import (
    Nanoseconds,
    SpikeTimes,
    TrialClock,
    convert_to_nanoseconds,
)

Seconds = NDArray[np.float64]
# Pairs of a (2,) interval and an (n_units,) mask of the units that it invalidates
InvalidTimes = Iterable[tuple[Seconds, NDArray[np.bool_]]]
# A recording may stop before the experiment does. If it misses more trials, the clocks differ.
_MAX_OUTSIDE_FRACTION = 0.1
_MIN_ONSET_INTERVAL_S = 0.005


def build_spike_times(
    source: Path,
    times: Iterable[Seconds],
    onsets: Seconds,
    observed: Sequence[Seconds] | None = None,
    invalid: InvalidTimes = (),
) -> SpikeTimes:
    """Check that spikes and onsets share a clock and a time unit, and convert them from seconds.

    Args:
        source: The file of the onsets.
        times: Per unit. A generator keeps only one copy of the spikes in memory.
        onsets: (n_trials,); NaN if the stimulus was not shown.
        observed: Per unit, (n, 2) intervals in which the unit was recorded.
        invalid: The intervals in which some units' spikes are invalid.
    """
    units, valid_onsets = [], onsets[np.isfinite(onsets)]
    for unit_times in times:
        if not np.isfinite(unit_times).all():
            raise InputError(f"The recording of {source} has spike times that are not finite.")
        # The stable sort takes linear time if the spikes are in order already.
        units.append(np.sort(convert_to_nanoseconds(unit_times), kind="stable"))
    if (spike_count := sum(map(len, units))) < 2 or len(valid_onsets) < 2:
        raise InputError(
            f"{source} has {len(valid_onsets)} onsets and {spike_count} spikes; "
            "at least 2 of each are required."
        )
    extremes = np.array([unit[[0, -1]] for unit in units if len(unit)]) / 1e9
    first_s, last_s = extremes.min(), extremes.max()
    duration_s = last_s - first_s
    # The recording extends beyond its first and last spike, by more if spikes are rare.
    margin_s = 1 + 10 * duration_s / spike_count
    extent_s = np.array([first_s, last_s])
    is_sparse = spike_count < 0.2 * len(units) * duration_s
    is_brief = bool(is_sparse and duration_s > 200 * np.ptp(valid_onsets))
    clock = build_trial_clock(source, onsets, extent_s, invalid, "spikes", margin_s, is_brief)
    whole_recording = [_merge_intervals(extent_s + np.array([-margin_s, margin_s]))] * len(units)
    observed_ns = list(map(_merge_intervals, observed)) if observed else whole_recording
    return SpikeTimes(units, observed_ns, clock)


def build_trial_clock(
    source: Path,
    onsets: Seconds,
    extent_s: Seconds,
    invalid: InvalidTimes,
    noun: str,
    margin_s: float = 0,
    is_brief: bool = False,
) -> TrialClock:
    """Check that `onsets` lie in a recording, and convert them from seconds.

    Args:
        source: The file of the onsets.
        onsets: (n_trials,); NaN if the stimulus was not shown.
        extent_s: The times of the first and the last spike or sample.
        invalid: The intervals in which some units' values are invalid.
        noun: `spikes` or `samples`.
        margin_s: The time by which the recording exceeds `extent_s` at each end.
        is_brief: Whether the trials are known to cover too little of the recording.
    """
    (first_s, last_s), valid_onsets = extent_s, np.sort(onsets[np.isfinite(onsets)])
    if len(valid_onsets) < 2:
        raise InputError(f"{source} has {len(valid_onsets)} onsets; at least 2 are required.")
    is_inside = (valid_onsets >= first_s - margin_s) & (valid_onsets <= last_s + margin_s)
    outside_count = len(onsets) - int(is_inside.sum())
    hint = (
        f"Its onsets run from {valid_onsets[0]:,.6g} to {valid_onsets[-1]:,.6g} s, and the {noun} "
        f"from {first_s:,.6g} to {last_s:,.6g} s. Put both on one clock and in the same unit."
    )
    if (~is_inside).sum() > _MAX_OUTSIDE_FRACTION * len(valid_onsets):
        raise InputError(f"{source} has {outside_count} trials outside the recording. {hint}")
    if is_brief or np.median(np.diff(valid_onsets)) < _MIN_ONSET_INTERVAL_S:
        raise InputError(f"{source} has trials that cover too little of the recording. {hint}")
    onsets_s = np.where(np.isfinite(onsets), onsets, first_s - margin_s - 1e6)
    invalid_ns = [(convert_to_nanoseconds(interval), unit_mask) for interval, unit_mask in invalid]
    return TrialClock(convert_to_nanoseconds(onsets_s), invalid_ns, outside_count)


def _merge_intervals(intervals_s: Seconds) -> Nanoseconds:
    """Sort (n, 2) intervals, and merge those that touch or overlap."""
    intervals = convert_to_nanoseconds(intervals_s).reshape(-1, 2)
    ordered = intervals[intervals[:, 0].argsort()]
    max_ends = np.maximum.accumulate(ordered[:, 1])
    is_first = np.append(True, ordered[1:, 0] > max_ends[:-1])[: len(ordered)]
    return np.stack([ordered[is_first, 0], max_ends[np.roll(is_first, -1)]], 1)
