"""Ridge fits of targets with missing rows: selects a method for each pattern of missing rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numerics import memory
from numerics.design import DesignMatrix
from numerics.imputation import ImputationSolver
from numerics.leave_group_out import split_groups_by_size
from numerics.missing_patterns import MissingPatterns
from numerics.principal_axes import PrincipalAxes, Projection
from numerics.refactorization import RefactorizationSolver
from numerics.solution import RidgeSolution, normalize_responses

Solve = Callable[[Tensor, bool], RidgeSolution]

# Imputation is used up to this many missing rows per axis. Without groups the limit affects
# results: imputation is exact, whereas `LeaveOneOut` may pool rows.
_MAX_IMPUTED_FRACTION, _MAX_IMPUTED_FRACTION_WITH_GROUPS = 0.2, 0.5
# Batching saves little time in factorizations with more axes, or more scores and group blocks.
_MAX_BATCHED_AXES, _MAX_BATCHED_ELEMENTS = 128, 2**20
# This many targets with one pattern amortize its own factorization.
_MIN_SHARED_TARGETS = 256
_MAX_CACHED_FACTORIZATIONS = 8


class MissingValueSolver:
    """The part of `RidgeSolver` for responses with NaN, with the same arguments.

    Args:
        create_solver: Returns the solver of complete targets for other axes and their groups.
    """

    def __init__(
        self,
        axes: PrincipalAxes,
        alphas: Tensor,
        target_count: int,
        average_alphas: bool,
        groups: Tensor | None,
        create_solver: Callable[[PrincipalAxes, Tensor | None], Solve],
    ) -> None:
        self._axes, self._groups, self._create_solver = axes, groups, create_solver
        self._vectors, group_rows = axes.left_singular_vectors, split_groups_by_size(groups)
        self._alphas, self._average_alphas, self._group_rows = alphas, average_alphas, group_rows
        self._target_count = target_count
        self._factorizations: dict[bytes, tuple[Projection, Solve]] = {}

    @cached_property
    def _imputation(self) -> ImputationSolver:
        return ImputationSolver(self._axes, self._alphas, self._average_alphas, self._group_rows)

    def solve(
        self, responses: Tensor, with_residuals: bool, solve_complete: Solve
    ) -> RidgeSolution:
        """Fit (n_rows, n_targets) responses; `solve_complete` fits the targets without NaN."""
        (row_count, axis_count), target_count = self._vectors.shape, responses.shape[1]
        intercept, alpha = self._axes.eigenvalues.new_full((2, target_count), torch.nan)
        coefficients = self._vectors.new_zeros(axis_count, target_count)
        residuals = self._vectors.new_zeros(row_count if with_residuals else 0, target_count)
        solution = RidgeSolution(coefficients, intercept, alpha, residuals)

        patterns = MissingPatterns(responses.isnan())
        missing_counts = patterns.missing_counts
        is_pending = missing_counts < row_count
        is_imputed, is_refactorized = self._select_methods(patterns)
        arguments = responses, patterns, solution
        if is_imputed.any():
            is_pending &= ~self._solve_batches(self._imputation, is_imputed, *arguments)
        if (is_selected := is_refactorized & is_pending).any():
            solver = RefactorizationSolver(
                self._axes, self._alphas, self._target_count, self._group_rows
            )
            is_pending &= ~self._solve_batches(solver, is_selected, *arguments)

        # What remains is complete, widely shared, large, or inaccurate in a batch.
        for pattern in np.flatnonzero(is_pending).tolist():
            targets = patterns.get_targets(pattern)
            values = responses.index_select(1, targets)
            if missing_counts[pattern] == 0:
                fit = solve_complete(values, with_residuals)
            else:
                fit = self._solve_subset(values, patterns.masks[pattern], with_residuals)
            coefficients[:, targets] = fit.coefficients
            intercept[targets], alpha[targets] = fit.intercept, fit.alpha
            if with_residuals:
                residuals[:, targets] = fit.residuals
        return solution

    def _select_methods(
        self, patterns: MissingPatterns
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the (n_patterns,) masks of those to impute, and to refactorize in batches."""
        (row_count, axis_count), counts = self._vectors.shape, patterns.missing_counts
        is_incomplete = (counts > 0) & (counts < row_count)
        is_shared = patterns.target_counts >= _MIN_SHARED_TARGETS
        if self._group_rows:
            is_imputed = (counts <= _MAX_IMPUTED_FRACTION_WITH_GROUPS * axis_count) & ~is_shared
        elif self._average_alphas:
            # These results must not depend on how ranks and blocks split a pattern's targets.
            is_imputed = counts <= _MAX_IMPUTED_FRACTION * axis_count
        else:
            costs = counts + np.where(is_shared, patterns.target_counts, 1)
            is_imputed = costs <= _MAX_IMPUTED_FRACTION * axis_count
        width = axis_count + max((rows.shape[1] for rows in self._group_rows), default=0)
        is_small = axis_count <= _MAX_BATCHED_AXES and row_count * width <= _MAX_BATCHED_ELEMENTS
        return is_incomplete & is_imputed, is_incomplete & ~is_shared & is_small

    def _solve_batches(
        self,
        solver: ImputationSolver | RefactorizationSolver,
        is_selected: NDArray[np.bool_],
        responses: Tensor,
        patterns: MissingPatterns,
        solution: RidgeSolution,
    ) -> NDArray[np.bool_]:
        """Write the fits of the selected patterns to `solution`; return which are accurate."""
        filled = _fill_missing_values(responses)
        centered, mean, scale = normalize_responses(filled, self._axes.row_weights, solver.dtype)
        centered, with_residuals = centered.T.contiguous(), len(solution.residuals) > 0
        del filled
        is_accurate = torch.zeros_like(mean, dtype=torch.bool)
        indices = np.flatnonzero(is_selected)
        for batch, fits in solver.solve(centered, patterns, indices, with_residuals):
            row_count = len(responses) - batch.missing_rows.shape[1]
            fit = fits.combine_alphas(self._alphas, self._average_alphas, row_count)
            targets, scales = batch.targets, scale[batch.targets]
            is_accurate[targets] = fit.is_accurate[:, None]
            solution.intercept[targets] = mean[targets] + fit.intercept * scales
            solution.alpha[targets] = fit.alpha
            outputs = solution.coefficients, solution.residuals
            for output, values in zip(outputs, (fit.coefficients, fit.residuals), strict=True):
                output.T[targets] = (values * scales[..., None]).to(output)
        return is_accurate.cpu().numpy()[patterns.first_targets]

    def _solve_subset(
        self, responses: Tensor, is_missing: NDArray[np.bool_], with_residuals: bool
    ) -> RidgeSolution:
        """Factorize the measured rows, with their scores on the axes as the features."""
        rows = torch.from_numpy(np.flatnonzero(~is_missing)).to(responses.device)
        cache, key = self._factorizations, is_missing.tobytes()
        if key not in cache:
            # A factorization takes up to 24 bytes per score, and each band has its own cache.
            capacity = memory.get_memory_budget(rows.device) // (96 * self._vectors.numel() + 1)
            if len(cache) >= min(max(capacity, 1), _MAX_CACHED_FACTORIZATIONS):
                cache.popitem()  # The newest: blocks visit recurring patterns in a cycle.
            cache[key] = self._factorize_subset(rows)
        projection, solve = cache[key]
        fit = solve(responses[rows], with_residuals)
        coefficients = projection.compute_feature_weights(fit.coefficients)
        intercept = fit.intercept - projection.mean @ coefficients.double()
        residuals = fit.residuals
        if with_residuals:
            residuals = residuals.new_zeros(responses.shape).index_copy_(0, rows, residuals)
        return RidgeSolution(coefficients, intercept, fit.alpha, residuals)

    def _factorize_subset(self, rows: Tensor) -> tuple[Projection, Solve]:
        design = DesignMatrix(self._axes.scores[rows])
        axes = design.compute_principal_axes(row_weights=self._axes.row_weights[rows])
        axes = replace(axes, left_singular_vectors=axes.left_singular_vectors.to(self._vectors))
        groups = None if self._groups is None else self._groups[rows]
        return axes.projection, self._create_solver(axes, groups)


def _fill_missing_values(responses: Tensor) -> Tensor:
    """Replace NaN with the target's mean, so that a constant target stays exactly constant."""
    is_missing = responses.isnan()
    reference = responses.masked_fill(is_missing, -torch.inf).amax(0).nan_to_num_(0, 0, 0)
    mean = reference + (responses - reference).nanmean(0).nan_to_num_(0, 0, 0)
    return torch.where(is_missing, mean, responses)
