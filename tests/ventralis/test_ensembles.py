"""Ensembles, and the shipped logger and hardware configs."""

import json
import struct
from hashlib import sha256

import numpy as np
import pandas as pd
import pytest
from lightning import seed_everything

import ventralis
from datamodules import EnsembleSettings, InputError
from encoders import FactorizedEncoder
from tests.helpers import (
    REPOSITORY,
    build_fit_args,
    create_pixel_model,
    read_matrix,
    read_metrics,
    read_scores,
    run_cli_process,
    run_fit_command,
    save_data,
    write_data,
    write_images,
)
from ventralis.fit_runner import FitRunner

TRAINED_SETTINGS = {
    "backbone": {
        "name": "test_vit",
        "weights": "untrained",
        "size_px": 32,
        "taps": [{"layer": "blocks.0", "pool": "none"}],
    },
    "phases": [{"epochs": 12, "batch_size": 12, "lr": 1e-2}],
    "width": 32,
    "dropout": 0.1,
}
TRAINED_MODEL = {"class_path": "encoders.FactorizedEncoder", "init_args": TRAINED_SETTINGS}
WANDB_CONFIG = REPOSITORY / "configs" / "loggers" / "wandb.yaml"
LEVELDB_HEADER_BYTES, LEVELDB_BLOCK_BYTES = 7, 32768


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ensembles")
    write_data(root, n_images=200, n_targets=6, noise_sd=0.5)
    labels = {"target": list("uvwxyz"), "hemisphere": ["lh", "rh"] * 3, "roi": list("AAABBB")}
    pd.DataFrame(labels).to_csv(root / "targets.csv")
    write_images(root / "new_images", 7, seed=8)
    return root


@pytest.mark.parametrize(("split", "members_per_image"), [("disjoint", 1), ("kfold", 4)])
def test_members_partition_the_images_and_predict_writes_mean_and_sd(
    root, tmp_path, split, members_per_image
):
    run_dir, ensemble = tmp_path / "fit", EnsembleSettings(members=5, split=split)
    metrics = ventralis.fit(create_pixel_model(), root, run_dir, ensemble=ensemble).metrics
    members = list(ventralis.load(run_dir).members)
    digests = [sha256(path.read_bytes()).hexdigest() for path in root.glob("images/*")]
    counts = [sum(digest in member.trained_on for member in members) for digest in digests]
    assert counts == [members_per_image] * 200

    ventralis.predict(run_dir, root / "new_images", tmp_path / "prediction")
    predictions = np.stack([member.predict(root / "new_images") for member in members])
    path = tmp_path / "prediction/predictions.h5"
    np.testing.assert_allclose(read_matrix(path), predictions.mean(0), atol=1e-5)
    np.testing.assert_allclose(read_matrix(path, "sd"), predictions.std(0, ddof=1), atol=1e-5)

    assert metrics["n_images"] == 200
    # The ceiling is an estimate, which a nearly perfect model can exceed by chance.
    assert 0.88 < metrics["mean_r"] < metrics["mean_ceiling_r"] + 0.005
    mean_sd = read_matrix(run_dir / "heldout.h5", "sd").mean()
    logged = pd.read_csv(run_dir / "logs/version_0/metrics.csv").ffill().iloc[-1]
    assert logged["heldout/mean_sd/hemisphere/rh"] == pytest.approx(mean_sd[1::2].mean())
    assert logged["heldout/mean_sd/roi/A"] == pytest.approx(mean_sd[:3].mean())
    assert not (run_dir / "progress").exists()


def test_ensemble_scores_zero_on_noise(tmp_path):
    trials, _ = write_data(tmp_path, n_images=100, n_repeats=1)
    save_data(tmp_path, trials, np.random.default_rng(0).standard_normal((100, 300)))
    assert ventralis.fit(create_pixel_model(), tmp_path, ensemble=3).metrics["mean_r"] < 0.02


def test_too_many_disjoint_members_are_rejected(tmp_path):
    write_data(tmp_path, n_images=100)
    with pytest.raises(InputError, match="too few"):
        ventralis.fit(create_pixel_model(), tmp_path, ensemble=EnsembleSettings(40, "disjoint"))


