"""The Algonauts 2023 challenge score."""

import numpy as np
import pytest
import torch

from numerics.challenge import compute_challenge_score


@pytest.mark.real_data
def test_score_matches_the_organizers_baseline(real_data):
    arrays = np.load(real_data / "algonauts_side/test_noise_ceiling_and_baseline.npz")
    r_squared, ceiling, expected = (
        torch.tensor(np.concatenate([arrays[key] for key in sorted(arrays) if key.endswith(name)]))
        for name in ("_r2", "_ceiling", "_score")
    )
    actual = compute_challenge_score(r_squared.double().sqrt(), ceiling.double())
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert round(float(actual.mean()), 2) == 40.51


def test_score_is_clipped_for_negative_r_and_low_ceilings():
    r, ceiling = torch.tensor([[-0.5, 0.3, 0.9, 0.01, -0.1], [0.5, 0.18, 0.5, 0, 0]])
    np.testing.assert_allclose(compute_challenge_score(r, ceiling), [0, 50, 100, 100, 0], 1e-5)
