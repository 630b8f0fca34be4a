"""The time windows of spike data, and their layout as response columns."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

_MEAN_RATE_LABEL = "mean rate"


@dataclass(frozen=True)
class TimeAxis:
    """Each unit has one response column per window, followed by one for its mean rate.

    Attributes:
        window_end_ms: Empty for data without a time axis, where each target has one column.
        unit: Of the values, such as `spikes/s`; empty if it is unknown.
        baseline_ms: The span whose mean was subtracted from each trial; empty for none.
    """

    window_end_ms: tuple[float, ...] = ()
    unit: str = field(default="", compare=False)
    baseline_ms: tuple[float, ...] = field(default=(), compare=False)

    def __bool__(self) -> bool:
        return bool(self.window_end_ms)

    @property
    def stride(self) -> int:
        """The number of columns per unit."""
        return len(self.window_end_ms) + 1

    def expand_units(self, units: pd.DataFrame) -> pd.DataFrame:
        """Expand a table with a row per unit to a uniquely named row per response column."""
        if not self:
            return units
        columns = units.loc[units.index.repeat(self.stride)].reset_index(drop=True)
        windows = [*(f"{end:g} ms" for end in self.window_end_ms), _MEAN_RATE_LABEL]
        return columns.assign(target=columns["target"] + " @ " + np.tile(windows, len(units)))

    def collapse_columns(self, columns: pd.DataFrame) -> pd.DataFrame:
        """Invert `expand_units`."""
        if not self:
            return columns
        units = columns.iloc[self.stride - 1 :: self.stride].reset_index(drop=True)
        return units.assign(target=units["target"].str.removesuffix(f" @ {_MEAN_RATE_LABEL}"))

    def get_trajectories(self, values: Tensor) -> Tensor:
        """Reshape (..., n_columns) to (..., n_units, n_windows); 1 window without a time axis."""
        unit_shape = values.shape[-1] // self.stride, self.stride
        return torch.unflatten(values, -1, unit_shape)[..., : max(1, self.stride - 1)]

    def get_target_values(self, values: Tensor) -> Tensor:
        """Reduce (..., n_columns) to (..., n_units): the mean rates, if there is a time axis."""
        return values[..., self.stride - 1 :: self.stride]