def test_interrupted_trained_ensemble_reuses_finished_members(tmp_path, monkeypatch):
    root = tmp_path / "data"
    write_data(root, n_images=120)
    started_runs, fit_model = [], FitRunner.fit_model

    def fail_on_second_member(self, model, run, *args, **kwargs):
        started_runs.append(run.path.name)
        if started_runs == ["member1", "member2"]:
            raise OSError("Simulated failure")
        return fit_model(self, model, run, *args, **kwargs)

    def fit_ensemble(name):
        seed_everything(0, verbose=False)
        model = FactorizedEncoder(**TRAINED_SETTINGS)
        return ventralis.fit(model, root, tmp_path / name, ensemble=3, max_epochs=1)

    monkeypatch.setattr(FitRunner, "fit_model", fail_on_second_member)
    with pytest.raises(OSError, match="Simulated failure"):
        fit_ensemble("resumed")
    resumed = fit_ensemble("resumed")
    assert started_runs == ["member1", "member2", "member2", "member3", "resumed"]
    uninterrupted = fit_ensemble("uninterrupted")
    assert resumed.scores.equals(uninterrupted.scores)
    columns = ["r", "sd", "coverage_90"]
    actual = ventralis.evaluate(uninterrupted.run_dir, root).scores[columns]
    pd.testing.assert_frame_equal(actual, uninterrupted.scores[columns], atol=1e-5)


def iterate_leveldb_records(path):
    """Yield the records of a LevelDB log: a file header, then fragments in blocks of 32 KiB."""
    content, offset, record = path.read_bytes(), LEVELDB_HEADER_BYTES, b""
    while offset + LEVELDB_HEADER_BYTES <= len(content):
        if (padding := -offset % LEVELDB_BLOCK_BYTES) < LEVELDB_HEADER_BYTES:
            offset += padding
        _, size, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += LEVELDB_HEADER_BYTES + size
        record += content[offset - size : offset]
        if fragment_type in (1, 4):  # A full record, or a record's last fragment
            yield record
            record = b""


def read_wandb_run(path):
    """Return the config and the logged rows of an offline run."""
    from wandb.proto.wandb_internal_pb2 import Record

    config, rows = {}, []
    for record in map(Record.FromString, iterate_leveldb_records(path)):
        for item in [*record.run.config.update, *record.config.update]:
            config[item.key] = json.loads(item.value_json)
        if items := record.history.item:
            row = {item.key or ".".join(item.nested_key): item.value_json for item in items}
            rows.append({key: json.loads(value) for key, value in row.items()})
    return config, pd.DataFrame(rows)


@pytest.mark.distributed
@pytest.mark.subprocess
def test_wandb_gets_one_run_from_two_ranks_and_a_separate_config_per_run(
    root, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path))
    flags = "-c", WANDB_CONFIG, "--report=false"
    args = build_fit_args(root, "first", *flags, "--ensemble.members=2", model=TRAINED_MODEL)
    run_cli_process(*args, n_ranks=2)
    (first_log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    config, rows = read_wandb_run(first_log)
    metrics = read_metrics(tmp_path / "first")
    assert config["model"]["init_args"]["width"] == 32
    losses = rows["member2/train/loss"].dropna()
    assert len(losses) == 12
    assert losses.iloc[-1] < losses.iloc[0]
    for key, expected in {
        "mean_r/roi/B": metrics["by_roi"]["B"]["mean_r"],
        "mean_sd/hemisphere/lh": metrics["by_hemisphere"]["lh"]["mean_sd"],
    }.items():
        assert rows[f"heldout/{key}"].dropna().item() == pytest.approx(expected)
    counts, _ = np.histogram(read_scores(tmp_path / "first").r, 50, (-1, 1))
    assert rows["heldout/r.values"].dropna().item() == counts.tolist()

    run_cli_process(*build_fit_args(root, "second", *flags))
    (second_log,) = set(tmp_path.glob("wandb/offline-run-*/*.wandb")) - {first_log}
    assert read_wandb_run(second_log)[0]["ensemble"]["members"] == 1
    assert not (tmp_path / "second" / "logs").exists()


@pytest.mark.parametrize("name", ["gpus", "slurm"])
@pytest.mark.slow
def test_hardware_config_fits_with_cpu_overrides(root, tmp_path, name):
    overrides = ["accelerator=cpu", "devices=1", "num_nodes=1", "strategy=auto"]
    flags = ["--report=false", *(f"--trainer.{override}" for override in overrides)]
    config = REPOSITORY / "configs" / "hardware" / f"{name}.yaml"
    run_fit_command(root, tmp_path, "-c", config, *flags, model=TRAINED_MODEL)
    assert read_metrics(tmp_path)["mean_r"] > 0.8
