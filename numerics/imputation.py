"""Exact ridge fits of targets that lack a few rows, on the factorization of all rows.

Imputing each missing value with the fit's own prediction is equivalent to dropping its row, and
needs only a linear system of size n_missing. With `R` the identity minus the hat matrix and `M`
the missing rows, the fit without them has `R - R[:, M] @ inv(R[M, M]) @ R[M]` in place of `R`.

The diagonal of that Schur complement is the costly part of a leave-one-out error. It is at most
the diagonal of `R`, which gives lower bounds of the error. An alpha is skipped if they prove that
it gets no weight.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding

from numerics import memory
from numerics.arrays import split_range
from numerics.leave_one_out import CANCELLATION_THRESHOLD, compute_filter_factors
from numerics.missing_patterns import MissingPatterns, PatternBatch
from numerics.pattern_fits import (
    AlphaFits,
    get_batch_elements,
    get_max_batch_targets,
    leave_groups_out,
    sum_left_out_squares,
)
from numerics.principal_axes import PrincipalAxes
from numerics.products import matmul
from numerics.residual_matrix import ResidualMatrix, RowTable

# The relative rounding error that the lower bounds allow for.
_BOUND_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _ImputedBatch:
    """A batch whose missing values were imputed for each alpha.

    Attributes:
        patterns: The targets and their missing rows.
        responses: (n_patterns, n_targets, n_rows), 0 in missing rows.
        components: (n_patterns, n_alphas, n_targets, 1 + n_axes), including the imputed values.
        whitening: (n_patterns, n_alphas, n_missing, n_missing) inverse Cholesky factor of
            `R[M, M]`.
        training_errors: (n_patterns, n_alphas, n_targets) lower bounds of the sums of squared
            ordinary residuals.
        is_accurate: (n_patterns, n_alphas) bool.
    """

    patterns: PatternBatch
    responses: Tensor
    components: Tensor
    whitening: Tensor
    training_errors: Tensor
    is_accurate: Tensor


class ImputationSolver:
    """Solves batches of patterns. The other arguments are those of `RidgeSolver`.

    Args:
        group_rows: The result of `split_groups_by_size`.
    """

    def __init__(
        self, axes: PrincipalAxes, alphas: Tensor, average_alphas: bool, group_rows: list[Tensor]
    ) -> None:
        self._alphas, self._average_alphas, self._group_rows = alphas, average_alphas, group_rows
        self._group_size = max((rows.shape[1] for rows in group_rows), default=0)
        self._matrix = matrix = ResidualMatrix(axes, alphas)
        self.dtype = matrix.basis.dtype
        self._filter_factors = compute_filter_factors(axes, alphas).T.contiguous()
        self._intercept_scale = axes.row_weights.sum().rsqrt()
        self._min_pivots = CANCELLATION_THRESHOLD * matrix.diagonal
        # Leaving a group out can only increase the norm of its residuals.
        self._max_divisors = torch.ones_like(matrix.diagonal) if group_rows else matrix.diagonal

    @cached_property
    def _group_blocks(self) -> list[Tensor]:
        return [self._matrix.compute_blocks(rows).transpose(0, 1) for rows in self._group_rows]

    def solve(
        self,
        responses: Tensor,
        patterns: MissingPatterns,
        indices: NDArray[np.intp],
        with_residuals: bool,
    ) -> Iterator[tuple[PatternBatch, AlphaFits]]:
        """Fit the patterns at `indices` of normalized (n_targets, n_rows) `responses`."""
        (row_count, axis_count), alpha_count = self._matrix.basis.shape, len(self._alphas)
        # Each batch reads the basis several times, so it must not be much smaller.
        element_count = max(get_batch_elements(responses.device), row_count * axis_count)

        def get_batch_size(missing_count: int, target_count: int) -> int:
            per_alpha = row_count * target_count + 2 * missing_count**2
            return element_count // (alpha_count * per_alpha + missing_count * axis_count)

        max_targets = get_max_batch_targets(self._alphas, row_count)
        batches = patterns.split_into_batches(indices, get_batch_size, max_targets)
        rows, table = np.flatnonzero(patterns.masks[indices].any(0)), None
        is_reused = sum(batch.missing_rows.numel() for batch in batches) >= 2 * len(rows)
        table_bytes = len(rows) * alpha_count * row_count * responses.element_size()
        if is_reused and table_bytes <= memory.get_memory_budget(responses.device) // 2:
            table = self._matrix.create_table(torch.from_numpy(rows).to(responses.device))
        for batch in batches:
            imputed = self._impute_batch(batch, embedding(batch.targets, responses), table)
            yield batch, self._cross_validate(imputed, table, with_residuals)

    def _impute_batch(
        self, batch: PatternBatch, responses: Tensor, table: RowTable | None
    ) -> _ImputedBatch:
        matrix, rows = self._matrix, batch.missing_rows
        blocks = matrix.compute_blocks(rows) if table is None else table.get_blocks(rows)
        factor, status = torch.linalg.cholesky_ex(blocks.double())
        identity = factor.new_ones(rows.shape[1]).diag()
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False)

        responses.scatter_(2, rows[:, None].expand(-1, responses.shape[1], -1), 0)
        components = matmul(responses.flatten(0, 1), matrix.basis).unflatten(0, batch.targets.shape)
        basis, factors = embedding(rows, matrix.basis), matrix.factors[:, None]
        unfitted = (components[:, None] * factors).flatten(1, 2)
        residuals = (unfitted @ basis.mT).unflatten(1, (len(factors), -1))
        residuals -= (components @ basis.mT * matrix.has_ols_residual[rows][:, None])[:, None]
        values = (residuals.double() @ whitening.mT @ whitening).neg_().to(self.dtype)
        changes = (values.flatten(1, 2) @ basis).unflatten(1, values.shape[1:3])
        components = changes.add_(components[:, None])

        energy = _sum_squares(responses)[:, None] + _sum_squares(values)
        ols_errors = ((1 - _BOUND_TOLERANCE) * energy - _sum_squares(components)).clamp_(min=0)
        training_errors = ols_errors + _sum_squares(components * factors)
        # A missing row's pivot is its `1 - leverage` when only the other missing rows are dropped.
        pivots = whitening.square().sum(2).reciprocal_()
        is_accurate = (pivots > self._min_pivots[:, rows].transpose(0, 1)).all(2) & (status == 0)
        return _ImputedBatch(
            batch, responses, components, whitening.to(self.dtype), training_errors, is_accurate
        )

    def _cross_validate(
        self, batch: _ImputedBatch, table: RowTable | None, with_residuals: bool
    ) -> AlphaFits:
        """Evaluate each target's most promising alpha, and then those that may compete with it."""
        matrix, missing_rows = self._matrix, batch.patterns.missing_rows
        row_count, shape = len(matrix.basis), batch.training_errors.shape
        errors = batch.training_errors.new_full(shape, torch.inf, dtype=torch.float64)
        all_residuals = batch.responses.new_zeros(*shape, row_count if with_residuals else 0)
        all_divisors = torch.ones_like(all_residuals[:, :, 0])
        # An error that exceeds the minimum by this ratio gets a weight below rounding error.
        exponent = -2 * math.log(torch.finfo(self.dtype).eps) / (row_count - missing_rows.shape[1])
        max_ratio = math.exp(exponent * self._average_alphas) + _BOUND_TOLERANCE

        bounds = batch.training_errors / self._max_divisors.amax(1, keepdim=True).square()
        gcv_errors = batch.training_errors / matrix.diagonal.mean(1, keepdim=True).square()
        is_promising = (gcv_errors == gcv_errors.amin(1, keepdim=True)).any(2)
        # The smallest alpha has the worst cancellation. Always evaluating it makes a pattern's
        # `is_accurate` independent of which of its targets are in the batch.
        is_promising |= self._alphas == self._alphas.min()
        for is_eligible in (is_promising, ~is_promising):
            limits = max_ratio * errors.amin(1)
            is_candidate = is_eligible & (bounds <= limits[:, None]).any(2)
            patterns, alphas = is_candidate.nonzero().unbind(1)
            components = batch.components.flatten(0, 1).index_select(
                0, patterns * shape[1] + alphas
            )
            residuals = matrix.multiply(
                batch.responses.index_select(0, patterns), components, alphas
            )
            residuals.scatter_(2, missing_rows[patterns, None].expand(-1, shape[2], -1), 0)
            tighter_bounds = sum_left_out_squares(residuals, embedding(alphas, self._max_divisors))
            kept = (tighter_bounds <= limits[patterns]).any(1).nonzero()[:, 0]
            patterns, alphas = patterns[kept], alphas[kept]
            residuals = residuals.index_select(0, kept)

            pivots = self._compute_pivots(batch, table, patterns, alphas, residuals)
            pivots.scatter_(1, missing_rows[patterns], 1)
            margins = pivots - embedding(alphas, self._min_pivots)
            batch.is_accurate[patterns, alphas] &= margins.amin(1) > 0
            divisors = torch.ones_like(pivots) if self._group_rows else pivots
            errors[patterns, alphas] = sum_left_out_squares(residuals, divisors)
            if with_residuals:
                all_residuals[patterns, alphas], all_divisors[patterns, alphas] = (
                    residuals,
                    divisors,
                )
        return AlphaFits(
            batch.components[..., 1:] * self._filter_factors[:, None],
            batch.components[..., 0].double() * self._intercept_scale,
            errors,
            all_residuals,
            all_divisors,
            batch.is_accurate.all(1) & errors.amin(1).isfinite().all(1),
        )

    def _compute_pivots(
        self,
        batch: _ImputedBatch,
        table: RowTable | None,
        patterns: Tensor,
        alphas: Tensor,
        residuals: Tensor,
    ) -> Tensor:
        """Return the (n, n_rows) diagonals of the Schur complements of n patterns and n alphas.

        With groups, apply `leave_groups_out` to the (n, n_targets, n_rows) `residuals` instead.
        """
        matrix, rows = self._matrix, batch.patterns.missing_rows[patterns]
        whitening, pivots = batch.whitening[patterns, alphas], embedding(alphas, matrix.diagonal)
        element_count = get_batch_elements(rows.device)
        if table is None:
            element_count = max(element_count, matrix.basis.numel())
        elif not self._group_rows:
            element_count //= 4  # Elementwise operations dominate, so the cache matters more.
        step = max(1, element_count // (len(matrix.basis) * (rows.shape[1] + self._group_size)))
        for chunk in split_range(len(rows), step):
            if table is None:
                influence = matrix.compute_rows(rows[chunk], alphas[chunk])
            else:
                influence = table.get_rows(rows[chunk], alphas[chunk])
            whitened = whitening[chunk] @ influence
            if self._group_rows:
                blocks = self._compute_group_blocks(whitened, alphas[chunk])
                is_missing = batch.patterns.is_missing[patterns[chunk]]
                pivots[chunk] = leave_groups_out(residuals[chunk], blocks, is_missing)
            else:
                pivots[chunk].sub_(whitened.square_().sum(1))
        return pivots

    def _compute_group_blocks(
        self, whitened: Tensor, alphas: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows of the groups of each size, and their blocks of the Schur complement."""
        for rows, blocks in zip(self._group_rows, self._group_blocks, strict=True):
            columns = whitened.mT[:, rows]
            yield rows, blocks[alphas].sub_(columns @ columns.mT)


def _sum_squares(values: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values, dim=-1)
    return norms.square_()
