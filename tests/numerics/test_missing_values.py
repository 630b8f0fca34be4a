"""Ridge fits with missing responses, compared with refits of each target's measured rows."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import Ridge, RidgeCV
from torch.overrides import TorchFunctionMode

from numerics import fit_ridge, imputation, memory, missing_values, pattern_fits
from numerics.design import DesignMatrix
from numerics.ridge_covariates import CovariateRidge
from numerics.solver import RidgeSolver
from tests.numerics.test_ridge import simulate_regression

ALPHAS = np.array([0.3, 10, 300])
SHAPES = [(24, 3), (30, 22), (24, 40)]


class FunctionCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def remove_values(y, fraction, seed=0, window_count=1):
    """Set values to NaN at random, in the same rows of `window_count` consecutive targets."""
    shape = len(y), y.shape[1] // window_count
    is_missing = np.random.default_rng(seed).random(shape) < fraction
    return np.where(is_missing.repeat(window_count, 1), np.nan, y)


def create_solver(x, average_alphas=True, weights=None, groups=None, device="cpu", target_count=1):
    x, weights, groups, alphas = (
        None if values is None else torch.tensor(values, device=device)
        for values in (x, weights, groups, ALPHAS)
    )
    axes = DesignMatrix(x).compute_principal_axes(row_weights=weights)
    return RidgeSolver(axes, alphas, target_count, average_alphas, groups)


def predict_solution(solver, solution, x_test):
    scores = solver.axes.projection(torch.tensor(x_test).to(solution.intercept))
    return (scores @ solution.coefficients.double() + solution.intercept).cpu()


def refit_without_each_group(x, y, weights, groups, alpha):
    """Return one target's weighted left-out residuals, from the normal equations."""
    columns = np.hstack([x, np.ones((len(x), 1))]) * np.sqrt(weights)[:, None]
    y, residuals = y * np.sqrt(weights), np.zeros(len(x))
    penalty = np.diag([alpha] * x.shape[1] + [0])
    for group in np.unique(groups):
        train = groups != group
        gram = columns[train].T @ columns[train] + penalty
        residuals[~train] = (y - columns @ np.linalg.solve(gram, y[train] @ columns[train]))[~train]
    return residuals


@pytest.fixture
def subset_sizes(monkeypatch):
    """The row counts of the factorizations that are computed for a single pattern."""
    sizes = []
    monkeypatch.setattr(
        missing_values, "DesignMatrix", lambda x: sizes.append(len(x)) or DesignMatrix(x)
    )
    return sizes


