"""Entries and products of `R`, the identity minus ridge's hat matrix, for a grid of alphas."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from numerics.arrays import split_range
from numerics.leave_one_out import compute_ols_one_minus_leverage, compute_residual_factors
from numerics.pattern_fits import get_batch_elements
from numerics.principal_axes import PrincipalAxes
from numerics.products import matmul


@dataclass(frozen=True)
class RowTable:
    """Stored rows of `R`.

    Attributes:
        values: (n_stored, n_alphas, n_rows).
        positions: (n_rows,) index in `values` of each stored row.
    """

    values: Tensor
    positions: Tensor

    def get_rows(self, rows: Tensor, alpha_indices: Tensor) -> Tensor:
        """Look up the result of `ResidualMatrix.compute_rows`."""
        indices = self.positions[rows] * self.values.shape[1] + alpha_indices[:, None]
        return embedding(indices, self.values.flatten(0, 1))

    def get_blocks(self, rows: Tensor) -> Tensor:
        """Look up the result of `ResidualMatrix.compute_blocks`."""
        _, alpha_count, row_count = self.values.shape
        alpha_indices = torch.arange(alpha_count, device=rows.device)[:, None]
        starts = (self.positions[rows][:, None] * alpha_count + alpha_indices) * row_count
        indices = starts[..., None] + rows[:, None, None]
        return self.values.flatten().index_select(0, indices.flatten()).view_as(indices)


class ResidualMatrix:
    """`R = basis @ diag(factors[alpha]) @ basis.T`, plus the same matrix of least squares.

    The second term is set to exactly 0 in interpolated rows and columns, which keeps `R` accurate
    for small alphas.

    Attributes:
        basis: (n_rows, 1 + n_axes) orthonormal columns, of which the first is the intercept's.
        factors: (n_alphas, 1 + n_axes).
        diagonal: (n_alphas, n_rows) `1 - leverage`.
        has_ols_residual: (n_rows,) 0 in interpolated rows, and 1 in the others.
    """

    def __init__(self, axes: PrincipalAxes, alphas: Tensor) -> None:
        vectors, complement = axes.left_singular_vectors, compute_ols_one_minus_leverage(axes)
        intercept_vector = (axes.row_weights / axes.row_weights.sum()).sqrt().to(vectors)
        self.basis = torch.cat([intercept_vector[:, None], vectors], 1)
        self.factors = (
            pad(compute_residual_factors(axes, alphas).T, (1, 0)).to(vectors).contiguous()
        )
        self.diagonal = complement + self.factors @ self.basis.square().T
        self.has_ols_residual = (complement != 0).to(vectors)
        self._interpolated_rows = (complement == 0).nonzero()[:, 0]
        self._is_full_rank = len(self._interpolated_rows) == len(vectors)

    def multiply(self, values: Tensor, components: Tensor, alpha_indices: Tensor) -> Tensor:
        """Return `values @ R` for (n, n_targets, n_rows) values, with one alpha for each of the n.

        `components` is `values @ basis`. The result has the shape of `values`.
        """
        products = self._expand(components, alpha_indices, float(not self._is_full_rank))
        return products.addcmul_(values, self.has_ols_residual)

    def compute_rows(self, rows: Tensor, alpha_indices: Tensor) -> Tensor:
        """Return the (n, m, n_rows) rows with (n, m) indices, with one alpha for each of the n."""
        identity = self.has_ols_residual[rows, None]
        products = self._expand(embedding(rows, self.basis), alpha_indices, identity)
        return products.scatter_(2, rows[..., None], products.gather(2, rows[..., None]) + identity)

    def compute_blocks(self, rows: Tensor) -> Tensor:
        """Return the (n, n_alphas, m, m) diagonal blocks with (n, m) row indices."""
        basis, mask = self.basis[rows], self.has_ols_residual[rows, None]
        ols = (basis.new_ones(rows.shape[1]).diag() - basis @ basis.mT).mul_(mask * mask.mT)
        return torch.stack([(basis * factors) @ basis.mT + ols for factors in self.factors], 1)

    def create_table(self, rows: Tensor) -> RowTable:
        """Compute the rows with (n_stored,) indices for all alphas."""
        (row_count, axis_count), alpha_count = self.basis.shape, len(self.factors)
        indices = torch.arange(len(rows) * alpha_count, device=rows.device)
        values = self.basis.new_empty(len(indices), row_count)
        step = max(axis_count, get_batch_elements(rows.device) // (4 * row_count))
        for chunk in split_range(len(indices), step):
            chunk_rows = rows[indices[chunk] // alpha_count, None]
            values[chunk] = self.compute_rows(chunk_rows, indices[chunk] % alpha_count)[:, 0]
        positions = rows.new_zeros(row_count).index_copy_(0, rows, indices[: len(rows)])
        return RowTable(values.view(len(rows), alpha_count, row_count), positions)

    def _expand(self, components: Tensor, alpha_indices: Tensor, shift: Tensor | float) -> Tensor:
        """Return `components * (factors - shift) @ basis.T`; `shift` is 0 in interpolated rows."""
        factors, rows = embedding(alpha_indices[:, None], self.factors), self._interpolated_rows
        products = matmul((components * (factors - shift)).flatten(0, 1), self.basis.T)
        if len(rows) and not self._is_full_rank:
            products[:, rows] = matmul((components * factors).flatten(0, 1), self.basis[rows].T)
        return torch.unflatten(products, 0, components.shape[:2])
