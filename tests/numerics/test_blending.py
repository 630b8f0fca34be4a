"""A corrupted member must not degrade a blend."""

import numpy as np
import pytest
import torch
from scipy.stats import pearsonr

from numerics.blending import blend_predictions, compute_response_range, fit_blend_weights

VALIDATION_COUNT, TEST_START = 8, 80
TEST_ROWS = slice(TEST_START, None)


def simulate_members():
    """Return (280, 200) responses with a ceiling of 0.5, and two equally accurate predictions."""
    torch.manual_seed(0)
    signal, noise, *errors = torch.randn(4, TEST_START + 200, 200)
    return 0.5 * signal + 0.75**0.5 * noise, *(0.4 * (signal + 0.5 * error) for error in errors)


def blend_members(responses, *members):
    predicted = torch.stack(members)
    response_range = compute_response_range(responses, torch.arange(TEST_START))
    validation = predicted[:, :VALIDATION_COUNT]
    validation = response_range.mask_outliers(validation, torch.ones(len(members)))
    residuals = (validation - responses[:VALIDATION_COUNT]) / response_range.sd
    weights, errors = fit_blend_weights(residuals)
    return blend_predictions(response_range.mask_outliers(predicted, errors), weights)


def compute_mean_r(responses, predicted):
    return pearsonr(responses[TEST_ROWS], predicted[TEST_ROWS]).statistic.mean()


def compute_mse(responses, predicted):
    return (predicted - responses)[TEST_ROWS].square().mean()


@pytest.mark.parametrize("scale", [0.3, 4, 1e4, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize(
    "index",
    [np.s_[:], np.s_[::7], np.s_[TEST_START::10], np.s_[TEST_ROWS, :3], np.s_[:, ::2]],
    ids=["all_values", "some_images", "no_validation_image", "some_targets", "half_of_targets"],
)
def test_corrupted_member_has_a_negligible_effect(index, scale):
    responses, accurate, corrupted = simulate_members()
    corrupted[index] = scale * torch.randn_like(corrupted[index])
    blended = blend_members(responses, accurate, corrupted)
    assert compute_mean_r(responses, blended) > compute_mean_r(responses, accurate) - 0.005
    assert compute_mse(responses, blended) < 1.02 * compute_mse(responses, accurate)


@pytest.mark.parametrize("noise_sd", [None, 1, 1e4])
def test_blend_is_as_accurate_as_the_mean_of_the_accurate_members(noise_sd):
    responses, *members = simulate_members()
    expected = compute_mean_r(responses, sum(members) / 2)
    assert expected > compute_mean_r(responses, members[0]) + 0.015
    if noise_sd:
        members.append(noise_sd * torch.randn_like(responses))
    assert compute_mean_r(responses, blend_members(responses, *members)) > expected - 0.003


def test_weights_differ_by_target_with_the_members_errors():
    torch.manual_seed(0)
    weights, _ = fit_blend_weights(torch.randn(2, 200, 2) * (1 + torch.eye(2)[:, None]))
    assert weights[1, 0] > weights[1, 1] + 0.05


def test_inaccurate_member_does_not_mask_a_correct_extreme_prediction():
    torch.manual_seed(0)
    signal = torch.randn(280, 20)
    signal[-1] *= 5
    responses = signal + 0.3 * torch.randn_like(signal)
    blended = blend_members(responses, signal, torch.randn_like(signal))
    np.testing.assert_allclose(blended[-1], signal[-1], atol=0.5)