@settings(max_examples=12)
@given(
    st.sampled_from(SHAPES),
    st.sampled_from([0.05, 0.2, 0.4]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_solution_matches_refits(shape, fraction, average_alphas, has_groups, seed):
    x, y, x_test = simulate_regression(*shape, 4, seed)
    y, rng = remove_values(y, fraction, seed, window_count=2), np.random.default_rng(seed)
    weights = rng.uniform(0.5, 2, len(x))
    groups = rng.integers(0, 8, len(x)) if has_groups else np.arange(len(x))
    solver = create_solver(x, average_alphas, weights, groups if has_groups else None)
    solution = solver.solve(torch.tensor(y), with_residuals=True)
    predicted = predict_solution(solver, solution, x_test)
    for target, rows in enumerate(~np.isnan(y.T)):
        data = x[rows], y[rows, target], weights[rows]
        residuals = np.stack([refit_without_each_group(*data, groups[rows], a) for a in ALPHAS])
        errors = np.square(residuals).sum(1)
        mixture = errors == errors.min()
        if average_alphas:
            mixture = softmax(-rows.sum() / 2 * np.log(errors))
        expected = [Ridge(alpha).fit(*data).predict(x_test) for alpha in ALPHAS]
        np.testing.assert_allclose(predicted[:, target], mixture @ np.stack(expected), atol=1e-7)
        assert solution.alpha[target] == pytest.approx(np.prod(ALPHAS**mixture))
        assert not solution.residuals[~rows, target].any()
        if has_groups or not average_alphas:
            actual = solution.residuals[rows, target]
            np.testing.assert_allclose(actual, mixture @ residuals, atol=1e-7)


@pytest.mark.parametrize("shape", [(120, 10), (120, 70), (60, 200)])
@pytest.mark.parametrize("fraction", [0.02, 0.1])
def test_float32_fit_matches_scikit_learn(shape, fraction, subset_sizes):
    x, y, x_test = simulate_regression(*shape, 8)
    y = remove_values(y, fraction)
    fit = fit_ridge(x.astype(np.float32), y.astype(np.float32), ALPHAS)
    for target, rows in enumerate(~np.isnan(y.T)):
        expected = RidgeCV(ALPHAS).fit(x[rows], y[rows, target])
        assert fit.alpha[target] == expected.alpha_
        actual = fit.predict(x_test)[:, target]
        np.testing.assert_allclose(actual, expected.predict(x_test), atol=2e-4)
    assert not subset_sizes


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("group_count", [None, 7])
def test_solution_is_invariant_to_blocks_batches_and_methods(shape, group_count, monkeypatch):
    x, y, x_test = simulate_regression(*shape, 12)
    y = np.hstack([remove_values(y[:, :6], 0.1), remove_values(y[:, 6:], 0.3, window_count=3)])
    y[:, 0] = np.nan
    groups = group_count and np.arange(len(x)) % group_count

    def solve(block_size):
        solver = create_solver(x, groups=groups)
        fits = [solver.solve(block, True) for block in torch.tensor(y).split(block_size, 1)]
        outputs = [(predict_solution(solver, f, x_test), f.alpha[None], f.residuals) for f in fits]
        return torch.cat([torch.cat(tensors) for tensors in outputs], 1)

    expected = solve(12)
    torch.testing.assert_close(solve(5), expected, equal_nan=True)
    # The smallest batches, without stored rows of the hat matrix
    monkeypatch.setattr(pattern_fits, "_MIN_BATCH_TARGETS", 2)
    monkeypatch.setattr(pattern_fits, "_BATCH_ELEMENTS", 1)
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: 0)
    torch.testing.assert_close(solve(12), expected, equal_nan=True)
    monkeypatch.setattr(missing_values, "_MIN_SHARED_TARGETS", 0)
    monkeypatch.setattr(missing_values, "_MAX_IMPUTED_FRACTION", 0)
    torch.testing.assert_close(solve(12), expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(90, 8), (60, 100)])
def test_batched_refactorization_pools_rows_like_a_fit_of_the_measured_rows(shape, subset_sizes):
    x, y, x_test = simulate_regression(*shape, 4)
    x[1], y = x[0], remove_values(y, 0.4)
    solver = create_solver(x, target_count=10**6)
    solution = solver.solve(torch.tensor(y), with_residuals=True)
    assert not subset_sizes
    for target, rows in enumerate(~np.isnan(y.T)):
        subset_solver = create_solver(x[rows], target_count=10**6)
        expected = subset_solver.solve(torch.tensor(y[rows, target, None]), with_residuals=True)
        torch.testing.assert_close(solution.residuals[rows, target], expected.residuals[:, 0])
        torch.testing.assert_close(
            predict_solution(solver, solution, x_test)[:, target],
            predict_solution(subset_solver, expected, x_test)[:, 0],
        )


def test_fallback_for_a_missing_duplicate_does_not_depend_on_other_targets():
    x, y, _ = simulate_regression(120, 70, 2)
    x[:, 0], y[:, 1] = np.arange(120) < 2, x[:, 1:].sum(1)
    y[:, 0], y[0] = np.random.default_rng(0).standard_normal(120), np.nan
    axes = DesignMatrix(torch.tensor(x)).compute_principal_axes()
    solver = RidgeSolver(axes, torch.logspace(-4, 4, 9).double(), 10**6, average_alphas=True)
    together, alone = (solver.solve(torch.tensor(y[:, :count])) for count in (2, 1))
    torch.testing.assert_close(together.coefficients[:, :1], alone.coefficients)


