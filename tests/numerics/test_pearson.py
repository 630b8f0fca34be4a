import numpy as np
import pytest
import torch
from scipy.stats import pearsonr

from numerics.pearson import compute_pearson_r


def simulate_correlated_pair(row_count=30, target_count=3):
    shape = 2, row_count, target_count
    x, noise = torch.tensor(np.random.default_rng(0).standard_normal(shape))
    return x, x + noise


def test_missing_values_are_dropped_pairwise():
    x, y = simulate_correlated_pair()
    x[2, 0] = y[7, 0] = y[:, 1] = torch.nan
    r, complete_rows = compute_pearson_r(x, y), [row for row in range(30) if row not in (2, 7)]
    assert r[0] == pytest.approx(pearsonr(x[complete_rows, 0], y[complete_rows, 0]).statistic)
    assert r[1].isnan()
    assert r[2] == pytest.approx(pearsonr(x[:, 2], y[:, 2]).statistic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_r_is_nan_for_constant_columns_and_for_two_rows(dtype):
    x, y = (values.to(dtype) for values in simulate_correlated_pair(31))
    y[:, 0], y[:, 1], x[:, 2] = 1.81, 0, 0.3
    assert compute_pearson_r(x, y).isnan().all()
    assert compute_pearson_r(*simulate_correlated_pair(2)).isnan().all()
