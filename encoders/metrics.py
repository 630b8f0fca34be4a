"""Per-target scores as torchmetrics Metrics."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from numerics.fold_scores import average_fold_correlations
from numerics.pearson import MOMENT_COUNT, compute_paired_moments, pool_moments


class PearsonPerTarget(Metric):
    """Pearson r per target, computed within each fold and averaged, over the rows of all ranks.

    Ranks may add different rows, different targets, or nothing. Pairs with a NaN are omitted. A
    constant target, or one with fewer than three rows, scores NaN.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    moments: Tensor

    def __init__(self, target_count: int, fold_count: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        zeros = torch.zeros(MOMENT_COUNT, fold_count, target_count, dtype=torch.float64)
        self.add_state("moments", zeros, dist_reduce_fx=pool_moments)

    def update(
        self, predicted: Tensor, measured: Tensor, targets: slice = slice(None), fold: int = 0
    ) -> None:
        """Add (n_rows, n) values of the slice `targets` to `fold`."""
        self.add_moments(compute_paired_moments(predicted.detach(), measured), targets, fold)

    def add_moments(self, batch: Tensor, targets: slice, fold: int) -> None:
        """Add the (MOMENT_COUNT, n) moments of further rows. It leaves `compute`'s cache as is."""
        moments = self.moments[:, fold, targets]
        moments.copy_(pool_moments(torch.stack([moments, batch.to(moments.device)])))

    def compute(self) -> Tensor:
        """Return (n_targets,) float64 r."""
        return average_fold_correlations(self.moments.unbind(1))


class MeanPerTarget(Metric):
    """The mean per target over the values of all ranks."""

    full_state_update = False
    sums: Tensor

    def __init__(self, target_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(2, target_count).double(), dist_reduce_fx="sum")

    def update(self, totals: Tensor, counts: Tensor, targets: slice) -> None:
        """Add (n,) sums of values of the slice `targets`, and their (n,) numbers of values."""
        self.sums[:, targets] += torch.stack([totals, counts]).to(self.sums)

    def compute(self) -> Tensor:
        """Return (n_targets,) float64 means; NaN for a target without values."""
        return self.sums[0] / self.sums[1]
