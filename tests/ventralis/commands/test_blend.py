"""The `blend` command."""

import numpy as np
import pytest
from lightning import seed_everything
from PIL import Image

import ventralis
from datamodules import ResponseDataModule
from encoders import FactorizedEncoder, RidgeEncoder
from tests.helpers import (
    fit_pixels,
    read_matrix,
    read_metrics,
    read_scores,
    run_cli,
    run_cli_expecting_error,
    save_data,
    write_data,
)
from tests.ventralis.test_ensembles import TRAINED_SETTINGS


def create_ridge_model(size_px, tap, **settings):
    backbone = {"name": "pixels", "size_px": size_px, "taps": [{"layer": "output", **tap}]}
    return RidgeEncoder([backbone], **settings)


def fit_and_blend(root, directory):
    """Write the runs `red` (one color channel), `trained` and `blend` to `directory`."""
    fit_pixels(root, directory / "red", create_ridge_model(2, {"channels": 1}))
    seed_everything(0, verbose=False)
    fit_pixels(root, directory / "trained", FactorizedEncoder(**TRAINED_SETTINGS))
    members = directory / "red", directory / "trained"
    run_cli("blend", *members, "--run_dir", directory / "blend", "--report=false")
    return read_scores(directory / "blend")


def write_blend_data(root):
    return write_data(root, n_images=200, n_targets=6, noise_sd=0.3)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("blend")
    write_blend_data(directory / "data")
    fit_and_blend(directory / "data", directory)
    return directory


def test_blend_favors_the_more_accurate_run(directory):
    scores, predicted = (
        read_scores(directory / "blend"),
        read_matrix(directory / "blend/heldout.h5"),
    )
    assert scores.share_1_red.max() < 0.05  # The red channel predicts two of the six targets.
    assert scores.r.mean() > read_metrics(directory / "trained")["mean_r"] - 0.005
    red, trained = (read_matrix(directory / name / "heldout.h5") for name in ("red", "trained"))
    assert list(predicted.index) == list(trained.index)
    expected = red.loc[predicted.index] * scores.share_1_red + trained * scores.share_2_trained
    np.testing.assert_allclose(predicted, expected, atol=1e-5)


def test_blend_predicts_the_weighted_mean_of_its_members(directory, tmp_path):
    scores, images = read_scores(directory / "blend"), directory / "data/images"
    red, trained = (ventralis.predict(directory / name, images) for name in ("red", "trained"))
    ventralis.predict(directory / "blend", images, tmp_path)
    expected = red * scores.share_1_red + trained * scores.share_2_trained
    np.testing.assert_allclose(read_matrix(tmp_path / "predictions.h5"), expected, atol=1e-5)


def test_weights_are_independent_of_the_reported_responses(directory, tmp_path):
    trials, responses = write_blend_data(tmp_path / "data")
    responses[trials.image.isin(read_matrix(directory / "blend/heldout.h5").index)] *= -5
    save_data(tmp_path / "data", trials, responses)
    scores = fit_and_blend(tmp_path / "data", tmp_path)
    assert scores.share_1_red.equals(read_scores(directory / "blend").share_1_red)


def test_incompatible_runs_are_rejected(directory, tmp_path):
    trials, responses = write_blend_data(tmp_path / "data")
    responses[trials.image.isin(read_matrix(directory / "blend/heldout.h5").index)] *= -5
    save_data(tmp_path / "data", trials, responses)
    fit_pixels(tmp_path / "data", tmp_path / "other_data")
    fit_pixels(directory / "data", tmp_path / "other_seed", seed=1)
    ventralis.predict(directory / "red", directory / "data/images", tmp_path / "prediction")
    for name, message in {
        "other_data": "same data",
        "other_seed": "folds and seed",
        "prediction": "is not the directory of a finished fit",
    }.items():
        args = directory / "red", tmp_path / name, "--run_dir", tmp_path / "blend"
        assert message in run_cli_expecting_error("blend", *args)


def set_corner_color(path, green_and_blue, side_px):
    """Clear green and blue in the lower right quadrant, except in its last `side_px` pixels."""
    pixels = np.array(Image.open(path))
    pixels[4:, 4:, 1:] = 0
    pixels[-side_px:, -side_px:, 1:] = green_and_blue
    Image.fromarray(pixels).save(path)


def test_blend_and_its_checkpoint_mask_a_member_that_diverges_on_one_image(tmp_path):
    """Two features are nearly constant, so least squares diverges on an image where they vary."""
    root = tmp_path / "data"
    trials, responses = write_data(root, n_images=100, n_targets=6, noise_sd=0.5)
    trials["subject"] = np.where(trials.image.duplicated(), "a", "b")
    responses[trials.subject == "b"] = 1e-3 * responses[trials.subject == "b"] + 1
    save_data(root, trials, responses)
    data = ResponseDataModule(root)
    data.setup("fit")
    for row, name in enumerate(data.names):
        set_corner_color(root / "images" / name, (row % 2, row // 2 % 2), side_px=1)
    outlier = data.names[int((data.split.fold == 0).nonzero()[0])]
    outlier_path = root / "images" / outlier
    set_corner_color(outlier_path, (0, 255), side_px=4)

    ridge, ols, blend = tmp_path / "ridge", tmp_path / "ols", tmp_path / "blend"
    fit_pixels(root, ridge, create_ridge_model(8, {"pool": 2}))
    fit_pixels(root, ols, create_ridge_model(8, {"pool": 2}, alphas=[0]))
    run_cli("blend", ridge, ols, "--run_dir", blend, "--report=false")
    assert read_scores(blend).share_2_ols.min() > 0.1
    assert read_metrics(blend)["mean_r"] > 0.8
    runs = blend, ridge, ols
    heldout = [read_matrix(run / "heldout.h5").loc[outlier].to_numpy() for run in runs]
    set_corner_color(outlier_path, (255, 0), side_px=4)
    predicted = [ventralis.load(run).predict(outlier_path).to_numpy() for run in runs]
    for actual, expected, diverged in (heldout, predicted):
        assert abs(diverged).max() > 100
        np.testing.assert_allclose(actual, expected, atol=1e-6)
