"""Stimulus timing, and the overlap of analysis windows with neighboring stimuli."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.spikes.settings import Baseline, Windows

# The assumed extent of a response after stimulus onset
RESPONSE_START_MS, RESPONSE_END_MS = 50.0, 250.0
_MS_PER_UNIT = {"onset_s": 1000, "onset_ms": 1, "onset": 1000}
# Shorter intervals mean that a column holds times within a trial, not on a session's clock.
_MIN_INTERVAL_MS = 5


@dataclass(frozen=True)
class Presentation:
    """The timing and order of a recording's images.

    Attributes:
        interval_ms: The lowest decile of the intervals between onsets; infinite without onsets.
        has_fixed_order: Whether most repeats of an image are followed by the same image.
    """

    interval_ms: float = np.inf
    has_fixed_order: bool = False

    def describe_overlap(self, windows: Windows, baseline_ms: Baseline = None) -> str | None:
        """Describe the windows that overlap other images; return None if none does."""
        parts = []
        if windows.spans.max() > self.interval_ms:
            parts.append(f"windows that end after {self.interval_ms:g} ms overlap the next image")
        if windows.spans.min() < (end_ms := RESPONSE_END_MS - self.interval_ms):
            parts.append(
                f"windows that start before {end_ms:g} ms can hold the previous image's response"
            )
        if baseline_ms and baseline_ms[0] < end_ms:
            parts.append("the subtracted baseline can hold the previous image's response")
        if not parts:
            return None
        effect = "The order varies between repeats, so those responses add noise and lower r."
        if self.has_fixed_order:
            effect = "The order is fixed, so those responses count as signal in r and its ceiling."
        overlaps = ", and ".join(parts).capitalize()
        return f"Rapid presentation: onsets are {self.interval_ms:g} ms apart. {overlaps}. {effect}"

    def check_windows(self, windows: Windows, baseline_ms: Baseline = None) -> None:
        """Reject spans that would attribute a neighboring image's response to the current image."""
        if not self.has_fixed_order or windows.allow_overlap:
            return
        if baseline_ms and baseline_ms[0] < (start_ms := RESPONSE_END_MS - self.interval_ms):
            raise InputError(
                f"Onsets are {self.interval_ms:g} ms apart and the images repeat in a fixed order, "
                f"so a baseline that starts before {start_ms:g} ms subtracts the previous image's "
                "response, which would count as signal. Change or unset `data.baseline_ms`, or set "
                "`data.windows.allow_overlap` to true."
            )
        if windows.spans.max() > (limit_ms := self.interval_ms + RESPONSE_START_MS):
            raise InputError(
                f"Onsets are {self.interval_ms:g} ms apart and the images repeat in a fixed order, "
                f"so windows that end after {limit_ms:g} ms contain the next image's response. "
                "Set `data.windows.last_end_ms` and `data.windows.mean_end_ms` to at most "
                f"{limit_ms:g}, or set `data.windows.allow_overlap` to true."
            )


def measure_presentation(tables: Iterable[pd.DataFrame]) -> Presentation:
    """Measure from text tables with a row per trial, `image` and an optional onset column."""
    intervals_ms, repeat_count, same_successor_count = [], 0, 0
    for table in tables:
        if (column := next((name for name in _MS_PER_UNIT if name in table), None)) is None:
            continue
        onset_ms = pd.to_numeric(table[column], errors="coerce") * _MS_PER_UNIT[column]
        trials = table.reindex(columns=["image", "session", "run"], fill_value="")
        trials = trials.assign(onset_ms=onset_ms).dropna()
        # Rows in presentation order are not sorted, since the clock may restart at any row.
        if (trials["onset_ms"].diff() > 0).mean() < 0.9:
            trials = trials.sort_values(["session", "run", "onset_ms"])
        following = trials.groupby(["session", "run"]).shift(-1)
        trials = trials.assign(gap_ms=following["onset_ms"] - onset_ms, next=following["image"])
        trials = trials[trials["gap_ms"] > 0]
        intervals_ms += trials["gap_ms"].tolist()
        previous_successors = trials.groupby("image")["next"].shift()
        repeat_count += previous_successors.count()
        same_successor_count += int((previous_successors == trials["next"]).sum())
    interval_ms = float(round(np.quantile(intervals_ms or [0], 0.1)))
    if interval_ms < _MIN_INTERVAL_MS:
        return Presentation()
    return Presentation(interval_ms, bool(2 * same_successor_count > repeat_count))