@pytest.mark.parametrize("shape", [(150, 60), (80, 200)])
@pytest.mark.parametrize("average_alphas", [False, True])
def test_skipping_alphas_does_not_change_the_solution(shape, average_alphas, monkeypatch):
    x, y, _ = simulate_regression(*shape, 60)
    x[:5] *= 10
    y[3, ::2] += 50
    axes = DesignMatrix(torch.tensor(x)).compute_principal_axes()
    solver = RidgeSolver(axes, torch.logspace(-2, 6, 15).double(), 60, average_alphas)
    responses = torch.tensor(remove_values(y, 0.03))
    actual = solver.solve(responses, with_residuals=True)
    monkeypatch.setattr(imputation, "_BOUND_TOLERANCE", 1e9)
    torch.testing.assert_close(vars(actual), vars(solver.solve(responses, with_residuals=True)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("alpha", [1e-6, 1e-2])
def test_duplicate_and_interpolated_rows_may_be_missing(dtype, alpha):
    x, y, x_test = simulate_regression(20, 30, 4)
    x[1] = x[0]
    y[0, 0] = y[:2, 1] = y[[0, 5], 2] = y[5:7, 3] = np.nan
    predicted = fit_ridge(x.astype(dtype), y, [alpha]).predict(x_test)
    for target, rows in enumerate(~np.isnan(y.T)):
        expected = Ridge(alpha, solver="svd").fit(x[rows], y[rows, target]).predict(x_test)
        np.testing.assert_allclose(predicted[:, target], expected, atol=2e-4)


@pytest.mark.parametrize("missing_count", [1, 12])
def test_incomplete_constant_and_infinite_targets(missing_count):
    x, y, x_test = simulate_regression(30, 10, 2)
    y[:, 0], y[:missing_count] = 1.81, np.nan
    assert (fit_ridge(x, y, ALPHAS).predict(x_test)[:, 0] == 1.81).all()
    y[-1, 1] = np.inf
    with pytest.raises(ValueError, match="responses contains infinite"):
        fit_ridge(x, y, ALPHAS)


def test_blocks_reuse_the_factorizations_of_shared_patterns(subset_sizes):
    x, y, _ = simulate_regression(30, 10, 600)
    y[:2, ::2] = y[:5, 1::2] = np.nan
    solver = create_solver(x, average_alphas=False)
    for _ in range(3):
        solver.solve(torch.tensor(y))
    assert subset_sizes == [28, 25]


@pytest.mark.parametrize("method", ["imputation", "refactorization", "groups", "covariates"])
def test_operation_count_does_not_grow_with_the_pattern_count(method):
    x, y, _ = simulate_regression(40, 12, 40)
    offsets = np.subtract.outer(np.arange(40), np.arange(40)) % 40
    y = torch.tensor(np.where(offsets < (15 if method == "refactorization" else 2), np.nan, y))
    solver = create_solver(x, groups=np.arange(40) % 8 if method == "groups" else None)
    solver.solve(y[:, :1])

    def count_operations(responses):
        with FunctionCounter() as counter:
            if method == "covariates":
                problem = CovariateRidge(responses, responses.nan_to_num().flip(0)[..., None])
                problem.fit(torch.tensor(x), torch.arange(40) < 30, 1.0)
            else:
                solver.solve(responses, with_residuals=True)
        return counter.count

    assert count_operations(y) < 1.1 * count_operations(y[:, :4])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --cuda")
@pytest.mark.parametrize("shape", [(200, 40), (300, 200), (80, 300)])
@pytest.mark.parametrize("has_groups", [False, True])
def test_cuda_solution_matches_the_cpu(shape, has_groups):
    x, y, x_test = simulate_regression(*shape, 30)
    y = remove_values(y, np.repeat([0, 0.02, 0.1, 0.3, 0.6], 2), window_count=3)
    groups, outputs = np.arange(len(x)) % 9 if has_groups else None, []
    for device in ("cpu", "cuda"):
        solver = create_solver(x.astype(np.float32), groups=groups, device=device)
        responses = torch.tensor(y, device=device)
        fit = solver.solve(responses, with_residuals=True)
        covariates = torch.tensor(x[:, :30, None], device=device)
        problem = CovariateRidge(responses, covariates)
        train_mask = torch.arange(len(x), device=device) >= 10
        weights = problem.fit(torch.tensor(x[:, 30:], device=device), train_mask, 1.0).weights
        outputs.append([predict_solution(solver, fit, x_test), fit.residuals.cpu(), weights.cpu()])
    torch.testing.assert_close(*outputs, atol=5e-3, rtol=1e-3)
