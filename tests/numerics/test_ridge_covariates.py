import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from numerics.ridge_covariates import CovariateRidge


@pytest.mark.parametrize(("feature_count", "covariate_count"), [(5, 3), (60, 8), (0, 3), (5, 0)])
def test_batched_fit_matches_one_fit_per_target(feature_count, covariate_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, feature_count)) + 2
    covariates = rng.normal(1, 1, (40, 7, covariate_count))
    covariates[:, 0] = 0  # A unit without spikes
    y = x.sum(1, keepdims=True) + covariates.sum(2) + rng.standard_normal((40, 7))
    y[:4, 1] = covariates[9, 2, :1] = y[:30, 6] = np.nan
    x, covariates, y = map(torch.tensor, (x, covariates, y))
    fit = CovariateRidge(y, covariates).fit(x, torch.arange(40) < 30, alpha=2.0)
    predicted = fit.predict(x[30:], covariates[30:])
    assert predicted[:, 6].isnan().all()
    for target in range(6):
        columns, response = np.hstack([x, covariates[:, target]]), y[:, target].numpy()
        rows = np.flatnonzero(~np.isnan(columns[:30].sum(1) + response[:30]))
        model = Ridge(2.0).fit(columns[rows], response[rows])
        np.testing.assert_allclose(predicted[:, target], model.predict(columns[30:]), atol=1e-9)
        if covariate_count == 0:
            eigenvalues = np.linalg.svd(columns[rows] - columns[rows].mean(0))[1] ** 2
            degrees_of_freedom = len(rows) - 1 - (eigenvalues / (eigenvalues + 2)).sum()
            error = ((model.predict(columns[rows]) - response[rows]) ** 2).sum()
            assert fit.gcv_error[target] == pytest.approx(error * len(rows) / degrees_of_freedom**2)


@settings(max_examples=8)
@given(st.sampled_from([4, 40]), st.sampled_from([0.05, 0.4]), st.integers(0, 99))
def test_units_may_have_different_rejected_trials(feature_count, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    x, covariates = 100 * rng.random((24, feature_count)), rng.normal(5, 1, (24, 12, 2))
    y = x[:, :1] / 50 + covariates.sum(2) + rng.standard_normal((24, 12))
    y[(rng.random((24, 6)) < missing_fraction).repeat(2, 1)] = np.nan
    is_train = np.arange(24) % 4 > 0
    x, covariates, y, train_mask = map(torch.tensor, (x, covariates, y, is_train))
    predicted = CovariateRidge(y, covariates).fit(x, train_mask, 1.0).predict(x, covariates)
    for target, rows in enumerate(is_train & ~y.isnan().numpy().T):
        columns = np.hstack([x, covariates[:, target]])
        expected = Ridge(1.0).fit(columns[rows], y[rows, target]).predict(columns)
        np.testing.assert_allclose(predicted[:, target], expected, atol=1e-7)


@pytest.mark.parametrize(("target_count", "train_count"), [(0, 4), (3, 0)])
def test_fit_without_targets_or_training_rows(target_count, train_count):
    problem = CovariateRidge(torch.ones(6, target_count), torch.ones(6, target_count, 2))
    fit = problem.fit(torch.eye(6), torch.arange(6) < train_count, 1.0)
    assert fit.weights.shape == (6, target_count)
    assert fit.intercept.isnan().all()
