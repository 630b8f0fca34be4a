"""`fit_ridge`, `DesignMatrix` and `RidgeSolver`, compared with scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import pearsonr
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from numerics import arrays, design, fit_ridge, products
from numerics.design import DesignMatrix
from numerics.products import compute_gram, matmul
from numerics.solver import RidgeSolver

ALPHAS = np.logspace(-2, 4, 7)
ZERO_ALPHA = torch.zeros(1, dtype=torch.float64)


def simulate_regression(row_count, feature_count, target_count, seed=0):
    """Return training features, training responses, and 20 rows of test features."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count + 20, feature_count))
    x = x * rng.uniform(0.2, 3, feature_count) + 5
    signal = x @ rng.standard_normal((feature_count, target_count)) / np.sqrt(feature_count)
    y = signal + rng.uniform(0.1, 4, target_count) * rng.standard_normal(signal.shape) - 7
    return x[:row_count], y[:row_count], x[row_count:]


def fit_reference(x, y, x_test, alphas=ALPHAS):
    """Return the alphas and predictions of `RidgeCV` on each target's measured rows."""
    fits = [RidgeCV(alphas).fit(x[~np.isnan(column)], column[~np.isnan(column)]) for column in y.T]
    return [fit.alpha_ for fit in fits], np.stack([fit.predict(x_test) for fit in fits], 1)


def force_sketch(monkeypatch, min_size):
    monkeypatch.setattr(design, "_MAX_EXACT_SIZE", 1)
    monkeypatch.setattr(design, "_MIN_SKETCH_SIZE", min_size)


@settings(max_examples=40)
@given(st.integers(4, 40), st.integers(1, 60), st.integers(1, 50), st.integers(0, 99))
def test_fit_matches_scikit_learn_for_any_shape(row_count, feature_count, target_count, seed):
    x, y, x_test = simulate_regression(row_count, feature_count, target_count, seed)
    expected = RidgeCV(ALPHAS, alpha_per_target=True).fit(x, y)
    fit = fit_ridge(x, y, ALPHAS)
    np.testing.assert_allclose(fit.alpha, expected.alpha_)
    predicted = fit.predict(x_test)
    np.testing.assert_allclose(predicted.ravel(), expected.predict(x_test).ravel(), atol=1e-6)
    np.testing.assert_allclose(fit.weights.T.ravel(), expected.coef_.ravel(), atol=1e-6)


@pytest.mark.parametrize("shape", [(200, 30), (60, 300), (50, 49)])
def test_float32_inputs_give_float32_predictions(shape):
    inputs = simulate_regression(*shape, 5)
    x, y, x_test = (torch.tensor(values).float() for values in inputs)
    predicted = fit_ridge(x, y, ALPHAS).predict(x_test)
    assert predicted.dtype == torch.float32
    np.testing.assert_allclose(predicted, fit_reference(*inputs)[1], atol=2e-3)


