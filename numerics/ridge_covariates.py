"""Ridge regression on shared features plus a few covariates per target.

The covariates enter through their Schur complement, a system of size n_covariates. Their Gram
matrix over all rows is computed once. Each fit subtracts the contributions of the held-out rows
and of the shared features, and solves all targets as one batch. Targets with the same missing rows
share one Cholesky factorization of the shared features, and those are batched too.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from numerics.arrays import split_range
from numerics.design import DesignMatrix
from numerics.missing_patterns import MissingPatterns, PatternBatch
from numerics.pattern_fits import get_batch_elements

# Size of a block of targets, small enough for the CPU cache.
_BLOCK_ELEMENTS = 2**18
# Batches are sized before the features are known, and hold a copy of their scores per pattern.
_TYPICAL_AXIS_COUNT = 64


@dataclass(frozen=True)
class CovariateRidgeFit:
    """A float64 fit. A target without a training row has a NaN intercept.

    Attributes:
        weights: (n_features, n_targets).
        covariate_weights: (n_targets, n_covariates).
        intercept: (n_targets,).
        gcv_error: (n_targets,) generalized cross-validation error on the training rows.
    """

    weights: Tensor
    covariate_weights: Tensor
    intercept: Tensor
    gcv_error: Tensor

    def predict(self, features: Tensor, covariates: Tensor) -> Tensor:
        """Predict (n, n_targets) from (n, n_features) and (n, n_targets, n_covariates) inputs."""
        predicted = torch.einsum("ntc,tc->nt", covariates.to(self.weights), self.covariate_weights)
        return predicted.addmm_(features.to(predicted), self.weights).add_(self.intercept)


@dataclass(frozen=True)
class _TargetBatch:
    """The columns of a batch of patterns: each target's covariates, followed by its response.

    Attributes:
        patterns: The targets and their missing rows.
        means: (n_patterns, n_targets, n_columns) means over the measured rows.
        columns: (n_patterns, n_targets, n_columns, n_rows) centered values, 0 in missing rows.
        gram: (n_patterns, n_targets, n_columns, n_columns).
    """

    patterns: PatternBatch
    means: Tensor
    columns: Tensor
    gram: Tensor


class CovariateRidge:
    """Responses and per-target covariates, to be fitted with any features and training rows.

    Args:
        responses: (n_rows, n_targets).
        covariates: (n_rows, n_targets, n_covariates); n_covariates may be 0. A NaN here or in
            `responses` excludes that row for that target.
    """

    def __init__(self, responses: Tensor, covariates: Tensor) -> None:
        if covariates.ndim != 3 or covariates.shape[:2] != responses.shape:
            raise ValueError(
                "covariates must have shape (n_rows, n_targets, n_covariates) for responses of "
                f"shape {tuple(responses.shape)}, got {tuple(covariates.shape)}."
            )
        self.covariates, row_count = covariates, len(responses)
        patterns = MissingPatterns((responses + covariates.sum(2)).isnan())
        max_width = get_batch_elements(responses.device) // row_count
        batches = patterns.split_into_batches(
            np.flatnonzero(patterns.missing_counts < row_count),
            lambda _, count: max_width // (count * (covariates.shape[2] + 1) + _TYPICAL_AXIS_COUNT),
        )
        self._batches = [_center_columns(batch, responses, covariates) for batch in batches]

    def fit(self, features: Tensor, train_mask: Tensor, alpha: float) -> CovariateRidgeFit:
        """Fit scikit-learn's `Ridge(alpha)` on `[features, covariates[:, target]]` per target.

        Args:
            features: (n_rows, n_features); n_features may be 0.
            train_mask: (n_rows,) bool.
            alpha: Must be positive.
        """
        features, (_, target_count, covariate_count) = features.double(), self.covariates.shape
        covariate_weights = features.new_zeros(target_count, covariate_count)
        intercept, gcv_error = (features.new_full((target_count,), torch.nan) for _ in range(2))
        if not (self._batches and train_mask.any()):
            weights = features.new_zeros(features.shape[1], target_count)
            return CovariateRidgeFit(weights, covariate_weights, intercept, gcv_error)
        axes = DesignMatrix(features[train_mask]).compute_principal_axes()
        scores = features.new_zeros(len(axes.eigenvalues), len(features))
        scores[:, train_mask] = axes.scores.T
        coefficients = features.new_zeros(len(scores), target_count)
        heldout_rows = (~train_mask).nonzero()[:, 0]
        for batch in self._batches:
            fit = _fit_batch(batch, scores, train_mask, heldout_rows, alpha)
            targets = batch.patterns.targets.flatten()
            coefficients[:, targets], covariate_weights[targets] = (
                fit.weights,
                fit.covariate_weights,
            )
            intercept[targets], gcv_error[targets] = fit.intercept, fit.gcv_error
        weights = axes.projection.compute_feature_weights(coefficients)
        intercept -= axes.projection.mean @ weights
        return CovariateRidgeFit(weights, covariate_weights, intercept, gcv_error)


def _center_columns(patterns: PatternBatch, responses: Tensor, covariates: Tensor) -> _TargetBatch:
    targets, is_missing = patterns.targets, patterns.is_missing[:, None, None]
    shape = *targets.shape, covariates.shape[2] + 1, len(responses)
    columns = responses.new_empty(shape, dtype=torch.float64)
    for block in _get_target_blocks(columns):
        indices = targets[:, block]
        values = torch.cat([covariates[:, indices], responses[:, indices, None]], 3)
        columns[:, block] = values.permute(1, 2, 3, 0)
    if missing_count := patterns.missing_rows.shape[1]:
        columns.masked_fill_(is_missing, 0)
    means = columns.sum(3) / (len(responses) - missing_count)
    columns.addcmul_(means[..., None], (~is_missing).double(), value=-1)
    return _TargetBatch(patterns, means, columns, columns @ columns.mT)


def _fit_batch(
    batch: _TargetBatch, scores: Tensor, train_mask: Tensor, heldout_rows: Tensor, alpha: float
) -> CovariateRidgeFit:
    """Fit a batch's targets with (n_axes, n_rows) `scores` as the shared features."""
    mask = (train_mask & ~batch.patterns.is_missing).double()[:, None]
    train_counts = mask.sum(2)  # (n_patterns, 1)
    divisor = train_counts.clamp(min=1)[..., None]
    score_means = (mask @ scores.T).mT / divisor
    centered = (scores - score_means).mul_(mask)
    # The second term is of the size of rounding error, and keeps singular matrices definite.
    resolution = len(train_mask) * torch.finfo(torch.float64).eps
    penalties = alpha + resolution * scores.square().sum(1)
    factor = torch.linalg.cholesky_ex((centered @ centered.mT).add_(penalties.diag())).L
    whitened = torch.linalg.solve_triangular(factor, centered, upper=False)
    basis = torch.cat([mask / divisor.sqrt(), whitened], 1).mT
    components, schur = _project_columns(batch, basis, heldout_rows)

    covariate_weights, objective = _solve_schur_systems(schur.flatten(0, 1), alpha)
    # Without a training row, the weights would be rounding error divided by alpha.
    has_rows, shape = train_counts > 0, batch.patterns.targets.shape
    covariate_weights = covariate_weights.unflatten(0, shape).where(has_rows[..., None], 0)
    train_counts = train_counts.where(has_rows, torch.nan)
    # This combination of the columns is the response minus the covariates' prediction.
    contrast = torch.cat([-covariate_weights, covariate_weights.new_ones(*shape, 1)], 2)
    residual = (contrast[:, :, None] @ components)[:, :, 0]  # (n_patterns, n_targets, 1 + n_axes)
    coefficients = torch.linalg.solve_triangular(factor.mT, residual[..., 1:].mT, upper=True).mT
    intercept = (contrast * batch.means).sum(2) + residual[..., 0] * train_counts.rsqrt()
    intercept -= (coefficients @ score_means)[..., 0]
    penalty = alpha * (coefficients.square().sum(2) + covariate_weights.square().sum(2))
    hat_trace = whitened.square_().sum((1, 2))[:, None]
    degrees_of_freedom = (train_counts - contrast.shape[2] - hat_trace).clamp(min=1e-9)
    gcv_error = (
        (objective.view(shape) - penalty).clamp(min=0) * train_counts / degrees_of_freedom**2
    )
    return CovariateRidgeFit(
        coefficients.flatten(0, 1).T,
        covariate_weights.flatten(0, 1),
        intercept.flatten(),
        gcv_error.flatten(),
    )


