import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from scipy.stats import pearsonr

from numerics import stacking
from numerics.design import DesignMatrix
from numerics.solver import RidgeSolver
from numerics.stacking import minimize_on_simplex, solve_stacked_ridge


@given(st.integers(1, 9), st.integers(0, 999))
def test_simplex_weights_match_scipy(model_count, seed):
    rng = np.random.default_rng(seed)
    residuals = rng.standard_normal((30, 1)) * rng.uniform(1, 3, model_count)
    residuals += rng.standard_normal((30, model_count))
    expected = nnls(np.vstack([residuals, np.full(model_count, 1e6)]), np.r_[np.zeros(30), 1e6])[0]
    actual = minimize_on_simplex(torch.tensor(residuals.T @ residuals)[None])[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_stacking_selects_the_band_that_generates_each_target():
    bands = torch.randn(3, 260, 6, generator=torch.Generator().manual_seed(0))
    responses = bands.sum(2).T + 0.1 * torch.tensor(np.random.default_rng(0).normal(size=(260, 3)))
    responses[:5, 1] = torch.nan
    train_mask, alphas = torch.arange(260) < 200, torch.tensor([0.1, 10, 1e4], dtype=torch.float64)
    band_axes = [DesignMatrix(band).compute_principal_axes(train_mask) for band in bands]
    solvers = [RidgeSolver(axes, alphas, 3, average_alphas=True) for axes in band_axes]
    fit = solve_stacked_ridge(solvers, responses[train_mask])
    np.testing.assert_allclose(fit.band_weights, np.eye(3), atol=0.02)
    predicted = fit.predict([axes.heldout_scores for axes in band_axes])
    np.testing.assert_allclose(predicted, bands.sum(2).T[~train_mask], atol=0.15)


def test_sampled_residuals_stack_as_accurately_as_all_residuals(monkeypatch):
    rng = np.random.default_rng(0)
    bands = rng.standard_t(4, (3, 4000, 20)) + rng.standard_normal((4000, 20))
    signal = np.einsum(
        "bnf,bft,bt->nt", bands, rng.normal(size=(3, 20, 90)), rng.random((3, 90)) ** 4
    )
    signal /= signal.std(0)
    responses = torch.tensor(signal + np.geomspace(0.01, 10, 90) * rng.standard_t(12, signal.shape))
    responses[:9, 1] = torch.nan
    responses[:, 2] = 7
    responses[np.arange(10), np.arange(40, 50)] += 100  # Artifacts
    responses[:, 50:60] = torch.tensor(rng.poisson(np.exp(1.5 * signal[:, 50:60] - 2)))
    train_mask, alphas = torch.arange(4000) < 3000, torch.logspace(-1, 5, 7).double()
    band_axes = [
        DesignMatrix(torch.tensor(x).float()).compute_principal_axes(train_mask) for x in bands
    ]
    solvers = [RidgeSolver(axes, alphas, 90, average_alphas=True) for axes in band_axes]

    def predict_heldout(targets):
        fit = solve_stacked_ridge(solvers, responses[train_mask, targets])
        return fit.predict([axes.heldout_scores for axes in band_axes]).numpy()

    sampled = predict_heldout(slice(None))
    assert (sampled[:, 2] == 7).all()
    np.testing.assert_allclose(predict_heldout(slice(3, None)), sampled[:, 3:], atol=1e-4)
    monkeypatch.setattr(stacking, "_SAMPLE_ROWS", 3000)
    sampled_r, exact_r = (
        pearsonr(predicted[:, 3:], responses[3000:, 3:]).statistic
        for predicted in (sampled, predict_heldout(slice(None)))
    )
    np.testing.assert_allclose(sampled_r[37:57], exact_r[37:57], atol=1e-5)
    assert 1e-5 < np.abs(sampled_r - exact_r).max() < 0.005
    assert sampled_r.mean() == pytest.approx(exact_r.mean(), abs=3e-4)
