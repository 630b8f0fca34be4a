from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from benchmarks.saliency import compute_pysaliency_scores
from numerics.maps import compute_fixation_density
from numerics.saliency import compute_saliency_scores, compute_semipartial_r, correlate_maps


def simulate_saliency_inputs(seed=0, offset=0):
    """Return a map with many ties, a fixation density, fixations and control fixations."""
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.integers(0, 9, (20, 30)) + offset).float()
    points, controls = (torch.tensor(rng.integers(0, (20, 30), (count, 2))) for count in (25, 60))
    return values, compute_fixation_density((20, 30), points, 2), points, controls


@pytest.mark.skipif(find_spec("pysaliency") is None, reason="pysaliency is not installed")
@pytest.mark.parametrize("offset", [0, 1, -4])
def test_metrics_match_pysaliency(offset):
    inputs = simulate_saliency_inputs(offset=offset)
    expected = compute_pysaliency_scores(*inputs)
    assert compute_saliency_scores(*inputs) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@given(st.integers(0, 999))
def test_auc_matches_scikit_learn_and_omits_nan_pixels(seed):
    values, density, points, controls = simulate_saliency_inputs(seed)
    values[:, :5] = torch.nan
    positives = values[tuple(points[points[:, 1] >= 5].T)]
    samples = torch.cat([positives, values[:, 5:].flatten()])
    expected = roc_auc_score(np.arange(len(samples)) < len(positives), samples)
    scores = compute_saliency_scores(values, density, points, controls)
    assert scores["auc"] == pytest.approx(expected)


def test_constant_map_scores_at_chance():
    values, *fixation_inputs = simulate_saliency_inputs()
    scores = compute_saliency_scores(torch.full_like(values, 2.3), *fixation_inputs)
    assert (scores["nss"], scores["auc"], scores["sauc"]) == (0, 0.5, 0.5)
    assert np.isnan(scores["r"])


def test_semipartial_r_is_the_r_of_the_regression_residual():
    z, unique_signal, noise = np.random.default_rng(0).standard_normal((3, 200))
    x, y = z + unique_signal, z + 0.5 * unique_signal + noise
    residual = x - np.polyval(np.polyfit(z, x, 1), z)
    correlations = (correlate_maps(*map(torch.tensor, pair)) for pair in [(x, y), (z, y), (x, z)])
    assert compute_semipartial_r(*correlations) == pytest.approx(np.corrcoef(residual, y)[0, 1])
