"""Pearson r per column, over the rows where neither input is NaN."""

import torch
from torch import Tensor

from numerics.arrays import iterate_target_blocks

# Two points always correlate perfectly.
MIN_PAIRS = 3
# Rows of a moments tensor: count, two means, two sums of squared deviations, sum of cross products.
MOMENT_COUNT = 6


def compute_pearson_r(x: Tensor, y: Tensor) -> Tensor:
    """Return (n_targets,) float64 r of two (n_rows, n_targets) tensors; NaN where undefined."""
    return compute_r_from_moments(compute_paired_moments(x, y))


def compute_paired_moments(x: Tensor, y: Tensor) -> Tensor:
    """Return the (MOMENT_COUNT, n_targets) float64 moments of two (n_rows, n_targets) tensors."""
    if x.shape != y.shape:
        raise ValueError(f"x and y differ in shape: {tuple(x.shape)} and {tuple(y.shape)}.")
    moments = x.new_zeros(MOMENT_COUNT, x.shape[1], dtype=torch.float64)
    for block in iterate_target_blocks(len(x), x.shape[1], on_gpu=x.is_cuda):
        pair = moments.new_empty(2, len(x), block.stop - block.start)
        pair[0], pair[1] = x[:, block], y[:, block]
        count, means = torch.full_like(moments[0, block], len(x)), pair.mean(1)
        # Masking dominates the run time, and most blocks have no NaN.
        if x.is_cpu and not means.isnan().any():
            pair -= means[:, None]
        else:
            is_missing = pair[0].isnan() | pair[1].isnan()
            count -= is_missing.sum(0)
            means = pair.masked_fill_(is_missing, 0).sum(1) / count.clamp(min=1)
            pair.sub_(means[:, None]).masked_fill_(is_missing, 0)
        cross_products = (pair[0] * pair[1]).sum(0)
        moments[:, block] = torch.stack([count, *means, *pair.square_().sum(1), cross_products])
    return moments


def pool_moments(moments: Tensor) -> Tensor:
    """Combine the (n_sets, MOMENT_COUNT, ...) moments of disjoint sets of rows."""
    counts, means = moments[:, :1], moments[:, 1:3]
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    shift = means - mean
    squares = (moments[:, 3:5] + counts * shift.square()).sum(0)
    cross_products = (moments[:, 5:] + counts * shift.prod(1, keepdim=True)).sum(0)
    return torch.cat([count, mean, squares, cross_products])


def is_constant(moments: Tensor) -> Tensor:
    """Return (2, n_targets) bool: whether x and y are constant up to relative rounding error."""
    return moments[3:5] <= moments[0] * (1e-13 * moments[1:3]).square()


def compute_r_from_moments(moments: Tensor, min_pairs: int = MIN_PAIRS) -> Tensor:
    """Return (n_targets,) r; NaN for a constant input or fewer than `min_pairs` rows."""
    r = (moments[5] / moments[3:5].sqrt().prod(0)).clamp(-1, 1)
    return r.masked_fill((moments[0] < min_pairs) | is_constant(moments).any(0), torch.nan)


def compute_mean_and_sd(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and population SD, ignoring NaN. A constant's SD is exactly 0."""
    moments = compute_paired_moments(values, values)
    mean = moments[1].where(moments[0] > 0, torch.nan)
    sd = (moments[3] / moments[0]).sqrt().masked_fill(is_constant(moments)[0], 0)
    return mean.to(values.dtype), sd.to(values.dtype)
