"""fit, evaluate and predict on planted signals and on noise."""

import shutil
from collections import Counter
from datetime import timedelta

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import MixedPrecision, TorchCheckpointIO
from PIL import Image
from scipy.stats import pearsonr

import ventralis
from datamodules import ArrayDataModule, InputError, ResponseDataModule
from encoders import FinetuneEncoder, RidgeEncoder
from tests.helpers import (
    PIXEL_BACKBONE,
    PIXEL_MODEL,
    compute_reference_r,
    create_pixel_model,
    fit_pixels,
    read_folds,
    read_matrix,
    read_metrics,
    read_scores,
    save_data,
    write_data,
    write_images,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_data(directory := tmp_path_factory.mktemp("data"))
    return directory


@pytest.fixture(scope="module")
def fitted(root, tmp_path_factory):
    return fit_pixels(root, tmp_path_factory.mktemp("run"))


def create_two_phase_model():
    phase = {"epochs": 2, "batch_size": 16, "lr": 0.01}
    return FinetuneEncoder(PIXEL_BACKBONE | {"taps": ["output"]}, [phase, phase | {"epochs": 3}], 4)


def test_fit_joins_by_name_and_reports_the_mean_over_folds(root, fitted):
    path = fitted.run_dir / "heldout.h5"
    predicted, measured = (read_matrix(path, name) for name in ("prediction", "measured"))
    trials = pd.DataFrame(np.load(root / "responses.npy"), pd.read_csv(root / "trials.csv").image)
    np.testing.assert_allclose(measured, trials.groupby(level=0).mean().loc[measured.index], 1e-5)
    r = compute_reference_r(predicted.astype(float), measured.astype(float), read_folds(path))
    np.testing.assert_allclose(fitted.scores.r, r)
    assert fitted.metrics["mean_r"] == pytest.approx(r.mean())
    assert r.min() > 0.98
    assert fitted.metrics["mean_ceiling_r"] == pytest.approx(1 / np.sqrt(1.005), abs=0.002)
    logged = pd.read_csv(fitted.run_dir / "logs" / "version_0" / "metrics.csv")
    assert logged["heldout/mean_r"].item() == pytest.approx(r.mean())
    assert np.bincount(read_folds(path)).tolist() == [12] * 5


def test_without_run_dir_the_result_equals_the_files_and_nothing_is_written(
    root, fitted, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = ventralis.fit(create_pixel_model(), root)
    ventralis.predict(result.model, root / "images")
    ventralis.fit(create_pixel_model(), root, ensemble=2)
    assert not list(tmp_path.iterdir())
    assert result.metrics == read_metrics(fitted.run_dir)
    expected = read_scores(fitted.run_dir).reset_index()
    assert list(result.scores) == list(expected)
    numbers = result.scores.select_dtypes("number")
    pd.testing.assert_frame_equal(numbers, expected[list(numbers)], check_dtype=False, atol=1e-6)


def test_without_verbose_the_api_prints_and_warns_nothing(root, tmp_path, capfd, caplog, recwarn):
    write_data(tmp_path, n_images=12, seed=3)
    for model in (create_pixel_model(alphas=1.0), create_two_phase_model()):
        ventralis.fit(model, root, verbose=False)
        ventralis.evaluate(model, tmp_path, verbose=False)
        ventralis.predict(model, tmp_path / "images")
    assert ("".join(capfd.readouterr()), caplog.text) == ("", "")
    assert not [warning.message for warning in recwarn if warning.category is UserWarning]


def test_a_config_brings_its_model_ensemble_and_trainer_options(root, tmp_path):
    epochs = {"class_path": "EarlyStopping", "init_args": {"monitor": "heldout/mean_r"}}
    config = {"model": PIXEL_MODEL, "ensemble": {"members": 3}, "trainer": {"callbacks": [epochs]}}
    config["data"] = {"class_path": "ResponseDataModule", "init_args": {"folds": 4}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    result = ventralis.fit(tmp_path / "config.yaml", root)
    assert result.metrics["model"]["members"] == ["RidgeEncoder"] * 3
    assert result.metrics["fold_source"].startswith("4 folds")
    assert result.model.trainer.early_stopping_callback.monitor == "heldout/mean_r"


def test_the_saved_config_repeats_a_fit(root, fitted):
    result = ventralis.fit(fitted.run_dir / "config.yaml", root)
    pd.testing.assert_frame_equal(result.scores, fitted.scores)


@pytest.mark.parametrize(
    ("create_model", "stage_count"), [(create_pixel_model, 1), (create_two_phase_model, 2)]
)
def test_a_fit_builds_one_model_one_datamodule_and_a_trainer_per_stage(
    root, tmp_path, monkeypatch, create_model, stage_count
):
    counts = Counter()

    def count_calls(cls, name):
        original = getattr(cls, name)

        def record(*args, **kwargs):
            counts[f"{cls.__name__}.{name}"] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(cls, name, record)

    model = create_model()
    for cls in (LightningModule, LightningDataModule, Trainer):
        count_calls(cls, "__init__")
    count_calls(ResponseDataModule, "_load")
    count_calls(type(model), "_finalize_fit")
    assert ventralis.fit(model, root, tmp_path).model is model
    assert counts == {
        "LightningDataModule.__init__": 1,
        "ResponseDataModule._load": 1,
        "Trainer.__init__": stage_count,
        f"{type(model).__name__}._finalize_fit": stage_count,
    }


def test_each_stage_runs_its_epochs_with_the_users_callback_and_fresh_early_stopping(root):
    class EpochRecorder(Callback):
        def on_train_epoch_start(self, trainer, model):
            epochs.append((model.stage_index, trainer.current_epoch))

    epochs = []
    ventralis.fit(create_two_phase_model(), root, callbacks=EpochRecorder())
    assert epochs == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]
    epochs.clear()
    stopping = EarlyStopping("val/mean_r", min_delta=10, patience=1, mode="max")
    ventralis.fit(create_two_phase_model(), root, callbacks=[EpochRecorder(), stopping])
    assert epochs == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_an_ensemble_accepts_the_trainer_options_of_its_members(root):
    stopping = EarlyStopping("val/mean_r", min_delta=10, patience=1, mode="max")
    options = {"callbacks": [stopping], "gradient_clip_val": 1.0, "accumulate_grad_batches": 2}
    result = ventralis.fit(create_two_phase_model(), root, ensemble=2, **options)
    assert (result.scores.sd > 0).all()
    with pytest.raises(InputError, match="cannot be fitted again"):
        ventralis.fit(result.model, root)


@pytest.mark.cpu_only
def test_a_gradient_scaler_does_not_affect_a_closed_form_fit(root, fitted):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    result = ventralis.fit(create_pixel_model(), root, plugins=[plugin])
    np.testing.assert_allclose(result.scores.r, fitted.scores.r, atol=1e-6)


def test_changed_attributes_are_used_and_recorded(root, tmp_path):
    model, data = create_pixel_model(), ResponseDataModule(root, root / "images")
    assert len(ventralis.predict(ventralis.fit(model, data).model, data)) == 60
    write_data(tmp_path, n_images=30)
    data.images = tmp_path / "images"
    assert len(ventralis.predict(model, data)) == 30
    ventralis.fit(model, data)
    data.root, data.folds, model.alphas = str(tmp_path), 3, [1e4]
    result = ventralis.fit(model, data, tmp_path / "run")
    assert (result.metrics["n_images"], result.metrics["fold_source"][:7]) == (30, "3 folds")
    assert ventralis.load(result.run_dir).alphas == [1e4]


def test_a_saved_config_keeps_the_seed_and_takes_arrays_again(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8)
    data = ArrayDataModule(images.mean((1, 2)), images=images)
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    expected = ventralis.fit(create_two_phase_model(), data, tmp_path).scores
    monkeypatch.delenv("PL_GLOBAL_SEED")
    assert not ventralis.fit(create_two_phase_model(), data).scores.r.equals(expected.r)
    pd.testing.assert_frame_equal(ventralis.fit(tmp_path / "config.yaml", data).scores, expected)


def test_an_interrupted_model_neither_predicts_nor_trains_on(root):
    class Interrupter(Callback):
        def on_train_batch_end(self, *_):
            raise RuntimeError("interrupted")

    ridge, trained = fit_pixels(root).model, create_two_phase_model()
    for model in (ridge, trained):
        with pytest.raises(RuntimeError, match="interrupted"):
            ventralis.fit(model, root, callbacks=[Interrupter()])
        with pytest.raises(InputError, match="Fit it first"):
            model.predict(root / "images")
    with pytest.raises(InputError, match="weights of an interrupted fit"):
        ventralis.fit(trained, root)
    assert ventralis.fit(ridge, root, barebones=True).scores.r.min() > 0.98


def test_predict_needs_neither_config_nor_training_data(tmp_path):
    write_data(tmp_path / "data")
    fit_pixels(tmp_path / "data", tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    images = tmp_path / "new"
    names, colors = write_images(images / "sub dir", 21, seed=5)
    shutil.copy(images / "sub dir/img1.png", images / "café.PNG")
    for name in ("._x.png", "notes.txt"):
        (images / name).write_text("not an image")
    predicted = ventralis.predict(tmp_path / "run" / "model.ckpt", images, tmp_path / "out")
    assert predicted.shape == (22, 5)
    rows = [f"sub dir/{name}" for name in names]
    np.testing.assert_allclose(predicted.loc[rows], colors[:, :5], atol=0.2)
    np.testing.assert_allclose(predicted.loc["café.PNG"], predicted.loc[rows[0]], 1e-5)
    pd.testing.assert_frame_equal(read_matrix(tmp_path / "out/predictions.h5"), predicted)
    pd.testing.assert_frame_equal(ventralis.load(tmp_path / "run").predict(images), predicted)


def test_paths_pil_images_and_arrays_give_the_same_predictions(root, fitted):
    paths = [root / "images" / f"img{number}.png" for number in (7, 2, 7, 11)]
    expected = ventralis.predict(fitted.model, root / "images").loc[[path.name for path in paths]]
    images = [Image.open(path) for path in paths]
    for source in (paths, images, np.stack(images)):
        np.testing.assert_allclose(ventralis.predict(fitted.model, source), expected, atol=1e-6)
        np.testing.assert_allclose(fitted.model.predict(source), expected, atol=1e-6)


def test_repeated_noise_scores_nothing(tmp_path):
    trials, _ = write_data(tmp_path, n_images=150, n_repeats=3)
    noise = np.random.default_rng(0).standard_normal((150, 400))
    save_data(tmp_path, trials, noise[pd.factorize(trials.image)[0]])
    assert fit_pixels(tmp_path).metrics["mean_r"] < 0.02


def test_copies_of_an_image_stay_in_one_fold(tmp_path):
    trials, _ = write_data(tmp_path, n_repeats=1)
    for name in trials.image:
        shutil.copy(tmp_path / "images" / name, tmp_path / "images" / f"z_{name}")
    noise = np.random.default_rng(0).standard_normal((60, 200))
    save_data(tmp_path, pd.concat([trials, "z_" + trials]), np.vstack([noise, noise]))
    metrics = fit_pixels(tmp_path).metrics
    assert metrics["mean_r"] < 0.02
    assert (metrics["n_images"], metrics["left_out"]["images"]) == (60, {"copy_of_another": 60})


def test_a_folds_predictions_never_depend_on_its_own_rows(tmp_path):
    trials, responses = write_data(tmp_path)
    fit_pixels(tmp_path, tmp_path / "clean")
    with h5py.File(tmp_path / "clean/heldout.h5") as file:
        unchanged, *corrupted = file["image"].asstr()[:][file["fold"][:] == 0]
    rng = np.random.default_rng(0)
    for name in corrupted:
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(tmp_path / "images" / name)
    is_in_fold = trials.image.isin([unchanged, *corrupted])
    responses[is_in_fold] = 1000 * rng.standard_normal((is_in_fold.sum(), 5))
    save_data(tmp_path, trials, responses)
    fit_pixels(tmp_path, tmp_path / "corrupted")
    before, after = (read_matrix(tmp_path / name / "heldout.h5") for name in ("clean", "corrupted"))
    np.testing.assert_allclose(after.loc[unchanged], before.loc[unchanged], atol=1e-5)
    assert not np.allclose(after, before, atol=1)


def test_a_given_split_keeps_the_test_images_out_of_the_fit(tmp_path):
    trials, responses = write_data(tmp_path)
    number = trials.image.str.extract(r"(\d+)")[0].astype(int)
    trials["split"] = np.select([number <= 9, number <= 20], ["test", "val"], "train")
    save_data(tmp_path, trials, responses)
    clean = fit_pixels(tmp_path, tmp_path / "clean")
    scored_images = read_matrix(clean.run_dir / "heldout.h5").index
    assert set(scored_images) == set(trials.image[trials.split == "val"])
    assert clean.metrics["left_out"]["images"] == {"marked_test": 9}
    metrics = ventralis.evaluate(clean.run_dir, tmp_path).metrics
    assert metrics["n_images"] == 9
    assert metrics["mean_r"] > 0.98
    with pytest.raises(InputError, match="trained on all 11 images"):
        ventralis.evaluate(clean.model, tmp_path, stage="validate")

    responses[trials.split == "test"] = 1e4
    save_data(tmp_path, trials, responses)
    corrupted = fit_pixels(tmp_path)
    pd.testing.assert_frame_equal(corrupted.scores, clean.scores)
    predicted = [result.model.predict(tmp_path / "images") for result in (clean, corrupted)]
    pd.testing.assert_frame_equal(*predicted)


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_trained_images_are_known_by_content_and_targets_by_name(root, fitted, tmp_path, stage):
    trials, responses = write_data(tmp_path, n_images=12, seed=3)
    shutil.copy(root / "images" / "img7.png", tmp_path / "images" / "img2.png")
    save_data(tmp_path, trials, responses[:, ::-1])
    (tmp_path / "targets.csv").write_text("target\n4\n3\n2\n1\n0\n")
    metrics = ventralis.evaluate(fitted.run_dir, tmp_path, stage=stage).metrics
    assert (metrics["n_images"], metrics["left_out"]["images"]) == (11, {"trained_on": 1})
    assert metrics["mean_r"] > 0.98


def test_saving_the_model_leaves_the_users_checkpoint_plugin_in_place(root, tmp_path):
    plugin = TorchCheckpointIO()
    result = ventralis.fit(create_pixel_model(), root, tmp_path, plugins=[plugin])
    assert (tmp_path / "model.ckpt").is_file()
    assert result.model.trainer.strategy.checkpoint_io is plugin


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1e-4, 1e4)])
def test_units_of_the_responses_do_not_matter(fitted, tmp_path, scale, offset):
    trials, responses = write_data(tmp_path)
    save_data(tmp_path, trials, responses.astype(float) * scale + offset)
    np.testing.assert_allclose(fit_pixels(tmp_path).scores.r, fitted.scores.r, 1e-6)


