from itertools import chain
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr

from numerics import repeats
from numerics.pearson import compute_paired_moments
from numerics.repeats import average_repeats, compute_ceiling_r


def test_chunked_averages_match_nanmean(monkeypatch):
    monkeypatch.setattr(repeats, "CHUNK_ELEMENTS", 40)
    trials = torch.tensor(np.random.default_rng(0).standard_normal((90, 4)))
    trials[::7, 1] = trials[5] = torch.nan
    image_indices = torch.arange(90) % 31 - 1
    averages = average_repeats(trials.__getitem__, image_indices, 30)
    expected = torch.stack([trials[image_indices == index].nanmean(0) for index in range(30)])
    np.testing.assert_allclose(averages.means, expected)
    assert averages.repeats.sum() == (image_indices >= 0).sum() - 1


def test_ceiling_is_the_r_of_the_true_signal():
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((4000, 3)) * [0.3, 1, 3]
    image_indices = np.repeat(np.arange(4000), rng.integers(1, 5, 4000))
    noise = rng.standard_normal((len(image_indices), 3))
    trials = torch.tensor(50 + 1e-3 * (signal[image_indices] + noise))
    averages = average_repeats(trials.__getitem__, torch.tensor(image_indices), 4000)
    np.testing.assert_allclose(averages.ncsnr, [0.3, 1, 3], rtol=0.15)
    ceiling = compute_ceiling_r(averages.ncsnr, averages.noise_share)
    np.testing.assert_allclose(ceiling, pearsonr(signal, averages.means).statistic, atol=0.04)


def test_ncsnr_is_nan_without_repeats():
    trials = torch.tensor(np.random.default_rng(0).standard_normal((30, 3)))
    assert average_repeats(trials.__getitem__, torch.arange(30), 30).ncsnr.isnan().all()


@given(st.integers(0, 10**6), st.sampled_from([1, 4]), st.sampled_from([0, 0.01, 0.4]))
def test_averages_match_pandas_in_any_chunks(seed, max_repeats, missing_fraction):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, max_repeats + 1, 20)
    images = rng.permutation(np.append(np.repeat(np.arange(20), counts), [-1, -1]))
    values = rng.normal(100, 1, (len(images), 7)) + rng.normal(0, 3, (20, 7))[images]
    values[rng.random(values.shape) < missing_fraction] = np.nan
    trials, reads = torch.tensor(values), []

    def read_trials(indices):
        reads.append(indices.tolist())
        return trials[indices]

    with patch.multiple(repeats, CHUNK_ELEMENTS=60, _BLOCK_ELEMENTS=20):
        actual = average_repeats(read_trials, torch.tensor(images), 20)
        means = repeats.compute_means(trials.__getitem__, torch.tensor(images), 20)
    assert all(indices == sorted(indices) for indices in reads)
    assert sorted(chain(*reads)) == np.flatnonzero(images >= 0).tolist()
    table = pd.DataFrame(values[images >= 0], images[images >= 0])
    groups = table.groupby(level=0)
    expected, counts = groups.mean().reindex(range(20)), groups.count().replace(0, np.nan)
    noise_variance = (groups.var() * (counts - 1)).sum() / (counts - 1).sum()
    signal_variance = (expected.var() - (1 / counts).mean() * noise_variance).clip(0)
    trial_counts = np.bincount(table.dropna(how="all").index, minlength=20)
    np.testing.assert_allclose(actual.means, expected)
    np.testing.assert_array_equal(means, actual.means)
    np.testing.assert_array_equal(actual.repeats, trial_counts)
    np.testing.assert_allclose(actual.noise_share, (1 / counts).mean())
    np.testing.assert_allclose(actual.noise_variance, noise_variance)
    np.testing.assert_allclose(actual.ncsnr, np.sqrt(signal_variance / noise_variance))


def test_moments_equal_the_paired_moments():
    values = torch.tensor(np.random.default_rng(0).normal(5, 2, (30, 4)), dtype=torch.float32)
    values[::3, 1] = values[:, 2] = torch.nan
    for rows in (values, values[:1], values[:, :1]):
        expected = compute_paired_moments(rows, rows)
        torch.testing.assert_close(repeats.compute_moments(rows), expected)
