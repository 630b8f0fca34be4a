"""Resampled correlations, and the test that is based on them."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from numerics.fold_scores import correlate_within_folds
from numerics.resampling import compute_resampled_r, draw_resample_counts, run_bootstrap_test


@given(st.integers(0, 99), st.sampled_from([1e-6, 1.0, 1e6]))
def test_resampled_r_equals_the_r_of_the_resampled_rows(seed, unit):
    rng = np.random.default_rng(seed)
    predicted, measured = rng.normal(5, 1, (2, 12, 4)) * unit, rng.normal(100, 1, (12, 4)) * unit
    measured[rng.integers(12), 0] = predicted[1, rng.integers(12), 1] = measured[3] = np.nan
    measured[1:, 2] = 0  # Constant in every resample that lacks the first row.
    counts = draw_resample_counts(12, 6, seed)
    folds = torch.stack([torch.zeros(12, dtype=torch.long), torch.arange(12) % 2])
    actual = compute_resampled_r(counts, torch.tensor(predicted), torch.tensor(measured), folds)
    assert (counts.sum(1) == 12).all()
    usable = np.where(np.isnan(predicted).any(0), np.nan, measured)
    for resample, row_counts in enumerate(counts.long()):
        rows = np.repeat(np.arange(12), row_counts)
        with np.errstate(all="ignore"):
            expected = pd.DataFrame(predicted[0, rows]).corrwith(pd.DataFrame(usable[rows]))
        np.testing.assert_allclose(actual[0, resample], expected, atol=1e-8)
        pair = torch.tensor(predicted[1, rows]), torch.tensor(usable[rows])
        expected = correlate_within_folds(*pair, folds[1, rows])
        np.testing.assert_allclose(actual[1, resample], expected, atol=1e-6)


def test_bootstrap_test_of_a_mean_matches_the_t_test():
    values = torch.tensor(np.random.default_rng(0).normal(0.5, 1, (15, 1)))
    test = run_bootstrap_test(draw_resample_counts(15, 20_000, 0) @ values / 15, torch.tensor([15]))
    expected = stats.ttest_1samp(values[:, 0], 0)
    assert float(test.t) == pytest.approx(expected.statistic, rel=0.02)
    interval = float(test.ci_low), float(test.ci_high)
    assert interval == pytest.approx(tuple(expected.confidence_interval()), abs=0.01)


@pytest.mark.parametrize("image_count", [20, 150])
def test_false_positive_rate_and_power_on_simulated_model_pairs(image_count):
    """Each pair has 4 targets with the same errors, which a test across targets would overcount."""
    pair_count, rng = 1000, np.random.default_rng(0)
    signal = rng.standard_normal((image_count, pair_count, 4))
    measured = torch.tensor(signal + rng.standard_normal(signal.shape)).flatten(1)
    errors = rng.standard_normal((2, image_count, pair_count, 1))
    counts = draw_resample_counts(image_count, 300, 0)

    def compute_rejection_rate(error_sds):
        predicted = torch.tensor(signal + errors * np.reshape(error_sds, (2, 1, 1, 1))).flatten(2)
        r = compute_resampled_r(counts, predicted, measured, torch.zeros(2, image_count))
        r = r.unflatten(2, (pair_count, 4)).mean(3)
        test = run_bootstrap_test(r[0] - r[1], torch.full((pair_count,), image_count))
        return float((test.p < 0.05).double().mean())

    assert 0.03 <= compute_rejection_rate([1, 1]) <= 0.07
    assert compute_rejection_rate([1, 2.5]) > (0.9 if image_count > 100 else 0.2)