@pytest.mark.parametrize("shape", [(40, 6), (12, 30)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_alpha_zero_is_minimum_norm_least_squares(shape, dtype):
    x, y, x_test = simulate_regression(*shape, 3)
    x, x_test = (np.hstack([rows, rows[:, :2], np.ones((len(rows), 1))]) for rows in (x, x_test))
    predicted = fit_ridge(x.astype(dtype), y, [0]).predict(x_test)
    np.testing.assert_allclose(predicted, LinearRegression().fit(x, y).predict(x_test), atol=1e-3)


def test_alpha_zero_is_selected_for_noise_free_interpolation():
    x, _, _ = simulate_regression(30, 200, 1)
    assert (fit_ridge(x, x @ x[:5].T, [0, 1e5]).alpha == 0).all()


@settings(max_examples=25)
@given(st.sampled_from([(60, 8), (60, 45), (40, 90)]), st.floats(0.01, 0.5), st.integers(0, 99))
def test_targets_may_have_different_missing_rows(shape, missing_fraction, seed):
    x, y, x_test = simulate_regression(*shape, 6, seed)
    y[:, 1:][np.random.default_rng(seed).random((len(y), 5)) < missing_fraction] = np.nan
    expected_alphas, expected = fit_reference(x, y, x_test)
    fit = fit_ridge(x, y, ALPHAS)
    np.testing.assert_allclose(fit.alpha, expected_alphas)
    np.testing.assert_allclose(fit.predict(x_test), expected, atol=1e-6)


def test_missing_row_with_high_leverage_is_handled_exactly():
    x, y, x_test = simulate_regression(60, 30, 2)
    x[:, 0] = np.arange(60) < 2
    y[0, 0] = y[:2, 1] = np.nan
    predicted = fit_ridge(x.astype(np.float32), y, [1e-6]).predict(x_test)
    _, expected = fit_reference(x, y, x_test, [1e-6])
    np.testing.assert_allclose(predicted[:, 0], expected[:, 0], atol=2e-3)


def test_degenerate_targets_do_not_affect_other_targets():
    x, y, x_test = simulate_regression(30, 5, 4)
    expected = fit_ridge(x, y, ALPHAS).predict(x_test)
    y[:, 1], y[:, 2], y[1:, 3] = np.nan, 1.81, np.nan
    predicted = fit_ridge(x, y, ALPHAS).predict(x_test)
    np.testing.assert_allclose(predicted[:, 0], expected[:, 0])
    assert np.isnan(predicted[:, 1]).all()
    assert (predicted[:, 2] == 1.81).all()
    assert (predicted[:, 3] == y[0, 3]).all()


@pytest.mark.parametrize("feature_count", [3, 50])
def test_constant_features_predict_the_mean(feature_count):
    _, y, _ = simulate_regression(20, 1, 2)
    y[3, 1] = np.nan
    fit = fit_ridge(np.full((20, feature_count), 0.1), y, [0, 1])
    np.testing.assert_allclose(fit.predict(np.ones((1, feature_count)))[0], np.nanmean(y, 0))


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1e-25, 0), (1e-3, 1e5)])
def test_fit_is_invariant_to_response_units(scale, offset):
    x, y, x_test = simulate_regression(80, 10, 20)
    x = x.astype(np.float32)
    original, rescaled = fit_ridge(x, y, ALPHAS), fit_ridge(x, y * scale + offset, ALPHAS)
    assert original.alpha.equal(rescaled.alpha)
    actual = (rescaled.predict(x_test) - offset) / scale
    np.testing.assert_allclose(actual, original.predict(x_test), atol=1e-3)


