"""Checks that stored values match their declared signal type, and the units of their responses."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from datamodules.errors import InputError
from datamodules.readers.spikes.options import Signal, Spans

_CHUNK_VALUE_COUNT = 2**22
# The refractory period keeps a unit's mean over all trials and bins far below this.
_MAX_MEAN_RATE_HZ = 1000
# Fewer nonzero counts can share a divisor by chance.
_MIN_VALUES_FOR_DIVISOR = 100
# The units of rates and voltages, whose integer values could otherwise pass as counts
_OTHER_UNIT_PATTERN = re.compile(r"(?i)hz|.*(/|per )s(ec(ond)?)?|.*s\^?-1|.?v|.*volts?")


@dataclass(frozen=True)
class ResponseUnit:
    """What the responses are, and their names in figures and tables.

    Attributes:
        is_continuous: False for counts and rates, which are reported in spikes/s.
        name: The unit of time-resolved values; empty for a continuous signal that has none.
        baseline_ms: The span whose mean was subtracted from each trial, if any.
    """

    is_continuous: bool = False
    name: str = "spikes/s"
    baseline_ms: Sequence[float] | None = None

    @property
    def noun(self) -> str:
        """The quantity, as in `the mean rate`."""
        return "signal" if self.is_continuous else "rate"

    @property
    def axis_label(self) -> str:
        """The quantity with its unit, such as `Signal (volts)`."""
        quantity = self.noun.capitalize() + (f" ({self.name})" if self.name else "")
        return quantity + "\nminus baseline" * bool(self.baseline_ms)

    @property
    def mean_column(self) -> str:
        """The column of a population's mean response."""
        return "mean_signal" if self.is_continuous else "rate_hz"

    @property
    def measured_column(self) -> str:
        """The column of measured trajectories."""
        return "measured" if self.is_continuous else "measured_hz"

    @property
    def predicted_column(self) -> str:
        """The column of predicted trajectories."""
        return "predicted" if self.is_continuous else "predicted_hz"

    def describe(self) -> str:
        """Return the unit and any baseline, as in `Responses are in ...`."""
        unit = self.name or "the signal's own unit"
        if not self.baseline_ms:
            return unit
        return "{}, minus each trial's baseline from {:g} to {:g} ms".format(
            unit, *self.baseline_ms
        )


@dataclass(frozen=True)
class ValueSummary:
    """Evidence about the signal type of one file's values.

    `minimum` is at most 0. `count_problem` says why the values cannot be single-trial counts.
    """

    source: Path
    minimum: float
    count_problem: str = ""

    def check_signal(self, signal: Signal | None) -> None:
        """Reject negative counts and, if `signal` is None, values that may not be counts."""
        problem = self.count_problem if signal is None else ""
        if self.minimum < 0 and (problem or signal == "counts"):
            raise InputError(
                f"{self.source} has negative values (down to {self.minimum:g}), which cannot be "
                "spike counts. Set `data.signal` to 'continuous' for MUA, LFP or z-scores, or to "
                "'rate' for baseline-subtracted spikes/s. Mark missing values with NaN."
            )
        if problem:
            raise InputError(
                f"{self.source} does not hold spike counts of single trials: {problem}. Set "
                "`data.signal` to 'rate' for spikes/s, to 'continuous' for MUA, LFP or normalized "
                "values, or to 'counts' for counts that were averaged or summed over trials."
            )


def summarize_values(
    read: Callable[[Tensor], ArrayLike],
    trial_count: int,
    bins: Spans | None,
    source: Path,
    value_unit: str = "",
) -> ValueSummary:
    """Scan (trial_count, n_units[, n_bins]) values. Without `bins`, only the minimum is used."""
    first_trial = np.asarray(read(torch.zeros(1, dtype=torch.long)))
    minimum, has_fractions, divisor, nonzero_count = 0.0, False, 0, 0
    totals, valid_counts = np.zeros((2, *first_trial.shape[1:]))
    for trials in torch.arange(trial_count).split(max(1, _CHUNK_VALUE_COUNT // first_trial.size)):
        values = np.asarray(read(trials))
        if values.dtype.kind == "f":
            values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
            is_missing = np.isnan(values)
            valid_counts -= is_missing.sum(0)
            values = np.where(is_missing, 0, values)
            has_fractions = has_fractions or bool((values != values.round()).any())
        valid_counts += len(values)
        totals += values.sum(0, dtype=np.float64)
        minimum = min(minimum, float(values.min()))
        if divisor != 1 and (values == 1).any():
            divisor = 1
        elif divisor != 1 and not has_fractions:
            nonzero = values[values != 0].astype(np.int64)
            divisor = int(np.gcd.reduce(nonzero, initial=divisor))
            nonzero_count += len(nonzero)
    if bins is None:
        return ValueSummary(source, minimum)
    duration_s = valid_counts @ np.diff(bins)[:, 0] / 1000
    rate_hz = (totals.sum(1) / np.where(duration_s > 0, duration_s, np.inf)).max()
    has_divisor = divisor > 1 and nonzero_count >= _MIN_VALUES_FOR_DIVISOR
    problems = {
        f"its unit is '{value_unit}'": bool(_OTHER_UNIT_PATTERN.fullmatch(value_unit)),
        "some values are negative": minimum < 0,
        "some values are fractions": has_fractions,
        f"all values are multiples of {divisor}": has_divisor,
        f"a unit would average {rate_hz:,.0f} spikes/s": rate_hz > _MAX_MEAN_RATE_HZ,
    }
    return ValueSummary(source, minimum, next(filter(problems.get, problems), ""))
