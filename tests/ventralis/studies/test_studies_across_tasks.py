"""The studies on trained encoders, spike models and meaning models, with simulated data."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

import encoders
import ventralis
from datamodules import InputError, SpikeDataModule
from datamodules.simulators import SIMULATORS, Simulation
from tests.browser import open_report
from tests.helpers import create_pixel_model, fit_pixels, read_metrics, run_cli, write_data
from tests.ventralis.studies.helpers import run_study
from ventralis.config import load_config
from ventralis.studies.compare import Compare
from ventralis.studies.edits import Enhance, Words
from ventralis.studies.holdout import Holdout

VIT = {"name": "test_vit", "weights": "untrained", "size_px": 32}
VIT["taps"] = [{"layer": "blocks.0", "pool": "none"}]


def predict_inversion_effects(run_dir, images, inverted_directory):
    inverted_directory.mkdir()
    for path in images.iterdir():
        pixels = ~np.array(Image.open(path).convert("RGB"))
        Image.fromarray(pixels).save(inverted_directory / path.name)
    return run_study(Enhance([run_dir], images, edited=[inverted_directory])).tables["effects.csv"]


def fit_dense_model(root, run_dir, size_px):
    config = load_config("meaning/dense", data={"root": root})
    settings = {**config.model.hparams, "backbones": [{"name": "pixels", "size_px": size_px}]}
    return ventralis.fit(type(config.model)(**settings), config.data, run_dir).run_dir


@pytest.fixture(scope="module")
def spikes(tmp_path_factory):
    root = tmp_path_factory.mktemp("spikes")
    (root / "data").mkdir()
    SIMULATORS["spikes-table"](root / "data", Simulation(images=48, targets=8, subjects=1))
    ventralis.fit(create_pixel_model(), SpikeDataModule(root / "data"), root / "run")
    return root


@pytest.fixture(scope="module")
def meaning(tmp_path_factory):
    root = tmp_path_factory.mktemp("meaning")
    (root / "data").mkdir()
    SIMULATORS["meaning"](root / "data", Simulation(images=20))
    fit_dense_model(root / "data", root / "fine", 32)
    fit_dense_model(root / "data", root / "coarse", 3)
    return root


@pytest.mark.parametrize("trunk", ["frozen", "all"])
def test_enhance_and_holdout_accept_a_trained_encoder(tmp_path, trunk):
    trials, _ = write_data(root := tmp_path / "data")
    phases = [{"epochs": 2, "batch_size": 12, "lr": 0.003, "trunk": trunk}]
    model = encoders.FactorizedEncoder(backbone=VIT, phases=phases, width=16)
    run_dir, inverted = fit_pixels(root, tmp_path / "fit", model).run_dir, tmp_path / "inverted"
    effects = predict_inversion_effects(run_dir, root / "images", inverted)
    before, after = map(encoders.load(run_dir).predict, (root / "images", inverted))
    assert effects["roi"].tolist() == ["all"]
    assert effects["mean_change"][0] == pytest.approx((after - before).mean(axis=None), abs=1e-5)

    labels = trials.drop_duplicates().assign(objects=["cat", "", "", ""] * 15)
    labels.to_csv(root / "images.csv", index=False)
    flags = "--categories", "cat", "--folds=0", "--run_dir", tmp_path / "holdout", "--report=false"
    run_cli("study", "holdout", "-c", run_dir / "config.yaml", *flags)
    scores = pd.read_csv(tmp_path / "holdout" / "holdout.csv")
    assert scores[["n_test", "n_train", "n_targets"]].to_numpy().tolist() == [[7, 45, 5]] * 2
    assert scores["mae"].nunique() == 2


def test_enhance_predicts_the_change_in_mean_firing_rate(spikes, tmp_path):
    images, inverted = spikes / "data" / "images", tmp_path / "inverted"
    effects = predict_inversion_effects(spikes / "run", images, inverted)
    model = encoders.load(spikes / "run")
    change = (model.predict(inverted) - model.predict(images)).mean()
    expected = change.xs("mean", level="window").groupby(model.labels["roi"].to_numpy()).mean()
    actual = effects.set_index("roi")["mean_change"]
    assert actual.to_dict() == pytest.approx(expected.to_dict(), abs=1e-3)


def test_spike_runs_are_compared_by_mean_r_over_windows(spikes, tmp_path):
    ventralis.fit(create_pixel_model(max_axes=1), SpikeDataModule(spikes / "data"), tmp_path)
    result = run_study(Compare([spikes / "run", tmp_path], n_resamples=100))
    table = result.tables["comparison.csv"].set_index("roi")
    for column, run_dir in (("r_a", spikes / "run"), ("r_b", tmp_path)):
        metrics = read_metrics(run_dir)
        expected = {roi: means["mean_r"] for roi, means in metrics["by_roi"].items()}
        expected["all"] = metrics["mean_r"]
        assert table[column].to_dict() == pytest.approx(expected, abs=1e-5)
    assert table.loc["all", "ci_low"] > 0


def test_holdout_uses_the_category_of_spike_trials(spikes):
    trials = pd.read_csv(spikes / "data" / "trials.csv")
    category, config = trials["category"].mode()[0], load_config(spikes / "run" / "config.yaml")
    tables = run_study(Holdout(config.model, config.data, [category], folds=2)).tables
    actual_images = tables["splits.csv"].query("in_category == 1")["image"]
    assert set(actual_images) == set(trials["image"][trials["category"] == category])
    scores = tables["holdout.csv"]
    assert (scores[["mae", "sd", "sd_across_images", "sd_across_folds"]] > 0).all(axis=None)


def test_meaning_runs_are_compared_over_scenes(meaning):
    runs = [meaning / "fine", meaning / "coarse"]
    table = run_study(Compare(runs, n_resamples=5000)).tables["comparison.csv"]
    table = table.set_index("category")
    fine, coarse = (pd.read_csv(run_dir / "scores.csv") for run_dir in runs)
    low, high = stats.ttest_rel(fine["r"], coarse["r"]).confidence_interval()
    actual = table.loc["all"]
    assert (actual.ci_low + actual.ci_high) / 2 == pytest.approx((low + high) / 2)
    # Each scene is training data for the others, for which the variance is inflated.
    factor = 2 - (fine["r"].mean() + coarse["r"].mean()) / 2
    assert actual.ci_high - actual.ci_low == pytest.approx(factor**0.5 * (high - low), rel=0.02)
    by_category = (fine["r"] - coarse["r"]).groupby(fine["category"]).mean()
    assert table["difference"][1:].to_dict() == pytest.approx(by_category.to_dict())


@pytest.mark.browser
def test_report_of_compared_meaning_runs_counts_scenes(meaning, tmp_path):
    run_cli("compare", meaning / "fine", meaning / "coarse", "--run_dir", tmp_path)
    assert "20 scenes" in open_report(tmp_path)


def test_meaning_run_is_rejected_by_edit_studies_and_beside_a_spike_run(meaning, spikes):
    with pytest.raises(InputError, match="is a meaning run"):
        Compare([meaning / "fine", spikes / "run"])
    with pytest.raises(InputError, match="predicts no responses"):
        Words([meaning / "fine"], meaning / "data" / "images")


def test_meaning_runs_with_different_maps_are_not_compared(meaning, tmp_path):
    root = shutil.copytree(meaning / "data", tmp_path / "data")
    np.save(root / "maps" / "scene3.npy", np.load(root / "maps" / "scene3.npy")[::-1])
    with pytest.raises(InputError, match="differ, for scene3"):
        run_study(Compare([meaning / "fine", fit_dense_model(root, tmp_path / "run", 3)]))
