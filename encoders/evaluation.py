"""Held-out scores, and the accumulators that reduce them across ranks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Evaluation:
    """The scores of a fit, a validation or a test. They are equal on all ranks.

    Reading them never communicates, so a callback may do so on rank 0 alone.

    Attributes:
        scores: A row per target or scene, with `r` and `left_out`.
        summary: The means in `metrics.json`: `mean_r`, `n_scored`, and the same in `by_*` groups.
        tables: Further CSV files, by name.
        image_count: The number of scored images.
        predictions: The reduced accumulator. On rank 0 it holds the predictions of all ranks.
    """

    scores: pd.DataFrame
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    image_count: int
    predictions: "PredictionAccumulator"


class PredictionAccumulator(ABC):
    """Collects one rank's predictions for held-out images."""

    @abstractmethod
    def reduce(self) -> Evaluation:
        """Score the predictions of all ranks. Every rank must call it, once."""