def test_fit_is_invariant_to_target_block_size(monkeypatch):
    x, y, x_test = simulate_regression(40, 9, 23)
    y[:15, ::2] = np.nan
    expected = fit_ridge(x, y, ALPHAS).predict(x_test)
    monkeypatch.setattr(arrays, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(arrays, "_MIN_BLOCK_TARGETS", 4)
    np.testing.assert_allclose(fit_ridge(x, y, ALPHAS).predict(x_test), expected)


@pytest.mark.parametrize("shape", [(900, 200), (300, 1200), (320, 300)])
@pytest.mark.parametrize("row_sd", [0, 1])
def test_pooled_leave_one_out_is_as_accurate_as_exact(shape, row_sd):
    rng = np.random.default_rng(0)
    train_count, feature_count = shape
    x = rng.standard_t(3, (train_count + 400, feature_count))
    x *= rng.lognormal(0, row_sd, (len(x), 1)) / np.sqrt(np.arange(1, feature_count + 1))
    signal = x @ rng.standard_normal((feature_count, 1000))
    y = signal / signal.std(0) * rng.uniform(0, 2, 1000) + rng.standard_normal(signal.shape)
    pooled = fit_ridge(x[:train_count].astype(np.float32), y[:train_count], ALPHAS)
    exact = RidgeCV(ALPHAS, alpha_per_target=True).fit(x[:train_count], y[:train_count])
    pooled_r, exact_r = (
        pearsonr(fit.predict(x[train_count:]), y[train_count:]).statistic.mean()
        for fit in (pooled, exact)
    )
    assert pooled_r == pytest.approx(exact_r, abs=0.002)


@pytest.mark.parametrize("feature_count", [30, 80])
def test_max_axes_is_principal_component_regression(feature_count):
    x, y, x_test = simulate_regression(50, feature_count, 2)
    expected = make_pipeline(PCA(7, svd_solver="full"), Ridge(3)).fit(x, y).predict(x_test)
    np.testing.assert_allclose(fit_ridge(x, y, [3], max_axes=7).predict(x_test), expected)


@pytest.mark.parametrize("tap_widths", [(4, 14), (30, 50)])
@pytest.mark.parametrize("missing_count", [0, 2, 12])
def test_row_weights_and_tap_scaling_match_a_refit(tap_widths, missing_count):
    x, y, _ = simulate_regression(40, sum(tap_widths), 1)
    x[:, : tap_widths[0]] *= 1000
    weights, train_mask = np.random.default_rng(0).uniform(0.5, 2, 40), np.arange(40) >= 8
    y[8 : 8 + missing_count] = np.nan
    matrix = DesignMatrix(torch.tensor(x), tap_widths)
    axes = matrix.compute_principal_axes(torch.tensor(train_mask), torch.tensor(weights))
    solver = RidgeSolver(axes, torch.tensor([0.7], dtype=torch.float64), 1)
    solution = solver.solve(torch.tensor(y[train_mask]), with_residuals=True)

    def scale_tap(tap):
        variance = np.cov(tap[train_mask].T, aweights=weights[train_mask], ddof=0).trace()
        return tap / np.sqrt(2 * variance)

    scaled = np.hstack([scale_tap(tap) for tap in np.split(x, [tap_widths[0]], axis=1)])

    def refit_rows(rows):
        return Ridge(0.7).fit(scaled[rows], y[rows, 0], sample_weight=weights[rows])

    rows = np.arange(8 + missing_count, 40)
    expected = refit_rows(rows).predict(scaled[:8])
    feature_weights = axes.projection.compute_feature_weights(solution.coefficients)
    for predicted in (
        axes.heldout_scores @ solution.coefficients,
        (torch.tensor(x[:8]) - axes.projection.mean) @ feature_weights,
    ):
        np.testing.assert_allclose((predicted + solution.intercept)[:, 0], expected)
    left_out = np.array([refit_rows(rows[rows != row]).predict(scaled[[row]])[0] for row in rows])
    np.testing.assert_allclose(
        solution.residuals[missing_count:, 0], (y[rows, 0] - left_out) * np.sqrt(weights[rows])
    )


def test_inputs_are_neither_modified_nor_referenced(tmp_path):
    x, y, x_test = simulate_regression(10, 30, 1)
    np.save(tmp_path / "y.npy", y[:, 0])
    fit = fit_ridge(x, np.load(tmp_path / "y.npy", mmap_mode="r"), 1.0)
    expected = Ridge(1.0).fit(x, y[:, 0]).predict(x_test)
    x[:] = 0
    np.testing.assert_allclose(fit.predict(x_test), expected)


@pytest.mark.parametrize(
    ("x", "y", "alphas", "message"),
    [
        (np.eye(4), np.ones(3), [1], "equal row counts"),
        (np.full((4, 2), np.nan), np.ones(4), [1], "features contains NaN"),
        (np.eye(4), [1, 2, np.inf, 3], [1], "responses contains infinite"),
        (np.eye(4), np.ones(4), [-1], "Alphas"),
        (np.eye(4), np.ones(4), [], "Alphas"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(x, y, alphas, message):
    with pytest.raises(ValueError, match=message):
        fit_ridge(x, y, alphas)


@pytest.mark.parametrize("feature_count", [20, 90])
@pytest.mark.parametrize("is_sketched", [False, True])
def test_standardized_components_match_a_scikit_learn_pipeline(
    feature_count, is_sketched, monkeypatch
):
    if is_sketched:  # The sketch is exact if its size is at least the rank.
        force_sketch(monkeypatch, min(feature_count, 50))
    x, y, x_test = simulate_regression(50, feature_count, 2)
    x[:, 0] = x_test[:, 0] = 3
    matrix = DesignMatrix(torch.tensor(np.vstack([x, x_test])), standardise=True)
    axes = matrix.compute_principal_axes(torch.arange(70) < 50, max_axes=6)
    solution = RidgeSolver(axes, ZERO_ALPHA, 2).solve(torch.tensor(y))
    pipeline = make_pipeline(StandardScaler(), PCA(6, svd_solver="full"), LinearRegression())
    for scores in (axes.heldout_scores, axes.projection(torch.tensor(x_test))):
        predicted = scores @ solution.coefficients + solution.intercept
        np.testing.assert_allclose(predicted, pipeline.fit(x, y).predict(x_test), atol=1e-6)


@pytest.mark.parametrize("feature_count", [20, 200])
@pytest.mark.parametrize("is_sketched", [False, True])
def test_standardization_does_not_amplify_a_nearly_constant_feature(
    feature_count, is_sketched, monkeypatch
):
    if is_sketched:
        force_sketch(monkeypatch, 20)
    torch.manual_seed(0)
    latent = torch.randn(100, 3)
    features = latent @ torch.randn(3, feature_count) + 0.3 * torch.randn(100, feature_count)
    features[:80, 0] *= 1e-7
    train_mask = torch.arange(100) < 80

    def predict_heldout(features):
        matrix = DesignMatrix(features, [10, feature_count - 10], standardise=True)
        axes = matrix.compute_principal_axes(train_mask, max_axes=8)
        solution = RidgeSolver(axes, ZERO_ALPHA, 3).solve(latent[train_mask])
        return axes.heldout_scores @ solution.coefficients + solution.intercept

    predicted = predict_heldout(features)
    assert (predicted - latent[~train_mask]).square().mean() < 0.1
    # The variance floor is relative to the tap, so the units of a tap have no effect.
    features[:, :10] *= 1e-4
    np.testing.assert_allclose(predict_heldout(features), predicted, atol=1e-2)


@pytest.mark.parametrize("feature_count", [12, 200])
def test_uncentered_axes_are_a_truncated_svd_of_the_training_rows(feature_count):
    x = np.random.default_rng(0).random((30, feature_count))
    matrix = DesignMatrix(torch.tensor(x), centre=False)
    axes = matrix.compute_principal_axes(torch.arange(30) < 20, max_axes=5)
    expected = TruncatedSVD(5, algorithm="arpack").fit(x[:20]).transform(x)
    actual = torch.cat([axes.scores, axes.heldout_scores])
    np.testing.assert_allclose(actual.abs(), np.abs(expected), atol=1e-9)
    np.testing.assert_allclose(axes.projection(torch.tensor(x)), actual, atol=1e-9)


def test_sketched_axes_are_as_accurate_as_exact_axes(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1200, 2000), np.float32) / np.arange(1, 2001, dtype="f") ** 0.5
    y = x @ rng.standard_normal((2000, 50)) + 4 * rng.standard_normal((1200, 50))

    def compute_test_r():
        predicted = fit_ridge(x[:800], y[:800], ALPHAS, max_axes=200).predict(x[800:])
        return pearsonr(predicted, y[800:]).statistic.mean()

    exact_r = compute_test_r()
    force_sketch(monkeypatch, 1)
    sketched_r = compute_test_r()
    assert sketched_r != exact_r
    assert sketched_r == pytest.approx(exact_r, abs=0.01)


@pytest.mark.parametrize("use_onednn", [False, torch.backends.mkldnn.is_available()])
def test_matmul_matches_float64_for_any_strides(use_onednn, monkeypatch):
    monkeypatch.setattr(products, "_USE_ONEDNN", use_onednn)
    a, b = torch.randn(2, 600, 600, generator=torch.Generator().manual_seed(0))
    for left in (a[:300], a.T[:300], a[::2]):
        for right in (b[:, :200], b.T[:, :200], b[:, ::3], b[:, :1].expand(-1, 200)):
            expected = left.double() @ right.double()
            np.testing.assert_allclose(matmul(left, right), expected, atol=5e-4)
    np.testing.assert_allclose(compute_gram([a], 600, a.device, a.dtype), a.T @ a, atol=2e-3)


def test_gram_matrix_of_chunks_matches_the_full_product():
    x = torch.randn(30, 450, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(compute_gram(x.split(7), 450, x.device), x.T @ x)


@pytest.mark.parametrize("duplicate_row", [1, 5])
def test_float32_group_residuals_match_a_refit_despite_a_duplicate_row(duplicate_row):
    x, y, _ = simulate_regression(57, 90, 3)
    x[duplicate_row], groups = x[0], np.arange(57) // 3
    x = x.astype(np.float32)
    axes, alphas = DesignMatrix(torch.tensor(x)).compute_principal_axes(), ZERO_ALPHA + 1e-4
    solver = RidgeSolver(axes, alphas, 3, groups=torch.tensor(groups))
    actual = solver.solve(torch.tensor(y), with_residuals=True).residuals
    expected = y - cross_val_predict(
        Ridge(1e-4), x.astype(float), y, groups=groups, cv=LeaveOneGroupOut()
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)
