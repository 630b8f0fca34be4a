"""The commands fit, validate, test and predict, as a front end of the API."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import ventralis
from tests.helpers import (
    create_pixel_model,
    read_folds,
    read_matrix,
    read_metrics,
    read_scores,
    run_cli,
    run_cli_expecting_error,
    run_fit_command,
    write_data,
)

NO_REPORT = "--report=false"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_data(directory := tmp_path_factory.mktemp("data"))
    return directory


@pytest.fixture(scope="module")
def run_dir(root, tmp_path_factory):
    return run_fit_command(root, tmp_path_factory.mktemp("run"), NO_REPORT)


def test_the_commands_give_the_numbers_of_the_api(root, run_dir, tmp_path):
    result = ventralis.fit(create_pixel_model(), root)
    assert read_metrics(run_dir) == result.metrics
    write_data(tmp_path, n_images=12, seed=3)
    for stage in ("test", "validate"):
        flags = ["--data.root", tmp_path, "--run_dir", tmp_path / stage, NO_REPORT]
        run_cli(stage, "--ckpt_path", run_dir, *flags)
        expected = ventralis.evaluate(result.model, tmp_path, stage=stage).metrics
        assert read_metrics(tmp_path / stage) == expected
    flags = ["--images", tmp_path / "images", "--run_dir", tmp_path / "predict"]
    run_cli("predict", "--ckpt_path", run_dir / "model.ckpt", *flags)
    expected = ventralis.predict(result.model, tmp_path / "images")
    pd.testing.assert_frame_equal(read_matrix(tmp_path / "predict/predictions.h5"), expected)


def test_a_skipped_report_can_be_written_later(root, tmp_path):
    run_fit_command(root, tmp_path, NO_REPORT)
    assert not [*tmp_path.glob("report.html"), *tmp_path.glob("figures")]
    run_cli("report", tmp_path)
    assert (tmp_path / "report.html").is_file()


@pytest.mark.parametrize("interface", ["command", "api"])
def test_the_saved_config_reruns_from_any_directory(
    root, run_dir, tmp_path, monkeypatch, interface
):
    monkeypatch.chdir(root.parent)
    if interface == "command":
        run_fit_command(root.name, tmp_path / "first", NO_REPORT)
    else:
        ventralis.fit(create_pixel_model(), root.name, tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    run_cli("fit", "-c", tmp_path / "first" / "config.yaml", NO_REPORT)
    (rerun_dir,) = (tmp_path / "runs").iterdir()
    pd.testing.assert_frame_equal(read_scores(rerun_dir), read_scores(run_dir))


def test_flags_override_a_checkpoints_settings(root, run_dir, tmp_path):
    flags = ["--data.root", root, "--model.alphas=[1e6]", "--run_dir", tmp_path, NO_REPORT]
    run_cli("fit", "--ckpt_path", run_dir, *flags)
    settings = yaml.safe_load((tmp_path / "config.yaml").read_text())["model"]["init_args"]
    assert (settings["alphas"], settings["backbones"][0]["size_px"]) == ([1e6], 8)
    sd = read_matrix(tmp_path / "heldout.h5").groupby(read_folds(tmp_path / "heldout.h5")).std()
    assert sd.max(axis=None) < 1e-4


def test_model_checkpoint_can_monitor_the_score(root, tmp_path):
    callback = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "heldout/mean_r"}}
    run_fit_command(root, tmp_path, "--trainer.callbacks+", json.dumps(callback), NO_REPORT)
    (path,) = tmp_path.glob("logs/*/checkpoints/*.ckpt")
    assert torch.load(path, weights_only=True)["ventralis"]["format_version"] == 2
    assert ventralis.load(path).target_names == list("01234")


def test_the_terminal_prints_roi_names_as_text(tmp_path, capsys):
    write_data(tmp_path, n_targets=2)
    (tmp_path / "targets.csv").write_text("target,roi\na,V1\nb,[/b]\n")
    run_fit_command(tmp_path, tmp_path / "run", NO_REPORT)
    r = np.round(read_scores(tmp_path / "run").r["b"], 3)
    assert f"ROI [/b] 1 {r:.3f}" in " ".join(capsys.readouterr().out.split())


def test_help_starts_with_the_main_flags_and_lists_the_datas(capsys):
    with pytest.raises(SystemExit):
        run_cli("fit", "--help")
    text = capsys.readouterr().out
    assert all(flag in text[:1500] for flag in ("-c, --config", "--data.root", "--run_dir"))
    for flag in ("--data.folds", "--data.windows.width_ms", "--data.maps", "--trainer.max_epochs"):
        assert flag in text
    assert text.index("--data.maps") < text.index("--trainer.max_epochs")
    assert "SUPPRESS" not in text


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("fit", "No model is given. Give -c a file, or one of fmri/"),
        ("fit -c fmri/rigde", "fmri/ridge, "),
        ("predict --images .", "Set --ckpt_path"),
        ("fit -c fmri/ridge", "Set --data.root."),
        ("fit -c fmri/ridge --data .", "as --data.root"),
        ("fit -c fmri/ridge --data.subjects subj01", "a list like '[a, b]'"),
        ("fit -c fmri/ridge --data.fold 3", "'fold' is not accepted. `fit --help` lists"),
        ("features --images .", "either --backbone or -c"),
        ("compare --runs [first,second]", "There is no first/metrics.json"),
        ("study enhance", "`study enhance --help`"),
    ],
)
def test_a_usage_error_gets_one_line_of_advice(line, advice):
    message = run_cli_expecting_error(*line.split())
    assert advice in message
    assert "\n" not in message
