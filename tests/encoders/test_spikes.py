"""Spike models against scikit-learn and SciPy."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import pdist
from sklearn.decomposition import TruncatedSVD
from sklearn.linear_model import Ridge

import ventralis
from datamodules import InputError
from encoders import BackboneSpec, TrajectoryEncoder
from encoders.spikes.trajectory import get_layer_taps
from tests.browser import open_report
from tests.helpers import (
    PIXEL_MODEL,
    compute_reference_r,
    create_pixel_model,
    read_scores,
    run_cli,
    run_cli_process,
    write_data,
)
from tests.spikes import (
    CNN,
    PAPER_DATA,
    PIXELS,
    SEW,
    create_prefr_model,
    fit_spikes,
    load_spikes,
    read_arrays,
    simulate_population,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return simulate_population(tmp_path_factory.mktemp("spikes") / "data")


@pytest.fixture(scope="module")
def ridge(root):
    return fit_spikes(root, root.parent / "ridge")


@pytest.fixture(scope="module")
def prefr(root):
    return fit_spikes(root, root.parent / "prefr", create_prefr_model(), **PAPER_DATA)


def read_heldout(result):
    return read_arrays(result.run_dir / "heldout.h5")


def test_scores_follow_their_definitions(root, ridge):
    heldout, scores, metrics = read_heldout(ridge), ridge.scores, ridge.metrics
    predicted, measured, fold = heldout["prediction"], heldout["measured"], heldout["fold"]
    assert predicted.shape == (80, 13, 21)
    assert list(heldout["window_end_ms"]) == list(range(50, 251, 10))
    r = compute_reference_r(predicted[:, 2:], measured[:, 2:], fold)
    window_r = pd.read_csv(ridge.run_dir / "scores_by_window.csv").r.to_numpy().reshape(13, 21)
    np.testing.assert_allclose(window_r[2:], r, atol=1e-5)
    np.testing.assert_allclose(scores.r[2:], r.mean(1), atol=1e-5)
    rates = [heldout[f"mean_rate_{name}"][:, 2:] for name in ("prediction", "measured")]
    np.testing.assert_allclose(scores.mean_rate_r[2:], compute_reference_r(*rates, fold), atol=1e-5)

    categories = pd.read_csv(root / "trials.csv").groupby("image").category.first()
    areas = pd.DataFrame(measured.sum(2)).groupby(categories[heldout["image"]].to_numpy()).mean()
    error = 100 * np.nanmean(np.abs(predicted - measured).sum(2), 0) / areas.max()
    np.testing.assert_allclose(scores.error_percent, error, rtol=1e-4)
    assert list(scores.error_relative_to[1:]) == list(areas.idxmax()[1:])

    assert metrics["left_out"]["targets"] == {"constant": 1}
    assert metrics["mean_r"] == pytest.approx(scores.r.mean())
    assert metrics["by_roi"]["IT"]["error_percent"] == pytest.approx(error[1::3].mean(), rel=1e-4)
    rsa = pd.read_csv(ridge.run_dir / "rsa.csv").set_index("roi").rsa["OFC"]
    pairs = [[pdist(rate[fold == n, ::3], "correlation") for rate in rates] for n in set(fold)]
    expected = np.mean([stats.spearmanr(*pair).statistic for pair in pairs])
    assert rsa == pytest.approx(expected, abs=1e-4)


def test_planted_tuning_is_found_after_its_latency_and_share_time_helps(root, ridge):
    window_scores = pd.read_csv(ridge.run_dir / "scores_by_window.csv")
    is_it = window_scores.target.isin(read_scores(ridge.run_dir).query("roi == 'IT'").index)
    r = window_scores[is_it].groupby("window_end_ms").r.mean()
    assert r[70] < 0.1
    assert r[160] > 0.6
    unshared = fit_spikes(root, model=create_pixel_model(share_time=False))
    assert ridge.metrics["mean_r"] > unshared.metrics["mean_r"] + 0.01
    np.testing.assert_allclose(ridge.scores.mean_rate_r, unshared.scores.mean_rate_r, atol=1e-4)


def test_the_papers_regression_equals_a_scikit_learn_loop(root, prefr):
    data, pipeline = load_spikes(root, **PAPER_DATA), prefr.model.pipeline
    assert prefr.metrics["model"]["layer"] == get_layer_taps(BackboneSpec(**SEW))[1].layer
    steps = pipeline.read_features(data.stimuli, pipeline.features).view(80, 4, -1).double().numpy()
    # Of the last unit
    preceding = data.get_preceding_rates()[0].view(80, -1, 22, 8)[:, -1].double().numpy()
    heldout = read_heldout(prefr)
    predicted, measured = heldout["prediction"][:, -1], heldout["measured"][:, -1]
    control = np.full_like(measured, np.nan)
    for fold in range(8):
        train = heldout["fold"] != fold
        svds = [TruncatedSVD(8, algorithm="arpack").fit(steps[train, n]) for n in range(4)]
        components = np.hstack([svd.transform(steps[:, n]) for n, svd in enumerate(svds)])
        for window in range(21):
            rates, y = preceding[:, window], measured[:, window]
            x = np.hstack([components, rates])
            expected = Ridge(1.0).fit(x[train], y[train]).predict(x[~train])
            np.testing.assert_allclose(predicted[~train, window], expected, atol=0.01)
            control[~train, window] = Ridge(1.0).fit(rates[train], y[train]).predict(rates[~train])
    control_r = compute_reference_r(control, measured, heldout["fold"]).mean()
    assert prefr.scores.preceding_only_r.iloc[-1] == pytest.approx(control_r, abs=1e-5)
    assert prefr.metrics["left_out"]["units"]["not_responsive"] == 1


@pytest.mark.browser
def test_reports_show_the_ceiling_and_untrained_weights(ridge, prefr):
    for result, text in ((ridge, "Split-half ceiling"), (prefr, "untrained weights")):
        run_cli("report", result.run_dir)
        assert text in open_report(result.run_dir)


def test_a_prefr_model_scores_recorded_images_and_rejects_others(root, prefr, tmp_path):
    model = ventralis.load(prefr.run_dir)
    with pytest.raises(InputError, match="never recorded"):
        ventralis.predict(model, root / "images")
    actual = read_heldout(ventralis.evaluate(model, root, tmp_path / "test"))
    assert list(actual["target"]) == list(prefr.scores.target)
    # The checkpoint's predictions equal those of a fit that holds out the same images.
    splits = pd.read_csv(root / "trials.csv").groupby("image").split.first().replace("test", "val")
    splits.to_csv(tmp_path / "splits.csv")
    refit = fit_spikes(
        root, tmp_path / "fit", model.clone_unfitted(), splits=tmp_path / "splits.csv"
    )
    expected = read_heldout(refit)
    units = pd.Index(expected["target"]).get_indexer(actual["target"])
    np.testing.assert_allclose(actual["prediction"], expected["prediction"][:, units], atol=0.02)


def test_a_prefr_model_uses_the_preceding_rates_of_each_evaluated_recording(root, prefr, tmp_path):
    doubled_root = shutil.copytree(root, tmp_path / "data")
    np.save(doubled_root / "responses.npy", 2 * np.load(root / "responses.npy") + 1)
    original = read_heldout(ventralis.evaluate(prefr.model, root, tmp_path / "original"))
    doubled = read_heldout(ventralis.evaluate(prefr.model, doubled_root, tmp_path / "doubled"))
    assert np.abs(doubled["prediction"] - original["prediction"]).mean() > 1


@pytest.mark.parametrize("fixture", ["ridge", "prefr"])
def test_a_folds_spikes_do_not_affect_its_predictions(root, tmp_path, request, fixture):
    def predict_heldout(data_root, name):
        model = request.getfixturevalue(fixture).model.clone_unfitted()
        return read_heldout(fit_spikes(data_root, tmp_path / name, model))

    original = predict_heldout(root, "original")
    perturbed_root, is_fold_0 = shutil.copytree(root, tmp_path / "data"), original["fold"] == 0
    counts, trials = np.load(root / "responses.npy"), pd.read_csv(root / "trials.csv")
    # From 200 ms, which precedes no window
    counts[trials.image.isin(original["image"][is_fold_0]), :, 200:] += 3
    np.save(perturbed_root / "responses.npy", counts)
    actual, expected = (
        predict_heldout(perturbed_root, "perturbed")["prediction"],
        original["prediction"],
    )
    assert not np.allclose(actual[~is_fold_0], expected[~is_fold_0], atol=1)
    np.testing.assert_allclose(actual[is_fold_0], expected[is_fold_0], atol=1e-3)


def test_predictions_of_an_ensemble_keep_the_time_axis(root, tmp_path):
    model = TrajectoryEncoder(PIXELS, layer=1, dimensions=6)
    result = fit_spikes(root, tmp_path / "fit", model, ensemble=2, **PAPER_DATA)
    ventralis.predict(result.run_dir, root / "images", tmp_path / "new", output=None)
    written, unit_count = read_arrays(tmp_path / "new/predictions.h5"), len(result.scores)
    assert written["prediction"].shape == written["sd"].shape == (92, unit_count, 21)
    assert written["mean_rate_prediction"].shape == (92, unit_count)
    assert 20 < written["mean_rate_prediction"].mean() < 100  # Spikes per second
    returned = result.model.predict(root / "images")[written["target"][3]]
    np.testing.assert_allclose(returned[120.0], written["prediction"][:, 3, 7], rtol=1e-4)
    np.testing.assert_allclose(returned["mean"], written["mean_rate_prediction"][:, 3], rtol=1e-4)
    logs = pd.read_csv(next(result.run_dir.rglob("metrics.csv")))
    logged_sd = logs["heldout/mean_sd/roi/IT"].dropna().item()
    assert logged_sd == pytest.approx(result.scores.query("roi == 'IT'").sd.mean())


@pytest.mark.distributed
def test_two_ranks_give_the_same_results(root, ridge, prefr, tmp_path):
    ridge_flags = ["--model", json.dumps(PIXEL_MODEL), "--data=datamodules.SpikeDataModule"]
    prefr_flags = ["-c", "spikes/sew_resnet18", f"--model.backbone={json.dumps(SEW)}"]
    prefr_flags += ["--model.layer=2", "--model.feature_set=Ts", "--model.preceding=true"]
    for flags, run_dir in ((ridge_flags, ridge.run_dir), (prefr_flags, prefr.run_dir)):
        ddp_run_dir = tmp_path / run_dir.name
        run_cli_process("fit", *flags, "--data.root", root, "--run_dir", ddp_run_dir, n_ranks=2)
        pd.testing.assert_frame_equal(read_scores(ddp_run_dir), read_scores(run_dir), atol=1e-4)
    for command, flags, file, run_dir in (
        ("test", ["--data.root", root], "heldout.h5", prefr.run_dir),
        ("predict", ["--images", root / "images"], "predictions.h5", ridge.run_dir),
    ):
        single, ddp = tmp_path / f"{command}_single", tmp_path / f"{command}_ddp"
        run_cli(command, "--ckpt_path", run_dir, *flags, "--run_dir", single)
        flags += ["--ckpt_path", tmp_path / run_dir.name, "--run_dir", ddp]
        run_cli_process(command, *flags, n_ranks=2)
        actual, expected = (read_arrays(path / file)["prediction"] for path in (ddp, single))
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_data_without_time_or_categories_gives_one_value_per_unit(tmp_path):
    write_data(tmp_path)
    model = TrajectoryEncoder(PIXELS, layer=1, dimensions=20)
    result = fit_spikes(tmp_path, tmp_path / "run", model, **PAPER_DATA)
    assert read_heldout(result)["prediction"].shape == (60, 5)
    assert result.metrics["error_relative_to"] is None  # The values have no true zero.
    assert len(result.metrics["left_out"]["selection_tests"]) == 2
    assert result.metrics["mean_r"] > 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preceding": True}, "need a time axis"),
        ({"feature_set": "T2"}, "T2, which does not match 'resnet18'"),
        ({"feature_set": "T5"}, "must be one of CNN, T-avg"),
        ({"layer": 18}, "layers are 1 to 17"),
        ({"alpha": 0}, "`model.alpha` is 0"),
        ({"dimensions": 8, "preceding": True}, "`model.dimensions` is 8"),
    ],
)
def test_invalid_settings_are_named(tmp_path, settings, message):
    write_data(tmp_path, n_images=20)
    with pytest.raises(InputError, match=message):
        fit_spikes(tmp_path, model=TrajectoryEncoder(CNN, **settings))


def test_the_sew_config_names_the_source_of_its_weights(root):
    with pytest.raises(InputError, match=r"figshare\.com"):
        ventralis.fit("spikes/sew_resnet18", root)
