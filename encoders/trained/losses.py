"""Losses that skip missing responses. `measured` is (n_images, n_targets), NaN if missing."""

import torch
from torch import Tensor

from numerics.pearson import MIN_PAIRS


def compute_masked_mean(errors: Tensor, measured: Tensor) -> Tensor:
    """Return the mean of `errors` where `measured` is not NaN, or 0 if it is all NaN."""
    is_present = ~measured.isnan()
    return errors.where(is_present, 0).sum() / is_present.sum().clamp(min=1)


def compute_correlation_loss(
    predicted: Tensor, measured: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """Return `(1 - r) / 2` along `dim`, and a mask that is NaN where r has too few pairs.

    Unlike a score, it has a finite gradient where either input is constant.
    """
    is_present = ~measured.isnan()
    count = is_present.sum(dim, keepdim=True)
    centered = []
    for values in (predicted.where(is_present, 0), measured.nan_to_num()):
        centered.append((values - values.sum(dim, keepdim=True) / count.clamp(min=1)) * is_present)
    r = torch.cosine_similarity(centered[0], centered[1], dim, eps=1e-4)
    return (1 - r) / 2, torch.where(count.squeeze(dim) < MIN_PAIRS, torch.nan, 0)
