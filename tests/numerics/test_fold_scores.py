"""Held-out scores are computed within folds, so that their expectation is 0 without a signal."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from numerics.fold_scores import correlate_within_folds
from numerics.rsa import compute_rsa_within_folds
from tests.helpers import compute_reference_r


def simulate_folds(fold_sizes, seed):
    """Return predictions with an offset and scale per fold, responses, folds and the expected r."""
    rng = np.random.default_rng(seed)
    folds = rng.permutation(np.repeat(np.arange(len(fold_sizes)), fold_sizes))
    x, y = rng.standard_normal((2, len(folds), 3))
    predicted = x * (1 + folds[:, None]) + 9 * folds[:, None]
    return *map(torch.tensor, (predicted, y, folds)), compute_reference_r(x, y, folds)


@given(st.lists(st.integers(2, 9), min_size=2, max_size=5), st.integers(0, 99))
def test_r_matches_scipy_for_any_offset_and_scale_per_fold(fold_sizes, seed):
    *inputs, expected = simulate_folds(fold_sizes, seed)
    np.testing.assert_allclose(correlate_within_folds(*inputs), expected, atol=1e-9)


def test_rsa_uses_only_pairs_within_a_fold():
    patterns = np.random.default_rng(0).standard_normal((2, 13, 6))
    folds = np.array([0] * 5 + [1] * 7 + [2])
    rho = [
        spearmanr(*(pdist(values[folds == fold], "correlation") for values in patterns)).statistic
        for fold in (0, 1)
    ]
    actual = compute_rsa_within_folds(*torch.tensor(patterns), torch.tensor(folds))
    assert actual == pytest.approx(np.average(rho, weights=[10, 21]))