def _project_columns(
    batch: _TargetBatch, basis: Tensor, heldout_rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the columns' projections on an (n_patterns, n_rows, k) basis, and Schur complements.

    The complements are the Gram matrices minus those of the projections and of the held-out rows.
    """
    components = basis.new_empty(*batch.means.shape, basis.shape[2])
    schur = torch.empty_like(batch.gram)
    for block in _get_target_blocks(batch.columns):
        columns = batch.columns[:, block]
        products = (columns.flatten(1, 2) @ basis).unflatten(1, columns.shape[1:3])
        components[:, block] = products
        heldout = columns.gather(3, heldout_rows.expand(*columns.shape[:3], -1))
        products = torch.cat([products, heldout], 3)
        schur[:, block] = batch.gram[:, block] - products @ products.mT
    return components, schur


def _solve_schur_systems(schur: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Return (n, k) ridge weights for the last column of (n, k + 1, k + 1), and the objectives.

    This is Gaussian elimination vectorized over the systems; LAPACK would solve them one by one.
    """
    system = schur.permute(1, 2, 0).contiguous()
    size = len(system) - 1
    for pivot in range(size):
        row = system[pivot, pivot + 1 :]
        scaled = row / (system[pivot, pivot] + alpha)
        system[pivot + 1 :, pivot + 1 :].addcmul_(row[:, None], scaled, value=-1)
        row.copy_(scaled)
    weights = system[:size, size]
    for pivot in reversed(range(size)):
        weights[:pivot].addcmul_(system[:pivot, pivot], weights[pivot], value=-1)
    return weights.T, system[size, size]


def _get_target_blocks(columns: Tensor) -> list[slice]:
    """Split the targets of (n_patterns, n_targets, n_columns, n_rows) `columns`."""
    element_count = _BLOCK_ELEMENTS if columns.is_cpu else columns.numel()
    return split_range(columns.shape[1], max(1, element_count // columns[0, 0].numel()))
