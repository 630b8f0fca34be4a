"""Session offsets neither count as signal nor mask it."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer

import ventralis
from datamodules import InputError, ResponseDataModule, SpikeDataModule
from datamodules.recording import SubjectTrials, Trials
from datamodules.spikes.settings import Windows
from encoders import BackboneSpec, Blend, FinetuneEncoder, Tap, TrajectoryEncoder
from numerics.session_offsets import compute_session_moments
from tests.helpers import (
    build_fit_args,
    create_pixel_model,
    fit_pixels,
    read_matrix,
    read_scores,
    run_cli,
    run_cli_process,
    save_data,
    write_data,
    write_images,
)
from ventralis.studies.base import StudyContext
from ventralis.studies.compare import Compare
from ventralis.studies.layers import Layers

BACKBONE = BackboneSpec("pixels", size_px=8, taps=[Tap("output", pool=2)])
SHORT_WINDOWS = Windows(last_end_ms=100, step_ms=50, mean_start_ms=0, mean_end_ms=100)


def create_trained_model():
    # One negligible step, so that early stopping on the validation images has no effect.
    phase = {"epochs": 1, "batch_size": 64, "lr": 1e-9, "ridge_start": True}
    return FinetuneEncoder(BACKBONE, phases=[phase])


def create_trajectory_model():
    return TrajectoryEncoder(BACKBONE, layer=1, preceding=True)


def run_study(study, run_dir):
    return study.run(StudyContext(Trainer(devices=1, logger=False), run_dir))


def write_sessions(root, session_count=6, offset_sd=3.0, baseline=100.0, **options):
    """Return the trials, and the responses without and with the offsets."""
    trials, clean = write_data(root, **options)
    trials["session"] = np.arange(len(trials)) * session_count // len(trials)
    offsets = offset_sd * np.random.default_rng(5).standard_normal((session_count, clean.shape[1]))
    responses = baseline + clean + (offsets - offsets.mean(0))[trials["session"]]
    save_data(root, trials, responses)
    return trials, baseline + clean, responses


@given(st.integers(0, 99), st.sampled_from([1e-9, 1.0, 1e9]))
def test_offsets_match_a_balanced_random_effects_model(seed, unit):
    rng = np.random.default_rng(seed)
    values = rng.normal(50, 1, (4, 6, 3)) + rng.normal(0, [0, 0.5, 5], (4, 1, 3))
    deviations = values.mean(1) - values.mean((0, 1))
    f_ratio = 6 * deviations.var(0, ddof=1) / values.var(1, ddof=1).mean(0)
    trials = torch.tensor(np.vstack([values.reshape(24, 3), [[np.nan] * 3, [1e6] * 3]]) * unit)
    session = torch.tensor([*np.repeat(range(4), 6), 0, -1])
    moments = compute_session_moments(trials.__getitem__, session, 4)
    np.testing.assert_allclose(moments.get_offsets() / unit, deviations, atol=1e-9)
    expected = deviations * np.clip(1 - 1 / f_ratio, 0, None)
    np.testing.assert_allclose(moments.get_shrunk_offsets() / unit, expected, atol=1e-9)


@pytest.mark.parametrize("same_session_fraction", [0, 0.5, 1])
def test_removing_offsets_leaves_a_low_ceiling_unchanged(same_session_fraction):
    rng, images = np.random.default_rng(0), torch.arange(600).repeat(3)
    sessions = np.tile(rng.integers(30, size=600), 3)
    is_same = rng.random(1800) < same_session_fraction
    sessions = np.where(is_same, sessions, rng.integers(30, size=1800))
    clean = rng.normal(0, 0.2, (600, 400))[images] + rng.standard_normal((1800, 400))
    targets, labels = pd.DataFrame({"target": range(400)}), pd.DataFrame({"session": sessions})

    def compute_mean_ceiling(values, offset_images):
        read_responses = torch.tensor(values).__getitem__
        subject = SubjectTrials("", targets, images, read_responses, labels.astype(str))
        trials = Trials([None] * 600, ["train"] * 600, [subject])
        (averaged,) = trials.average_responses(range(600), offset_images).subjects
        return float(averaged.compute_noise_ceiling(torch.ones(600, dtype=bool)).mean())

    actual = compute_mean_ceiling(clean + rng.normal(size=(30, 400))[sessions], range(600))
    assert actual == pytest.approx(compute_mean_ceiling(clean, ()), abs=0.01)


@pytest.mark.parametrize("offset_sd", [0, 1])
def test_noise_in_sessions_blocked_by_class_scores_zero(offset_sd, tmp_path, capsys):
    names, colors = write_images(tmp_path / "images", 100)
    session, rng = (colors[:, 0] > 0).astype(int), np.random.default_rng(0)
    responses = rng.standard_normal((100, 1500)) + rng.normal(0, offset_sd, (2, 1500))[session]
    save_data(tmp_path, pd.DataFrame({"image": names, "session": session}), responses)
    metrics = ventralis.fit(create_pixel_model(), tmp_path).metrics
    assert abs(metrics["mean_r"]) < 0.01
    assert metrics["session_offsets_removed"] == {"": 2}
    assert "Removed the offsets of 2 sessions" in capsys.readouterr().out
    if offset_sd:
        data = ResponseDataModule(tmp_path, remove_session_offsets=False)
        assert ventralis.fit(create_pixel_model(), data).metrics["mean_r"] > 0.15
        assert "Removed the offsets" not in capsys.readouterr().out


def test_the_report_mentions_removed_offsets(tmp_path):
    write_sessions(tmp_path)
    run_cli("report", fit_pixels(tmp_path, tmp_path / "run").run_dir)
    assert "session offsets were removed" in (tmp_path / "run/report.html").read_text("utf-8")


def test_removal_restores_r_and_the_ceiling_and_preserves_the_units(tmp_path):
    options = {"n_images": 200, "n_targets": 24, "n_repeats": 3, "noise_sd": 2}
    trials, clean, responses = write_sessions(tmp_path, **options)
    removed = fit_pixels(tmp_path, tmp_path / "removed")
    kept = fit_pixels(tmp_path, tmp_path / "kept", remove_session_offsets=False)
    save_data(tmp_path, trials[["image"]], clean)
    reference = fit_pixels(tmp_path, tmp_path / "reference")
    for key in ("mean_r", "mean_ceiling_r"):
        assert removed.metrics[key] == pytest.approx(reference.metrics[key], abs=0.01)
    assert kept.metrics["mean_r"] < reference.metrics["mean_r"] - 0.15
    heldout_path = removed.run_dir / "heldout.h5"
    errors = read_matrix(heldout_path) - read_matrix(reference.run_dir / "heldout.h5")
    assert errors.abs().mean(axis=None) < 0.1
    recorded = read_matrix(heldout_path, "measured") + read_matrix(heldout_path, "session_offset")
    expected = pd.DataFrame(responses).groupby(trials["image"]).mean().loc[recorded.index]
    np.testing.assert_allclose(recorded, expected, rtol=1e-9)

    (overall,) = run_study(Compare([kept.run_dir, removed.run_dir]), tmp_path).summary["overall"]
    assert overall["r_b"] == pytest.approx(removed.metrics["mean_r"])
    assert overall["difference"] < 0


@pytest.mark.parametrize("create_model", [create_pixel_model, create_trained_model])
def test_a_folds_predictions_do_not_depend_on_its_responses(create_model, tmp_path):
    trials, _, responses = write_sessions(tmp_path)
    responses[::7, 1] = np.nan
    trials["fold"] = trials["image"].factorize()[0] % 4
    save_data(tmp_path, trials, responses)
    assert fit_pixels(tmp_path, tmp_path / "before", create_model()).metrics["mean_r"] > 0.8
    is_held_out = trials["fold"] == 0
    responses[is_held_out] += 10 * trials["session"][is_held_out].to_numpy()[:, None]
    save_data(tmp_path, trials, responses)
    fit_pixels(tmp_path, tmp_path / "after", create_model())
    before, after = (read_matrix(tmp_path / name / "heldout.h5") for name in ("before", "after"))
    images = trials["image"][is_held_out].unique()
    np.testing.assert_allclose(after.loc[images], before.loc[images], atol=1e-4)


def test_test_trials_do_not_affect_a_fit_and_are_scored_without_their_offsets(tmp_path):
    trials, _, responses = write_sessions(tmp_path, n_images=120)
    is_test = trials["image"].factorize()[0] % 8 == 0
    trials["split"] = np.where(is_test, "test", "train")
    test_offsets = 1000 * is_test[:, None] * trials[["session"]].to_numpy()
    save_data(tmp_path, trials, responses + test_offsets)
    removed, kept = fit_pixels(tmp_path), fit_pixels(tmp_path, remove_session_offsets=False)
    save_data(tmp_path, trials, responses)
    pd.testing.assert_frame_equal(fit_pixels(tmp_path).scores, removed.scores)
    assert ventralis.evaluate(removed.model, tmp_path).metrics["mean_r"] > 0.97
    assert ventralis.evaluate(kept.model, tmp_path).metrics["session_offsets_removed"] == {}


@pytest.fixture
def two_subject_fit(tmp_path):
    trials, _, responses = write_sessions(tmp_path, n_repeats=4, session_count=4)
    is_second = trials.groupby("image").cumcount() >= 2
    trials["subject"] = np.where(is_second, "b", "a")
    responses[is_second] += 20 * trials["session"][is_second].to_numpy()[:, None]
    save_data(tmp_path, trials, responses)
    return fit_pixels(tmp_path, tmp_path / "one")


def test_each_subject_has_separate_offsets(two_subject_fit):
    assert two_subject_fit.scores["r"].min() > 0.9


@pytest.mark.distributed
def test_two_ranks_remove_the_same_offsets(two_subject_fit, tmp_path):
    run_cli_process(*build_fit_args(tmp_path, tmp_path / "two", "--report=false"), n_ranks=2)
    expected = read_scores(two_subject_fit.run_dir)
    pd.testing.assert_frame_equal(read_scores(tmp_path / "two"), expected, atol=1e-5)


def test_targets_with_a_single_session_are_unchanged(tmp_path):
    trials, _, responses = write_sessions(tmp_path, session_count=2, n_targets=2, n_repeats=4)
    responses[trials["session"].to_numpy()[:, None] != np.arange(2)] = np.nan
    save_data(tmp_path, trials, responses)
    default, kept = fit_pixels(tmp_path), fit_pixels(tmp_path, remove_session_offsets=False)
    pd.testing.assert_frame_equal(default.scores, kept.scores)
    assert default.metrics["session_offsets_removed"] == {}


def test_an_invalid_session_column_names_the_setting(tmp_path):
    trials, _, responses = write_sessions(tmp_path)
    for message, column in {
        "is empty in 1 of 120 trials": trials["session"].astype(str).mask(trials.index == 3),
        "fewer than 3 images": trials["image"],
    }.items():
        save_data(tmp_path, trials.assign(session=column), responses)
        with pytest.raises(InputError, match=f"{message}.*`data.remove_session_offsets`"):
            fit_pixels(tmp_path)


@pytest.fixture
def mixed_blend(tmp_path):
    """A blend of one run with the offsets removed and one with them kept."""
    write_sessions(tmp_path, n_images=80)
    fit_pixels(tmp_path, tmp_path / "a", create_trained_model())
    fit_pixels(tmp_path, tmp_path / "b", remove_session_offsets=False)
    return fit_pixels(tmp_path, tmp_path / "one", Blend([tmp_path / "a", tmp_path / "b"]))


def test_runs_with_and_without_offsets_can_be_blended(mixed_blend):
    assert mixed_blend.metrics["mean_r"] > 0.9


@pytest.mark.distributed
def test_two_ranks_give_the_same_blend(mixed_blend, tmp_path):
    flags = "--run_dir", tmp_path / "two", "--report=false"
    run_cli_process("blend", tmp_path / "a", tmp_path / "b", *flags, n_ranks=2)
    expected = read_scores(mixed_blend.run_dir)
    pd.testing.assert_frame_equal(read_scores(tmp_path / "two"), expected, atol=1e-5)


def write_spikes(root, image_count, unit_count, offset_sd):
    """Write Poisson noise in 2 ms bins, for two sessions that each present one image class."""
    names, colors = write_images(root / "images", image_count)
    session, rng = np.repeat(colors[:, 0] > 0, 2).astype(int), np.random.default_rng(0)
    rates = rng.lognormal(-2, offset_sd, (2, unit_count, 1))[session]
    trials = pd.DataFrame({"image": np.repeat(names, 2), "session": session})
    save_data(root, trials, rng.poisson(rates, (len(session), unit_count, 85)))
    start_ms = np.arange(-70, 100, 2)
    bins = pd.DataFrame({"start_ms": start_ms, "end_ms": start_ms + 2})
    bins.to_csv(root / "bins.csv", index=False)


@pytest.mark.parametrize("create_model", [create_pixel_model, create_trajectory_model])
def test_offsets_are_removed_from_spikes_and_preceding_rates(create_model, tmp_path):
    write_spikes(tmp_path, 100, 150, offset_sd=0.5)
    data = SpikeDataModule(tmp_path, windows=SHORT_WINDOWS)
    removed = ventralis.fit(create_model(), data, tmp_path / "removed").metrics
    data = SpikeDataModule(tmp_path, windows=SHORT_WINDOWS, remove_session_offsets=False)
    kept = ventralis.fit(create_model(), data).metrics
    for key in {"mean_r", "mean_rate_r", "preceding_only_r"} & set(kept):
        assert abs(removed[key]) < 0.03
        assert kept[key] > 0.15
    assert removed["mean_ceiling_r"] < 0.2 < 0.4 < kept["mean_ceiling_r"]
    assert abs(pd.read_csv(tmp_path / "removed/rsa.csv")["rsa"][0]) < 0.1


@pytest.mark.parametrize("offset_sd", [0, 0.5])
def test_the_layers_study_scores_noise_zero(offset_sd, tmp_path):
    write_spikes(tmp_path, 100, 150, offset_sd)
    data = SpikeDataModule(tmp_path, folds=8, windows=SHORT_WINDOWS)
    result = run_study(Layers(data, networks=[BACKBONE], preceding=[]), tmp_path)
    assert result.tables["layers.csv"][["r", "mean_rate_r"]].abs().max(axis=None) < 0.03
