"""Correction of the bootstrap variance of a cross-validated r for dependence between folds.

Two rows in different folds each influence the other's prediction, and the bootstrap treats those
two effects as independent. The true variance due to fitted noise is therefore twice the
bootstrap's estimate; the variance due to learned signal is unaffected.
"""

import torch
from torch import Tensor

from numerics.folds import get_fold_masks
from numerics.pearson import compute_mean_and_sd


def get_variance_factor(noise_fraction: Tensor) -> Tensor:
    """Return the inflation factor, given the fraction of prediction variance that is noise."""
    return 1 + noise_fraction.clamp(0, 1)


def estimate_noise_fraction(stability: Tensor, first_mask: Tensor, second_masks: Tensor) -> Tensor:
    """Estimate the fraction of fitted noise in predictions from two overlapping training sets.

    Args:
        stability: The r between the two fits' predictions of rows that neither was trained on.
        first_mask: (n_rows,) training rows of the first fit.
        second_masks: (n, n_rows) training rows of the second, which may differ per predicted row.
    """
    # The correlation of two fits to pure noise equals the overlap of their training sets.
    size_products = first_mask.sum() * second_masks.sum(1)
    overlap = ((first_mask & second_masks).sum(1) / size_products.sqrt()).mean()
    return (1 - stability) / (1 - overlap)


def standardize_within_folds(values: Tensor, folds: Tensor) -> Tensor:
    """Return float64 z-scores of (n_rows, n_columns) values per fold; NaN where constant."""
    z_scores = values.to(torch.float64, copy=True)
    for mask in get_fold_masks(folds):
        mean, sd = compute_mean_and_sd(z_scores[mask])
        z_scores[mask] = (z_scores[mask] - mean) / sd.where(sd > 0, torch.nan)
    return z_scores
