"""Calibration of a whole fit's held-out r and prediction intervals."""

import h5py
import numpy as np
import pytest
from scipy.stats import norm, pearsonr

import ventralis
from datamodules import InputError
from tests.helpers import (
    compute_reference_r,
    create_pixel_model,
    fit_pixels,
    read_folds,
    read_matrix,
    save_data,
    write_data,
)

NOISE_SD = 1.0
# With 48 validation images, conformal intervals cover 45/49 of new responses on average.
EXPECTED_COVERAGE = 45 / 49


@pytest.mark.parametrize(("alphas", "fold_count"), [(None, 5), ([10000], 5), (None, 10)])
def test_noise_scores_zero_although_pooled_r_is_negative(alphas, fold_count, tmp_path):
    trials, _ = write_data(tmp_path, n_images=100, n_repeats=1)
    save_data(tmp_path, trials, np.random.default_rng(0).standard_normal((100, 2000)))
    model = create_pixel_model(alphas=alphas)
    result = fit_pixels(tmp_path, tmp_path / "run", model, folds=fold_count)
    path = result.run_dir / "heldout.h5"
    predicted, measured = read_matrix(path), read_matrix(path, "measured")
    expected = compute_reference_r(predicted.values, measured.values, read_folds(path).values)
    np.testing.assert_allclose(result.scores["r"], expected, atol=1e-6)
    assert abs(result.metrics["mean_r"]) < 0.01
    assert pearsonr(predicted, measured).statistic.mean() < -0.08


def test_folds_of_one_image_are_rejected(tmp_path):
    write_data(tmp_path, n_images=12)
    with pytest.raises(InputError, match="Each of the 12 folds has one image"):
        fit_pixels(tmp_path, folds=12)
    assert np.isfinite(fit_pixels(tmp_path).metrics["mean_r"])


@pytest.mark.parametrize(("train_repeats", "test_repeat_counts"), [(3, [1, 8]), (1, [4])])
def test_coverage_holds_for_a_different_repeat_count(train_repeats, test_repeat_counts, tmp_path):
    options = {"n_targets": 100, "noise_sd": NOISE_SD}
    write_data(tmp_path / "train", n_images=600, n_repeats=train_repeats, **options)
    fit = fit_pixels(tmp_path / "train", tmp_path / "fit")
    for repeat_count in test_repeat_counts:
        root = tmp_path / f"test{repeat_count}"
        write_data(root, n_images=150, n_repeats=repeat_count, seed=7, **options)
        evaluation = ventralis.evaluate(fit.run_dir, root, tmp_path / f"evaluation{repeat_count}")
        assert evaluation.metrics["coverage_90"] == pytest.approx(EXPECTED_COVERAGE, abs=0.025)
        path = evaluation.run_dir / "heldout.h5"
        errors = (read_matrix(path) - read_matrix(path, "measured")).abs().to_numpy()
        coverage = (errors <= evaluation.scores["half_width_90"].to_numpy()).mean(0)
        np.testing.assert_allclose(evaluation.scores["coverage_90"], coverage)

    ventralis.predict(fit.run_dir, root / "images", tmp_path / "prediction")
    with h5py.File(tmp_path / "prediction/predictions.h5") as file:
        np.testing.assert_allclose(file["calibration_repeats"][:], train_repeats)
        np.testing.assert_allclose(file["half_width_90"][:], fit.scores["half_width_90"])
        expected = norm.ppf((1 + EXPECTED_COVERAGE) / 2) * NOISE_SD
        assert file["half_width_90_one_trial"][:].mean() == pytest.approx(expected, rel=0.08)


def test_saved_intervals_cover_new_responses(tmp_path):
    for name, seed in (("train", 0), ("test", 5)):
        write_data(tmp_path / name, n_images=400, n_targets=120, noise_sd=NOISE_SD, seed=seed)
    run_dir = fit_pixels(tmp_path / "train", tmp_path / "fit").run_dir
    evaluation = ventralis.evaluate(run_dir, tmp_path / "test", tmp_path / "evaluation")
    ventralis.predict(run_dir, tmp_path / "test/images", tmp_path / "prediction")
    path = tmp_path / "prediction/predictions.h5"
    errors = read_matrix(path) - read_matrix(evaluation.run_dir / "heldout.h5", "measured")
    with h5py.File(path) as file:
        coverage = (errors.abs() <= file["half_width_90"][:]).values.mean()
    assert 0.88 < coverage < 0.93
    assert evaluation.metrics["coverage_90"] == pytest.approx(coverage, abs=1e-3)