def test_subjects_rois_and_unscorable_targets(tmp_path):
    trials, responses = write_data(tmp_path, n_repeats=4)
    trials["subject"] = np.where(np.arange(240) % 2, "001", "NA")
    responses[trials.subject == "NA"] *= -1
    responses[:, 3] = 1.81
    responses[trials.subject == "001", 4] = responses[::9, 0] = np.nan
    save_data(tmp_path, trials, responses)
    (tmp_path / "targets.csv").write_text("target,roi\na,V1\nb,V1; V2\nc,=1+1\nd,V1\ne,\n")
    result = fit_pixels(tmp_path, tmp_path / "run")
    metrics, table = result.metrics, read_scores(result.run_dir)
    assert list(table.index) == [
        f"{subject}/{name}" for subject in ("001", "NA") for name in "abcde"
    ]
    assert metrics["left_out"]["targets"] == {"constant": 2, "missing": 1}
    assert table.r.dropna().min() > 0.97
    assert metrics["mean_r"] == pytest.approx(table.r.mean())
    assert metrics["by_subject"]["NA"]["mean_r"] == pytest.approx(table.r[5:].mean())
    assert metrics["by_roi"]["V1"]["mean_r"] == pytest.approx(table.r.iloc[[0, 1, 5, 6]].mean())
    assert metrics["by_roi"]["V2"]["n_scored"] == 2
    assert (table.roi["001/c"], result.scores.roi[2]) == ("'=1+1", "=1+1")
    predicted = ventralis.load(result.run_dir).predict(tmp_path / "images")
    assert predicted.columns[predicted.isna().any()].tolist() == ["001/e"]
    assert pearsonr(predicted["001/b"], predicted["NA/b"]).statistic < -0.98


