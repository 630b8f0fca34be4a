"""Leave-one-group-out errors of ridge fits, from one factorization and without refitting.

With `H` the hat matrix, a group's left-out residuals are its ordinary residuals multiplied by the
inverse of its diagonal block of `I - H`.
"""

import torch
from torch import Tensor

from numerics.leave_one_out import INTERPOLATION_ULPS, compute_residual_factors
from numerics.principal_axes import PrincipalAxes
from numerics.products import matmul


def split_groups_by_size(groups: Tensor | None) -> list[Tensor]:
    """Return (n_groups, size) rows for each size, or nothing if single rows are left out."""
    if groups is None:
        return []
    _, indices, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = indices.argsort(stable=True)
    # Leaving out the only group would leave no training rows.
    distinct_sizes = sizes.unique().tolist() if len(sizes) > 1 else []
    return [order[sizes[indices[order]] == size].view(-1, size) for size in distinct_sizes]


class LeaveGroupOut:
    """The interface of `LeaveOneOut` for the non-empty result of `split_groups_by_size`."""

    def __init__(self, axes: PrincipalAxes, alphas: Tensor, group_rows: list[Tensor]) -> None:
        self._vectors = vectors = axes.left_singular_vectors
        residual_factors = compute_residual_factors(axes, alphas).T  # (n_alphas, n_axes)
        self._residual_factors = residual_factors.to(vectors.dtype)
        # At full rank, the least-squares residuals are only rounding error.
        self._is_full_rank = vectors.shape[1] == len(vectors) - 1
        intercept_vector = (axes.row_weights / axes.row_weights.sum()).sqrt()
        # Per group size: (n_groups, size) rows, (n_alphas, n_groups, size, size) inverses, and
        # projectors if only some directions have a least-squares residual, as with equal rows.
        self._blocks: list[tuple[Tensor, Tensor, Tensor | None]] = []
        for rows in group_rows:
            size = rows.shape[1]
            scores, intercept = vectors[rows].double(), intercept_vector[rows][..., None]
            ols_block = scores.new_ones(size).diag() - intercept @ intercept.mT - scores @ scores.mT
            values, basis = torch.linalg.eigh(ols_block * (not self._is_full_rank))
            has_residual = values > INTERPOLATION_ULPS * torch.finfo(vectors.dtype).eps
            basis *= has_residual[:, None]
            ols_block = (basis * values[:, None]) @ basis.mT
            blocks = (ols_block + (scores * factors) @ scores.mT for factors in residual_factors)
            inverses = torch.stack([torch.linalg.inv_ex(block).inverse for block in blocks])
            if self._is_full_rank or has_residual.all():
                self._blocks.append((rows, inverses.to(vectors), None))
            else:  # Small alphas would amplify float32's rounding error in the other directions.
                self._blocks.append((rows, inverses, basis @ basis.mT))
        self._cache: tuple[Tensor, Tensor] | None = None

    def compute_errors(self, responses: Tensor, components: Tensor) -> Tensor:
        """Return (n_alphas, n_targets) float64 sums of squared left-out residuals."""
        self._cache = responses, self._compute_residuals_per_alpha(responses, components)
        return self._cache[1].square().sum(1).double()

    def compute_residuals(
        self, responses: Tensor, components: Tensor, alpha_weights: Tensor, rows: Tensor | slice
    ) -> Tensor:
        """Return the (n, n_targets) residuals of `rows`, for (n_alphas, n_targets) weights."""
        cache, self._cache = self._cache, None
        if cache is None or cache[0] is not responses:
            cache = responses, self._compute_residuals_per_alpha(responses, components)
        return cache[1][:, rows].nan_to_num_(0, 0, 0).mul_(alpha_weights[:, None]).sum(0)

    def _compute_residuals_per_alpha(self, responses: Tensor, components: Tensor) -> Tensor:
        """Return (n_alphas, n_rows, n_targets) left-out residuals."""
        unfitted = (factors[:, None] * components for factors in self._residual_factors)
        residuals = torch.stack([matmul(self._vectors, values) for values in unfitted])
        ols_residuals = (
            None if self._is_full_rank else responses - matmul(self._vectors, components)
        )
        for rows, inverses, projector in self._blocks:
            values = residuals[:, rows].to(inverses)
            if ols_residuals is not None:
                ols = ols_residuals[rows].to(inverses)
                values += ols if projector is None else projector @ ols
            residuals[:, rows] = (inverses @ values).to(residuals)
        return residuals
