"""Kernels and Gram matrices that folds share, compared with factorizations from scratch."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from encoders.distributed import DistributedContext
from numerics import design, kernels, products
from numerics.design import DesignMatrix
from numerics.products import accumulate_gram_panels

ROW_COUNT, TAP_WIDTHS, AXIS_COUNT = 260, [100, 200], 40
TRAIN_MASK = torch.arange(ROW_COUNT) % 5 != 1
WEIGHTS = 1 + torch.arange(ROW_COUNT).double() % 3


@pytest.fixture
def _force_sketch(monkeypatch):
    monkeypatch.setattr(design, "_MAX_EXACT_SIZE", 1)
    monkeypatch.setattr(design, "_MIN_SKETCH_SIZE", 1)


def simulate_features(seed=0, shape=(ROW_COUNT, 300)):
    values = np.random.default_rng(seed).standard_normal(shape) / np.arange(1, shape[1] + 1) ** 0.5
    return torch.tensor(values + 3).float()


def create_design(features, is_stored, tap_widths=TAP_WIDTHS):
    matrix = DesignMatrix(features, tap_widths)
    matrix.precompute_kernels([208] * 7, AXIS_COUNT, 10**9 * is_stored, DistributedContext())
    assert bool(matrix._kernels.stored) == is_stored
    return matrix


def compute_heldout_kernel(axes):
    """Return the products of held-out and training scores, which no choice of signs affects."""
    return (axes.heldout_scores.double() @ axes.scores.T).numpy()


def iterate_subspace(features, tap_widths=TAP_WIDTHS):
    """Return `compute_heldout_kernel` of textbook subspace iteration on the features."""
    x, train, weights = features.double().numpy(), TRAIN_MASK.numpy(), WEIGHTS[TRAIN_MASK].numpy()
    x = x - np.average(x[train], 0, weights)
    if tap_widths:
        taps = np.split(x, np.cumsum(tap_widths)[:-1], 1)
        variances = [np.average(tap[train] ** 2, 0, weights).sum() for tap in taps]
        pairs = zip(taps, variances, strict=True)
        x = np.hstack([tap * (var > 1e-20) / np.sqrt(2 * var + 1e-30) for tap, var in pairs])
    rows = x[train] * np.sqrt(weights)[:, None]
    sample = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:AXIS_COUNT]
    scores = x @ np.linalg.qr(rows.T @ np.linalg.qr(rows @ rows[sample].T).Q).Q
    return scores[~train] @ scores[train].T


def assert_close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.asarray(expected).std())


@pytest.mark.usefixtures("_force_sketch")
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("fault", ["none", "constant tap", "outlier"])
def test_sketch_matches_subspace_iteration_on_the_training_features(is_stored, fault):
    features = simulate_features()
    if fault == "constant tap":
        features[TRAIN_MASK, :100] = 0
    elif fault == "outlier":
        features[1] *= 1e5  # A held-out row
    axes = create_design(features, is_stored).compute_principal_axes(
        TRAIN_MASK, WEIGHTS, AXIS_COUNT
    )
    assert_close(compute_heldout_kernel(axes)[1:], iterate_subspace(features)[1:])
    assert_close(axes.projection(features[~TRAIN_MASK])[1:], axes.heldout_scores[1:])
    vectors = axes.left_singular_vectors
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(AXIS_COUNT), atol=1e-4)


@pytest.mark.usefixtures("_force_sketch")
@pytest.mark.parametrize("is_stored", [False, True])
def test_sketch_keeps_the_axes_that_a_float32_kernel_would_lose(is_stored):
    features = simulate_features()
    features[:, 0] *= 1e4
    matrix = create_design(features, is_stored, None)
    axes = matrix.compute_principal_axes(TRAIN_MASK, WEIGHTS, AXIS_COUNT)
    x = features[TRAIN_MASK].double().numpy()
    covariance = (
        np.cov(x.T, aweights=WEIGHTS[TRAIN_MASK], ddof=0) * WEIGHTS[TRAIN_MASK].sum().item()
    )
    assert len(axes.eigenvalues) == AXIS_COUNT
    np.testing.assert_allclose(axes.eigenvalues[:4], np.linalg.eigvalsh(covariance)[:-5:-1], 0.03)


@pytest.mark.usefixtures("_force_sketch")
@pytest.mark.parametrize("rank", [0, 7])
def test_sketch_of_repeated_rows_has_their_rank(rank):
    features = simulate_features()[torch.arange(ROW_COUNT) % (rank + 1)]
    axes = create_design(features, True).compute_principal_axes(TRAIN_MASK, WEIGHTS, AXIS_COUNT)
    exact = DesignMatrix(features, TAP_WIDTHS).compute_principal_axes(TRAIN_MASK, WEIGHTS)
    assert len(axes.eigenvalues) == rank
    np.testing.assert_allclose(axes.eigenvalues, exact.eigenvalues, 1e-6)


@pytest.mark.usefixtures("_force_sketch")
def test_sketch_ignores_reduced_precision_settings(request):
    features = simulate_features()
    backend = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backend.fp32_precision = "bf16"
    with torch.autocast("cpu", torch.bfloat16):
        matrix = create_design(features, True)
        axes = matrix.compute_principal_axes(TRAIN_MASK, WEIGHTS, AXIS_COUNT)
    assert_close(compute_heldout_kernel(axes), iterate_subspace(features), 1e-5)


@settings(max_examples=12)
@given(st.sampled_from([(4, 8), (30, 50)]), st.sampled_from([1, 1e6]), st.integers(0, 99))
def test_heldout_rows_do_not_affect_a_shared_matrix(tap_widths, heldout_scale, seed):
    features, folds = simulate_features(seed, (50, sum(tap_widths))).double(), torch.arange(50) % 5
    features[folds == 0, : tap_widths[0]] *= heldout_scale
    matrix = DesignMatrix(features, tap_widths)
    for mask in (folds != 1, folds != 0, folds >= 0):
        actual = matrix.compute_principal_axes(mask, WEIGHTS[:50])
        expected = DesignMatrix(features[mask], tap_widths).compute_principal_axes(
            None, WEIGHTS[:50][mask]
        )
        assert_close(actual.scores @ actual.scores.T, expected.scores @ expected.scores.T, 1e-6)


@pytest.mark.parametrize("feature_count", [30, 300])
def test_folds_multiply_each_row_at_most_twice(feature_count, monkeypatch):
    value_counts = []

    def count_values(chunks):
        for chunk in chunks:
            value_counts.append(chunk.numel())
            yield chunk

    def accumulate(panels, chunks):
        accumulate_gram_panels(panels, count_values(chunks))

    monkeypatch.setattr(kernels, "accumulate_gram_panels", accumulate)
    monkeypatch.setattr(products, "accumulate_gram_panels", accumulate)
    features = simulate_features(shape=(100, feature_count))
    matrix = DesignMatrix(features, [10, feature_count - 10])
    for fold in range(6):
        matrix.compute_principal_axes(torch.arange(100) % 5 != fold)
    assert sum(value_counts) == features.numel() * (2 if feature_count == 30 else 1)