def test_many_targets_are_stored_as_factors_and_predict_the_same(tmp_path):
    trials, responses = write_data(tmp_path, n_targets=300)
    many = ventralis.load(fit_pixels(tmp_path, tmp_path / "many").run_dir)
    save_data(tmp_path, trials, responses[:, :3])
    few = fit_pixels(tmp_path).model
    assert [len(model.readouts[0].factors[1]) for model in (many, few)] == [2, 1]
    write_images(tmp_path / "new", 5, seed=9)
    predicted = [model.predict(tmp_path / "new").iloc[:, :3] for model in (many, few)]
    np.testing.assert_allclose(*predicted, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
        {"precision": "64-true"},
        {"max_epochs": 3},
        {"min_epochs": 3, "max_epochs": 5},
        {"limit_train_batches": 1},
        {"max_steps": 2},
        {"max_time": timedelta(microseconds=1)},
        {"fast_dev_run": True},
        {"logger": False},
        {"gradient_clip_val": 1.0, "accumulate_grad_batches": 4},
    ],
    ids=str,
)
@pytest.mark.usefixtures("empty_cache")
def test_trainer_options_and_batch_size_do_not_change_the_numbers(root, fitted, tmp_path, options):
    data = ResponseDataModule(root, batch_size=7)
    result = ventralis.fit(create_pixel_model(), data, tmp_path / "run", **options)
    np.testing.assert_allclose(result.scores.r, fitted.scores.r, atol=1e-6)
    predicted = ventralis.predict(result.run_dir, root / "images", **options)
    np.testing.assert_allclose(predicted, fitted.model.predict(root / "images"), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda root: ventralis.fit("fmri/rigde", root), "no config 'fmri/rigde'.* fmri/ridge,"),
        (lambda root: ventralis.fit(RidgeEncoder, root), "model must be .* of type"),
        (lambda root: ventralis.fit(create_pixel_model(), np.ones(3)), "data must be .* ndarray"),
        (lambda root: ventralis.fit(RidgeEncoder(), root), "no backbones, and the data has no"),
        (lambda root: fit_pixels(root / "absent"), "Check `data.root`"),
        (lambda root: ventralis.fit(create_pixel_model(), root, max_epochs=0), "No batches ran"),
        (lambda root: ventralis.fit(create_pixel_model(), root, devices=0), "devices"),
        (lambda root: ventralis.fit(create_pixel_model(), root, ensemble=0), "at least 1"),
        (lambda root: ventralis.predict(create_pixel_model(), root), "Fit it first"),
        (lambda root: ventralis.predict(fit_pixels(root).model), "no images"),
        (lambda root: ventralis.predict(fit_pixels(root).model, root, output="sd"), "no output"),
        (lambda root: ventralis.fit(create_pixel_model(), root, folds=3), "'folds' is not an arg"),
        (lambda root: create_pixel_model(precision="bf16"), "one of auto, float32, bfloat16"),
        (lambda root: create_pixel_model(arrays="captions"), "must be a list"),
        (lambda root: fit_pixels(root).model.predict(features={"a": [[1]]}), "without feature"),
    ],
)
def test_errors_name_the_cause_and_no_flag(root, call, message):
    with pytest.raises(InputError, match=message) as error:
        call(root)
    assert " --" not in str(error.value)
