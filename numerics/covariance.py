"""The Gram matrix of a fit's centered training rows, from one that all folds share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from numerics.arrays import CHUNK_ELEMENTS
from numerics.products import compute_gram

# Subtraction is accurate if each tap keeps this fraction of its sum of squares.
_MIN_REMAINING_FRACTION = 0.1


@dataclass
class SharedGram:
    """Subtracts the held-out rows from the Gram matrix of all rows.

    Attributes:
        features: (n_rows, n_features).
        taps: The columns of each tap.
        shift: (n_features,) float64 near the mean, which limits cancellation.
    """

    features: Tensor
    taps: Sequence[slice]
    shift: Tensor
    _total: tuple[Tensor, Tensor] | None = None  # The row weights, and their Gram matrix

    def compute_training_gram(self, mean: Tensor, weights: Tensor, all_weights: Tensor) -> Tensor:
        """Return the float64 Gram matrix of `iterate_weighted_rows(features, mean, weights)`.

        The (n_rows,) `weights` equal `all_weights` in the training rows, and are 0 in the others.
        """
        is_cached = self._total is not None and self._total[0].equal(all_weights)
        heldout_count = int((weights == 0).sum())
        if heldout_count >= len(weights) / 2 or not (heldout_count or is_cached):
            return self._sum_rows(mean, weights)
        if self._total is None or not is_cached:
            self._total = all_weights, self._sum_rows(self.shift, all_weights)
        total, offset = self._total[1], mean - self.shift
        gram = total - self._sum_rows(self.shift, all_weights - weights)
        gram.addr_(offset, offset * weights.sum(), alpha=-1)
        margins = gram.diagonal() - _MIN_REMAINING_FRACTION * total.diagonal()
        is_accurate = all(margins[tap].sum() >= 0 for tap in self.taps)
        return gram if is_accurate else self._sum_rows(mean, weights)

    def _sum_rows(self, center: Tensor, weights: Tensor) -> Tensor:
        chunks = iterate_weighted_rows(self.features, center, weights)
        return compute_gram(chunks, len(center), center.device)


def iterate_weighted_rows(features: Tensor, mean: Tensor, weights: Tensor) -> Iterator[Tensor]:
    """Yield chunks of `(features - mean) * sqrt(weights)` in float64, without rows of weight 0."""
    for rows in weights.nonzero()[:, 0].split(max(512, CHUNK_ELEMENTS // max(1, len(mean)))):
        yield features[rows].double().sub_(mean).mul_(weights[rows, None].sqrt())
