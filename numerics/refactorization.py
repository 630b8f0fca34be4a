"""Ridge fits of targets that lack many rows, by a batch of small factorizations."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numerics.leave_one_out import compute_pooled_inflation, select_exact_rows
from numerics.missing_patterns import MissingPatterns, PatternBatch
from numerics.pattern_fits import (
    AlphaFits,
    get_batch_elements,
    get_max_batch_targets,
    leave_groups_out,
    sum_left_out_squares,
)
from numerics.principal_axes import PrincipalAxes

# `1 - leverage` is a difference of float64 values near 1, and has too few digits below this.
_MIN_DIVISOR = 1e-7


class RefactorizationSolver:
    """The interface of `ImputationSolver`, with an eigendecomposition for each pattern.

    The result is that of `RidgeSolver` on a factorization of the measured rows.
    """

    dtype = torch.float64

    def __init__(
        self, axes: PrincipalAxes, alphas: Tensor, target_count: int, group_rows: list[Tensor]
    ) -> None:
        self._alphas, self._target_count, self._group_rows = alphas, target_count, group_rows
        self._scores, self._row_weights = axes.scores.T.contiguous(), axes.row_weights

    def solve(
        self,
        responses: Tensor,
        patterns: MissingPatterns,
        indices: NDArray[np.intp],
        with_residuals: bool,
    ) -> Iterator[tuple[PatternBatch, AlphaFits]]:
        """Fit the patterns at `indices` of normalized (n_targets, n_rows) `responses`."""
        (axis_count, row_count), alpha_count = self._scores.shape, len(self._alphas)
        max_width = get_batch_elements(responses.device) // (2 * row_count)
        group_width = max((rows.shape[1] + axis_count for rows in self._group_rows), default=0)

        def get_batch_size(_: int, target_count: int) -> int:
            return max_width // (axis_count + alpha_count * (target_count + group_width))

        max_targets = get_max_batch_targets(self._alphas, row_count)
        for batch in patterns.split_into_batches(indices, get_batch_size, max_targets):
            yield batch, self._solve_batch(batch, responses[batch.targets], with_residuals)

    def _solve_batch(
        self, batch: PatternBatch, responses: Tensor, with_residuals: bool
    ) -> AlphaFits:
        """Fit (n_patterns, n_targets, n_rows) responses."""
        weights = self._row_weights * ~batch.is_missing[:, None]  # (n_patterns, 1, n_rows)
        total_weight = weights.sum(2, keepdim=True)
        fractions = weights / total_weight
        means, intercept_vector = self._scores @ fractions.mT, fractions.sqrt()
        centered = (self._scores - means).mul_(weights.sqrt())  # (n_patterns, n_axes, n_rows)
        eigenvalues, vectors = torch.linalg.eigh(centered @ centered.mT)
        scores = vectors.mT @ centered
        # Some batched eigensolvers of CUDA fail without an error.
        deviations = vectors.mT @ vectors - vectors.new_ones(vectors.shape[1]).diag()
        is_orthonormal = deviations.square().sum((1, 2)) < 1e-16
        # The threshold of `compute_leading_eigenpairs`
        resolution = max(self._scores.shape) * torch.finfo(torch.float64).eps
        mean_energy = (total_weight * means.square()).sum(1)
        is_null = eigenvalues <= resolution * (eigenvalues[:, -1:] + resolution * mean_energy)
        inverses = (eigenvalues[:, None] + self._alphas[:, None]).reciprocal_()
        inverses.masked_fill_(is_null[:, None], 0)  # (n_patterns, n_alphas, n_axes)

        offsets = responses @ intercept_vector.mT
        responses = (responses - offsets * intercept_vector).masked_fill_(weights == 0, 0)
        coefficients = (responses @ scores.mT)[:, None] * inverses[:, :, None]
        shape, coefficients = coefficients.shape[1:3], coefficients.flatten(1, 2)
        residuals = responses[:, None] - (coefficients @ scores).unflatten(1, shape)
        if self._group_rows:
            blocks = self._compute_group_blocks(scores, intercept_vector, inverses)
            pivots = leave_groups_out(residuals, blocks, batch.is_missing[:, None])
            divisors = pooled_divisors = torch.ones_like(pivots)
        else:
            divisors = pivots = 1 - fractions - inverses @ scores.square()
            pooled_divisors = self._pool_divisors(batch, divisors, (~is_null).sum(1))
        coefficients, rows = coefficients @ vectors.mT, slice(None if with_residuals else 0)
        return AlphaFits(
            coefficients.unflatten(1, shape),
            offsets.mT / total_weight.sqrt() - (coefficients @ means).view(-1, *shape),
            sum_left_out_squares(residuals, pooled_divisors),
            residuals[..., rows],
            divisors[..., rows],
            (pivots.amin((1, 2)) > _MIN_DIVISOR) & is_orthonormal,
        )

    def _pool_divisors(self, batch: PatternBatch, divisors: Tensor, ranks: Tensor) -> Tensor:
        """Return (n_patterns, n_alphas, n_rows) divisors that give the errors of `LeaveOneOut`."""
        row_count = divisors.shape[2] - batch.missing_rows.shape[1]
        rows = batch.is_missing.byte().argsort(stable=True)[:, None, :row_count]
        rows = rows.expand(-1, divisors.shape[1], -1)
        measured = divisors.gather(2, rows).mT
        for rank in ranks.unique().tolist():
            values = measured[ranks == rank]
            is_exact = select_exact_rows(values, rank, self._target_count, rank == row_count - 1)
            pooled = compute_pooled_inflation(values, is_exact).rsqrt()
            measured[ranks == rank] = values.where(is_exact, pooled[:, None])
        return divisors.scatter(2, rows, measured.mT)

    def _compute_group_blocks(
        self, scores: Tensor, intercept_vector: Tensor, inverses: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows of the groups of each size, and their blocks of `I - hat matrix`."""
        for rows in self._group_rows:
            columns, intercept = scores.mT[:, None, rows], intercept_vector.mT[:, None, rows]
            hat = (columns * inverses[:, :, None, None]) @ columns.mT
            yield rows, hat.new_ones(rows.shape[1]).diag() - hat.addcmul_(intercept, intercept.mT)
