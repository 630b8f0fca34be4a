"""The time windows of a spike trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.errors import InputError
from datamodules.readers.spikes.options import Spans
from datamodules.time_axis import TimeAxis

PRECEDING_WINDOW_COUNT = 8
_PRECEDING_STEP_MS, _PRECEDING_WIDTH_MS = 2.0, 50.0
_SELECTION_START_MS, _SELECTION_WIDTH_MS = 50.0, 150.0
# A shorter baseline was probably given in seconds.
_MIN_BASELINE_MS = 5.0
# The start and end of the span whose mean is subtracted, in ms from onset; None for none
Baseline = tuple[float, float] | None


@dataclass(frozen=True)
class Windows:
    """The windows of a trajectory, in ms from stimulus onset.

    Args:
        width_ms: The width of each window.
        first_end_ms: The end of the first window.
        last_end_ms: The end of the last window.
        step_ms: The offset between successive windows.
        mean_start_ms: The start of the mean-rate window.
        mean_end_ms: The end of the mean-rate window.
        allow_overlap: Accept windows that contain the next image's response although the images
            repeat in a fixed order.
    """

    width_ms: float = 50.0
    first_end_ms: float = 50.0
    last_end_ms: float = 250.0
    step_ms: float = 10.0
    mean_start_ms: float = 50.0
    mean_end_ms: float = 250.0
    allow_overlap: bool = False

    @property
    def axis(self) -> TimeAxis:
        """The time axis of the windows' ends."""
        if min(self.width_ms, self.step_ms, self.mean_end_ms - self.mean_start_ms) <= 0:
            raise InputError(
                f"In `data.windows`, width_ms={self.width_ms:g}, step_ms={self.step_ms:g} and the "
                f"mean window of {self.mean_end_ms - self.mean_start_ms:g} ms must all exceed 0."
            )
        step_count = (self.last_end_ms - self.first_end_ms) / self.step_ms
        if step_count < 0 or abs(step_count - round(step_count)) > 1e-9:
            raise InputError(
                f"In `data.windows`, last_end_ms={self.last_end_ms:g} must be first_end_ms="
                f"{self.first_end_ms:g} plus a non-negative multiple of step_ms={self.step_ms:g}."
            )
        ends = self.first_end_ms + self.step_ms * np.arange(round(step_count) + 1.0)
        return TimeAxis(tuple(ends.round(6).tolist()))

    @property
    def spans(self) -> Spans:
        """(n_windows + 1, 2); the last is the mean-rate window."""
        windows = [(end - self.width_ms, end) for end in self.axis.window_end_ms]
        return np.array([*windows, (self.mean_start_ms, self.mean_end_ms)], dtype=float)

    @property
    def selection_span(self) -> tuple[float, float]:
        """The window of unit selection: 50 to 200 ms, or the start of a later mean-rate window."""
        start_ms = min(self.mean_start_ms, self.mean_end_ms - _SELECTION_WIDTH_MS)
        start_ms = max(start_ms, _SELECTION_START_MS)
        return start_ms, start_ms + _SELECTION_WIDTH_MS

    @property
    def preceding_spans(self) -> Spans:
        """(n_windows + 1, 8, 2) windows that end 14, 12, ... 0 ms before each window starts.

        Counted from a window's end instead, they would contain the spikes to be predicted.
        """
        ends = self.spans[:, :1] - _PRECEDING_STEP_MS * np.arange(PRECEDING_WINDOW_COUNT)[::-1]
        return np.stack([ends - _PRECEDING_WIDTH_MS, ends], 2)


def resolve_baseline(baseline_ms: Sequence[float] | None) -> Baseline:
    """Validate `data.baseline_ms`, which a config gives as a list."""
    if baseline_ms is None:
        return None
    values = np.ravel(baseline_ms).astype(float).tolist()
    start_ms, end_ms = values if len(values) == 2 else (np.nan, np.nan)
    if not -np.inf < start_ms + _MIN_BASELINE_MS <= end_ms <= _SELECTION_START_MS:
        raise InputError(
            f"`data.baseline_ms` is {baseline_ms}, but must be a start and an end in ms from "
            f"onset, such as [-100, 0], at least {_MIN_BASELINE_MS:g} ms apart and no later than "
            f"{_SELECTION_START_MS:g} ms."
        )
    return start_ms, end_ms
