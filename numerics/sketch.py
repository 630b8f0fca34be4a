"""Approximate leading principal axes of matrices that are too large to factorize exactly."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from numerics.kernels import ImplicitKernel, StoredKernel
from numerics.principal_axes import (
    NO_PROJECTION,
    PrincipalAxes,
    Projection,
    compute_leading_eigenpairs,
)
from numerics.products import compute_gram, matmul
from numerics.rows import sample_rows

# Cholesky QR gives a well-conditioned basis below this ratio of its largest and smallest pivot.
_MAX_PIVOT_RATIO = 1e5
_CHUNK_ROWS = 1024


class Subspace(NamedTuple):
    """A subspace of the features, with the orthonormal basis `inverse(root) @ basis @ rows`.

    `rows` are the centered, scaled training rows.

    Attributes:
        scores: (size, n_rows) coordinates of all rows in that basis.
        basis: (size, n_train).
        root: (size, size) float64, lower triangular.
    """

    scores: Tensor
    basis: Tensor
    root: Tensor


def compute_subspace_axes(
    subspace: Subspace,
    kernel: ImplicitKernel,
    weights: Tensor,
    max_axes: int,
    with_projection: bool,
) -> PrincipalAxes:
    """Factorize the rows with positive (n_rows,) `weights` exactly within `subspace`."""
    (scores, basis, root), train_mask = subspace, weights > 0
    train_weights, dtype = weights[train_mask], kernel.features.dtype
    weighted = scores.index_select(1, kernel.train_rows).mul_(train_weights.sqrt().to(scores))
    gram = compute_gram([weighted.T], len(scores), scores.device, scores.dtype).double()
    mean_energy = weights.sum() * (kernel.mean * kernel.scale).square().sum()
    eigenvalues, vectors = compute_leading_eigenpairs(gram, len(weights), mean_energy, max_axes)
    left_vectors = matmul(weighted.T, (vectors / eigenvalues.sqrt()).to(scores)).to(dtype)
    heldout = matmul(scores.T[~train_mask], vectors.to(scores)).to(dtype)
    projection = NO_PROJECTION
    if with_projection:
        coefficients = matmul(solve_triangular(root.T, vectors, upper=True).T.to(basis), basis)
        projection = Projection(kernel.mean, kernel.convert_to_feature_weights(coefficients).T)
    return PrincipalAxes(projection, eigenvalues, left_vectors, train_weights, heldout)


def estimate_leading_subspace(
    kernel: StoredKernel | ImplicitKernel, weights: Tensor, size: int, trace: Tensor
) -> Subspace | None:
    """Run one step of subspace iteration from `size` seeded training rows.

    Args:
        kernel: Between the training rows and all rows.
        weights: (n_rows,) float64, 0 outside the training rows.
        size: The dimension of the subspace.
        trace: The weighted trace of the kernel before centering, which sets its rounding error.

    Returns:
        None if the kernel is float32, and its rounding error is as large as the last axes.
    """
    train_rows = weights.nonzero()[:, 0]
    indices = sample_rows(len(train_rows), size, weights.device)
    sample = kernel.get_rows(indices).index_select(1, train_rows)
    sqrt_weights = weights[train_rows].sqrt().to(sample)
    basis = _orthonormalize_rows(sample.mul_(sqrt_weights)).mul_(sqrt_weights)
    del sample
    product = kernel.multiply(basis)
    gram = matmul(product.index_select(1, train_rows), basis.T).double()
    resolution = torch.finfo(basis.dtype).eps * trace
    if basis.dtype == torch.float64:
        # The shift turns any directions beyond the kernel's rank into axes without variance.
        gram.diagonal().add_(len(gram) * resolution + torch.finfo(torch.float32).tiny ** 2)
        root = torch.linalg.cholesky(gram)
    else:
        root, error = cholesky_ex(gram)
        if error or not root.diagonal().square().min() > resolution:
            return None
    return Subspace(_solve_lower_triangular(root, product), basis, root)


def _orthonormalize_rows(matrix: Tensor) -> Tensor:
    """Return nearly orthonormal rows whose span includes that of the (n, m) `matrix`."""
    chunks = (chunk.T.double() for chunk in matrix.split(_CHUNK_ROWS, 1))
    root, error = cholesky_ex(compute_gram(chunks, len(matrix), matrix.device))
    if error or not root.diagonal().max() < _MAX_PIVOT_RATIO * root.diagonal().min():
        columns: Tensor = torch.linalg.qr(matrix.T).Q
        return columns.T
    return _solve_lower_triangular(root, matrix)


def _solve_lower_triangular(root: Tensor, matrix: Tensor) -> Tensor:
    # LAPACK's layout is column-major, so the transposed system avoids two transposing copies.
    solution: Tensor = solve_triangular(root.T.to(matrix), matrix.T, upper=True, left=False)
    return solution.T
