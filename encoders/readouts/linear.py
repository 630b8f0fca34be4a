"""A linear map from bands of features to one subject's targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from encoders.readouts.base import Readout
from numerics import fit_ridge

# Relative to the total variance of the features
_RELATIVE_ALPHAS = torch.logspace(-3, 4, 15)


@dataclass(frozen=True)
class Weights:
    """The coefficients of `intercept + sum(features[band] @ bands[band])`.

    Attributes:
        bands: By band, (n_features, n_columns), for that band's flattened, unscaled features.
        intercept: (n_columns,) in the responses' units.
    """

    bands: dict[str, NDArray[np.float32]]
    intercept: NDArray[np.floating]


@dataclass
class LinearReadout(Readout):
    """`intercept + sum over bands of (features - mean) @ weights`.

    Attributes:
        means: Per band, (n_features,).
        factors: Per band, matrices whose product is the (n_features, n_targets) weights. For wide
            features and many targets, two factors are far smaller than their product.
        intercept: (n_targets,) in the responses' dtype; NaN for a target without measurements.
        shares: (n_bands, n_targets) stacking weight of each band, already included in `factors`.
        own_weights: (n_targets, n_covariates) for per-target covariates, which the caller adds.
    """

    means: list[Tensor]
    factors: list[list[Tensor]]
    intercept: Tensor
    shares: Tensor
    own_weights: Tensor = field(default_factory=lambda: torch.zeros(0))

    @classmethod
    def fit(cls, bands: Sequence[Tensor], responses: Tensor, groups: Tensor | None) -> Self:
        """Fit one ridge regression on all bands side by side, with a penalty per target."""
        features, widths = torch.cat(list(bands), 1), [band.shape[1] for band in bands]
        alphas = _RELATIVE_ALPHAS * (float(features.var(0).sum()) or 1)
        ridge = fit_ridge(features, responses, alphas, groups=groups)
        means = list(ridge.projection.mean.float().split(widths))
        factors = [[weights] for weights in ridge.weights.float().split(widths)]
        return cls(means, factors, ridge.intercept, torch.zeros(0, responses.shape[1]))

    def predict(self, bands: Sequence[Tensor]) -> Tensor:
        """Map (n, n_features) features per band to (n, n_targets) responses."""
        terms = [
            reduce(torch.matmul, factors, features - mean)
            for features, mean, factors in zip(bands, self.means, self.factors, strict=True)
        ]
        return torch.stack(terms).sum(0) + self.intercept

    def compute_weights(self) -> tuple[list[Tensor], Tensor]:
        """Return (n_features, n_targets) weights per band, and the intercept for raw features."""
        weights = [reduce(torch.matmul, factors) for factors in self.factors]
        intercept = self.predict([band.new_zeros(1, len(band)) for band in weights])[0]
        return weights, intercept
