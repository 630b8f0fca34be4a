"""Device handling that can be checked without a GPU; see also `test_cuda.py`."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from numerics import fit_ridge
from numerics.design import DesignMatrix
from numerics.pearson import compute_pearson_r
from numerics.ridge_covariates import CovariateRidge
from numerics.ridge_groups import fit_leave_group_out
from numerics.rsa import compare_rdms, compute_rdm
from numerics.scan import run_selective_scan
from numerics.solver import RidgeSolver
from numerics.stacking import solve_stacked_ridge
from numerics.time_courses import compute_time_course_rotation, rotate_unit_columns

torch.manual_seed(0)
X, WIDE, Y = torch.randn(60, 30), torch.randn(60, 90), torch.randn(60, 12)
Y_WITH_NANS = Y.clone()
Y_WITH_NANS[0, 0] = Y_WITH_NANS[:30, 1] = torch.nan
ALPHAS, TRAIN, GROUPS = (
    torch.tensor([0.1, 10.0]).double(),
    torch.arange(60) < 50,
    torch.arange(60) % 5,
)
SCAN_INPUTS = [torch.rand(shape) for shape in [(9, 2, 4, 3)] * 2 + [(4, 1, 3)] + [(9, 2, 4, 1)] * 2]


def fit_stack(responses):
    designs = DesignMatrix(X, [10, 20]), DesignMatrix(WIDE, standardise=True)
    solvers = [RidgeSolver(design.compute_principal_axes(), ALPHAS, 12, True) for design in designs]
    return solve_stacked_ridge(solvers, responses).intercept


OPERATIONS = {
    "ridge": lambda: fit_ridge(X, Y_WITH_NANS, ALPHAS).predict(X),
    "kernel ridge": lambda: fit_ridge(WIDE, Y_WITH_NANS, ALPHAS).predict(WIDE),
    "stack": lambda: fit_stack(Y_WITH_NANS),
    "extras": lambda: (
        CovariateRidge(Y_WITH_NANS, X[:, :24].view(60, 12, 2)).fit(X, TRAIN, 1.0).weights
    ),
    "groups": lambda: fit_leave_group_out(X, Y, GROUPS, ALPHAS).predict(X),
    "time courses": lambda: rotate_unit_columns(
        Y_WITH_NANS, compute_time_course_rotation(Y_WITH_NANS.view(60, 3, 4), 3)
    ),
    "pearson": lambda: compute_pearson_r(Y, Y_WITH_NANS),
    "rsa": lambda: compare_rdms(compute_rdm(X), compute_rdm(Y_WITH_NANS)),
    "scan": lambda: run_selective_scan(*SCAN_INPUTS),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_new_tensors_follow_their_inputs_and_not_the_default_device(name):
    expected = OPERATIONS[name]()
    with torch.device("meta"):
        actual = OPERATIONS[name]()
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(
    "solve", [lambda y: fit_ridge(X, y, ALPHAS), lambda y: compute_pearson_r(y, y)]
)
def test_device_synchronizations_do_not_grow_with_the_target_count(solve):
    def count_synchronizations(target_count):
        responses = torch.randn(60, target_count)
        with profile(activities=[ProfilerActivity.CPU]) as events:
            solve(responses)
        names = ("aten::_local_scalar_dense", "aten::nonzero")
        return sum(event.count for event in events.key_averages() if event.key in names)

    assert count_synchronizations(5000) == count_synchronizations(10) < 100


def test_gram_matrices_stay_float64_under_autocast():
    expected = DesignMatrix(X).compute_principal_axes().eigenvalues
    with torch.autocast("cpu", torch.bfloat16):
        assert DesignMatrix(X).compute_principal_axes().eigenvalues.equal(expected)
