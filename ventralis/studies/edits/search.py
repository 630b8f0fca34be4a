"""Sampling the settings that `study optimize` evaluates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from datamodules.edits.base import Edit, SearchRanges
from datamodules.errors import InputError, format_truncated_list

Settings = dict[str, Any]
# A small discrete space counts as exhausted after this many attempts to find new settings.
_MAX_SAMPLING_ATTEMPTS = 20


class SearchSpace:
    """Samples an edit's settings from a Latin hypercube, or around the best settings so far.

    `ranges` has, per setting, a range of two numbers or a list of choices. A range yields integers
    if its bounds and the edit's current value are integers. The current settings are the first
    trial, if they are in the space.
    """

    def __init__(self, edit: Edit, ranges: SearchRanges, seed: int) -> None:
        self.ranges = {name: list(values) for name, values in ranges.items()}
        available = edit.describe_settings()
        if not ranges or not all(self.ranges.values()) or not set(ranges) <= set(available):
            raise InputError(
                f"--search names {format_truncated_list(ranges) or 'nothing'}, and '{edit.label}' "
                f"has the settings {format_truncated_list(available, 20) or 'none'}. Give settings "
                "a range or choices, such as '{opacity: [0, 1], colour: [red, blue]}'."
            )
        for name, values in self.ranges.items():
            for value in values:
                edit.replace_settings({name: value})  # The constructor validates the value.
        self._initial = {name: edit.get_settings()[name] for name in ranges}
        self._rng = np.random.default_rng(seed % 2**32)

    def propose_settings(
        self, count: int, previous: Sequence[Settings], best: Settings | None, relative_sd: float
    ) -> list[Settings]:
        """Return up to `count` settings that are not in `previous`.

        With `best`, they are sampled around it with an SD of `relative_sd` times each range.
        """
        includes_initial = not previous and all(map(self._contains_initial_value, self.ranges))
        proposals = [self._initial] if includes_initial else []
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            if (remaining := count - len(proposals)) <= 0:
                break
            sample = partial(self._sample_values, remaining, best, relative_sd)
            for values in zip(*map(sample, self.ranges), strict=True):
                settings = dict(zip(self.ranges, values, strict=True))
                if settings not in (*previous, *proposals):
                    proposals.append(settings)
        return proposals

    def _is_range(self, name: str) -> bool:
        return [type(value) in (int, float) for value in self.ranges[name]] == [True, True]

    def _contains_initial_value(self, name: str) -> bool:
        value, values = self._initial[name], self.ranges[name]
        if self._is_range(name):
            return isinstance(value, int | float) and min(values) <= value <= max(values)
        return value in values

    def _sample_values(
        self, count: int, best: Settings | None, relative_sd: float, name: str
    ) -> list[Any]:
        values, rng = self.ranges[name], self._rng
        quantiles = (rng.permutation(count) + rng.random()) / count
        if not self._is_range(name):
            choices = [values[int(quantile * len(values))] for quantile in quantiles]
            if best is None:
                return choices
            return [choice if rng.random() < 2 * relative_sd else best[name] for choice in choices]
        low, high = sorted(values)
        samples = low + quantiles * (high - low)
        if best is not None:
            samples = rng.normal(best[name], relative_sd * (high - low), count)
        is_integer = all(type(value) is int for value in (self._initial[name], low, high))
        rounded = (round(x) if is_integer else float(f"{x:.4g}") for x in samples)
        return [min(max(value, low), high) for value in rounded]
