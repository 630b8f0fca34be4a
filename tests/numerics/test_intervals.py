import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numerics.intervals import calibrate_intervals, compute_conformal_half_width


def test_conformal_coverage_is_90_percent_for_heavy_tailed_noise():
    calibration, errors = torch.tensor(np.random.default_rng(0).standard_t(2, (2, 29, 4000)))
    calibration[19:, :2000] = calibration[8:, 0] = torch.nan
    half_width = compute_conformal_half_width(calibration)
    assert half_width.isnan().nonzero().tolist() == [[0]]
    assert (errors.abs() <= half_width).float().mean() == pytest.approx(0.9, abs=0.005)


def test_coverage_holds_for_each_repeat_count():
    repeat_counts = torch.tensor([1.0, 10.0]).repeat(200)[:, None]
    sd = (0.3**2 + 1 / repeat_counts).sqrt()
    calibration, errors = torch.tensor(np.random.default_rng(0).standard_normal((2, 400, 200))) * sd
    inverse_repeats = (1 / repeat_counts.double()).expand(-1, 200)
    intervals = calibrate_intervals(calibration, inverse_repeats, noise_variance=torch.ones(200))
    is_covered = errors.abs() <= intervals.get_half_width(inverse_repeats)
    coverage = [float(is_covered[start::2].double().mean()) for start in (0, 1)]
    assert coverage == pytest.approx([0.9, 0.9], abs=0.015)


@given(st.integers(0, 60))
def test_the_half_width_is_the_conformal_order_statistic(row_count):
    rng = np.random.default_rng(row_count)
    residuals = rng.integers(-9, 9, (row_count, 6)).astype(float)
    residuals[:2, 0] = -np.inf
    residuals[rng.random(residuals.shape) < np.linspace(0, 1, 6)] = np.nan
    expected = []
    for column in residuals.T:
        errors = np.sort(np.abs(column[~np.isnan(column)]))
        expected.append([*errors, np.nan][-(-9 * (len(errors) + 1) // 10) - 1])
    np.testing.assert_array_equal(compute_conformal_half_width(torch.tensor(residuals)), expected)
