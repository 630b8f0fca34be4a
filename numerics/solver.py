"""The ridge solver: an intercept and an alpha per target, on precomputed principal axes.

For each target it minimizes `sum(w * (y - X @ beta - b)**2) + alpha * sum(beta**2)` over the rows
where that target was measured.
"""

from functools import cached_property

from torch import Tensor

from numerics.leave_group_out import LeaveGroupOut, split_groups_by_size
from numerics.leave_one_out import LeaveOneOut, compute_filter_factors
from numerics.missing_values import MissingValueSolver
from numerics.principal_axes import PrincipalAxes
from numerics.products import matmul
from numerics.solution import RidgeSolution, compute_alpha_weights, normalize_responses


class RidgeSolver:
    """Solves any number of targets on one factorization.

    Args:
        axes: The factorized training rows.
        alphas: (n_alphas,) float64 candidates.
        target_count: Number of targets in the whole fit, so that results do not depend on batching.
        average_alphas: Average the fits over alphas, weighted by leave-one-out likelihood, instead
            of selecting the best. This is equally accurate, and continuous in the inputs.
        groups: (n_rows,) integer labels. Rows with equal labels are left out together.
    """

    def __init__(
        self,
        axes: PrincipalAxes,
        alphas: Tensor,
        target_count: int,
        average_alphas: bool = False,
        groups: Tensor | None = None,
    ) -> None:
        self.axes, self._alphas = axes, alphas
        self._groups = None if groups is None else groups.to(alphas.device)
        self._target_count, self._average_alphas = target_count, average_alphas
        self._dtype = axes.left_singular_vectors.dtype
        self._filter_factors = compute_filter_factors(axes, alphas)

    @property
    def has_groups(self) -> bool:
        """Whether groups are left out, instead of single rows."""
        return bool(self._group_rows)

    @cached_property
    def _group_rows(self) -> list[Tensor]:
        return split_groups_by_size(self._groups)

    @cached_property
    def _validator(self) -> LeaveOneOut | LeaveGroupOut:
        if self.has_groups:
            return LeaveGroupOut(self.axes, self._alphas, self._group_rows)
        return LeaveOneOut(self.axes, self._alphas, self._target_count)

    @cached_property
    def _transposed_vectors(self) -> Tensor:
        return self.axes.left_singular_vectors.T.contiguous()

    @cached_property
    def _missing_value_solver(self) -> MissingValueSolver:
        options = self._alphas, self._target_count, self._average_alphas
        return MissingValueSolver(
            self.axes,
            *options,
            self._groups,
            lambda axes, groups: RidgeSolver(axes, *options, groups).solve,
        )

    def solve(self, responses: Tensor, with_residuals: bool = False) -> RidgeSolution:
        """Fit (n_rows, n_targets) responses, in which NaN marks a missing value."""
        if responses.sum(0).isnan().any():
            return self._missing_value_solver.solve(responses, with_residuals, self._solve_complete)
        return self._solve_complete(responses, with_residuals)

    def solve_normalized(
        self, centered: Tensor, mean: Tensor, scale: Tensor, rows: Tensor | slice | None
    ) -> tuple[RidgeSolution, Tensor]:
        """Fit the result of `normalize_responses`, with the residuals of `rows` only.

        Returns:
            The fits, and the (n_targets,) float64 norms of their residuals in all rows. The norms
            are valid only if `rows` is a tensor of indices.
        """
        components = matmul(self._transposed_vectors, centered)  # (n_axes, n_targets)
        errors = self._alphas.new_ones(1, len(mean))
        if len(self._alphas) > 1 or isinstance(rows, Tensor):
            errors = self._validator.compute_errors(centered, components)
        weights, alpha = compute_alpha_weights(
            errors, len(centered), self._alphas, self._average_alphas
        )
        norms = (weights * errors.nan_to_num(0, 0, 0)).sum(0).sqrt() * scale
        weights, residuals = weights.to(self._dtype), centered[:0]
        if rows is not None:
            residuals = self._validator.compute_residuals(centered, components, weights, rows)
        coefficients = components.mul_(self._filter_factors @ (weights * scale))
        return RidgeSolution(coefficients, mean, alpha, residuals.mul_(scale)), norms

    def _solve_complete(self, responses: Tensor, with_residuals: bool) -> RidgeSolution:
        normalized = normalize_responses(responses, self.axes.row_weights, self._dtype)
        return self.solve_normalized(*normalized, slice(None) if with_residuals else None)[0]
