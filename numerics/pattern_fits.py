"""The steps that the batched solvers of targets with missing rows share."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from numerics.solution import compute_alpha_weights

# Size of a batch's largest tensor: within the CPU cache, or large enough to hide kernel launches.
_BATCH_ELEMENTS = 2**20
_GPU_BATCH_ELEMENTS = 2**25
# Each batch repeats the factorization of its patterns, which this many targets amortize.
_MIN_BATCH_TARGETS = 128


def get_batch_elements(device: torch.device) -> int:
    """Return the number of elements to which a batch's largest tensor is limited."""
    return _BATCH_ELEMENTS if device.type == "cpu" else _GPU_BATCH_ELEMENTS


def get_max_batch_targets(alphas: Tensor, row_count: int) -> int:
    """Return the maximum number of one pattern's targets in a batch."""
    return max(_MIN_BATCH_TARGETS, get_batch_elements(alphas.device) // (len(alphas) * row_count))


@dataclass(frozen=True)
class PatternFit:
    """`RidgeSolution` of a batch, with the leading dimensions (n_patterns, n_targets).

    Attributes:
        is_accurate: (n_patterns,) bool. Where it is False, the other values are undefined.
    """

    coefficients: Tensor
    intercept: Tensor
    alpha: Tensor
    residuals: Tensor
    is_accurate: Tensor


@dataclass(frozen=True)
class AlphaFits:
    """The fits of a batch for each alpha.

    Attributes:
        coefficients: (n_patterns, n_alphas, n_targets, n_axes).
        intercepts: (n_patterns, n_alphas, n_targets).
        errors: (n_patterns, n_alphas, n_targets) float64 sums of squared left-out residuals.
        residuals: (n_patterns, n_alphas, n_targets, n_rows or 0), 0 in missing rows.
        divisors: (n_patterns, n_alphas, n_rows or 0), which turn them into left-out residuals.
        is_accurate: (n_patterns,) bool.
    """

    coefficients: Tensor
    intercepts: Tensor
    errors: Tensor
    residuals: Tensor
    divisors: Tensor
    is_accurate: Tensor

    def combine_alphas(self, alphas: Tensor, average_alphas: bool, row_count: int) -> PatternFit:
        """Select or average the alphas, for patterns with `row_count` measured rows."""
        errors = self.errors.transpose(0, 1)
        weights, alpha = compute_alpha_weights(errors.flatten(1), row_count, alphas, average_alphas)
        weights = weights.view_as(errors).transpose(0, 1)
        intercept, weights = (self.intercepts * weights).sum(1), weights.to(self.coefficients)
        coefficients = self.coefficients.mul_(weights[..., None]).sum(1)
        residuals = self.residuals.mul_(weights[..., None]).sum(1) / (weights.mT @ self.divisors)
        return PatternFit(
            coefficients, intercept, alpha.view_as(intercept), residuals, self.is_accurate
        )


def sum_left_out_squares(residuals: Tensor, divisors: Tensor) -> Tensor:
    """Sum the squares of (..., n_targets, n_rows) residuals over (..., n_rows) divisors."""
    return (residuals / divisors[..., None, :]).square_().sum(-1, dtype=torch.float64)


def leave_groups_out(
    residuals: Tensor, blocks: Iterable[tuple[Tensor, Tensor]], is_missing: Tensor
) -> Tensor:
    """Replace ordinary residuals, which are 0 in missing rows, with leave-one-group-out residuals.

    Args:
        residuals: (..., n_targets, n_rows), modified in place.
        blocks: Per group size, the (n_groups, size) rows and their (..., n_groups, size, size)
            blocks of the identity minus the hat matrix.
        is_missing: (..., n_rows) bool.

    Returns:
        (..., n_rows) Cholesky pivots: the counterpart of `1 - leverage`.
    """
    pivots = torch.empty_like(residuals[..., 0, :])
    for rows, block in blocks:
        is_dropped = is_missing[..., rows, None]
        block.masked_fill_(is_dropped | is_dropped.mT, 0)
        block.diagonal(dim1=-2, dim2=-1).masked_fill_(is_dropped[..., 0], 1)
        factor, status = torch.linalg.cholesky_ex(block)
        diagonal = factor.diagonal(dim1=-2, dim2=-1)
        pivots[..., rows] = diagonal.square().masked_fill_(status[..., None] != 0, 0)
        values = residuals[..., rows].movedim(-3, -1)
        values = torch.linalg.solve_triangular(factor, values, upper=False)
        values = torch.linalg.solve_triangular(factor.mT, values, upper=True)
        residuals[..., rows] = values.movedim(-1, -3)
    return pivots
