import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr

from encoders.accumulator import explain_unscored
from encoders.metrics import PearsonPerTarget
from tests.helpers import compute_reference_r
from tests.numerics.test_fold_scores import simulate_folds
from tests.numerics.test_pearson import simulate_correlated_pair


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.sampled_from([1e-12, 1, 1e9]))
def test_r_matches_scipy_for_any_batch_sizes_and_units(batch_sizes, scale):
    batch_sizes = [*batch_sizes, 3, 1]
    x, y = simulate_correlated_pair(sum(batch_sizes))
    x = scale * (x + 1e4 * torch.repeat_interleave(torch.tensor(batch_sizes))[:, None])
    metric = PearsonPerTarget(3)
    for batch in zip(x.split(batch_sizes), y.split(batch_sizes), strict=True):
        metric.update(*batch)
    for _ in range(2):
        np.testing.assert_allclose(metric.compute(), pearsonr(x, y).statistic, atol=1e-10)


def test_update_accepts_target_slices_and_forward_returns_the_batch_r():
    x, y = simulate_correlated_pair()
    metric = PearsonPerTarget(3)
    metric.update(x[:20, :1], y[:20, :1], slice(0, 1))
    metric.update(x[:20, 1:], y[:20, 1:], slice(1, 3))
    np.testing.assert_allclose(metric(x[20:], y[20:]), pearsonr(x[20:], y[20:]).statistic)
    np.testing.assert_allclose(metric.compute(), pearsonr(x, y).statistic)


@pytest.mark.parametrize("fold_sizes", [[2, 2], [9, 2, 5], [4, 4, 3, 7, 2]])
def test_r_is_averaged_over_folds(fold_sizes):
    x, y, folds, expected = simulate_folds(fold_sizes, seed=0)
    metric = PearsonPerTarget(3, len(fold_sizes))
    for row, fold in enumerate(folds.tolist()):
        metric.update(x[row, None], y[row, None], fold=fold)
    np.testing.assert_allclose(metric.compute(), expected, atol=1e-9)


def test_undefined_folds_are_skipped_and_unscored_targets_have_a_reason():
    x, y = torch.tensor(np.random.default_rng(0).standard_normal((2, 12, 5)))
    folds = torch.arange(12) // 4
    y[:4, 0] = 0  # Constant in one fold
    y[:, 1] = x[:, 2] = folds  # Constant in every fold
    y[torch.arange(12) % 4 > 0, 3] = y[:, 4] = torch.nan
    metric = PearsonPerTarget(5, 3)
    for fold in range(3):
        metric.update(x[folds == fold], y[folds == fold], fold=fold)
    expected = compute_reference_r(x[4:, 0].numpy(), y[4:, 0].numpy(), folds[4:].numpy())
    np.testing.assert_allclose(metric.compute(), [expected, *[np.nan] * 4])
    reasons = ["", "constant", "constant_prediction", "too_few_images", "missing"]
    assert list(explain_unscored(metric.moments)) == reasons
