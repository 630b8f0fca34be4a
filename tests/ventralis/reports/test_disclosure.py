"""Outputs state untrained weights, the true direction of a change, and what was not written."""

import json
import shutil

import h5py
import pandas as pd
import pytest
from PIL import Image, ImageChops

from datamodules.meaning.layouts import open_scenes
from datamodules.meaning.maps import read_map
from datamodules.meaning.predicted import draw_overlay
from tests.browser import read_report_text
from tests.helpers import read_metrics, run_cli, write_data
from ventralis.reports.edits import build_headline
from ventralis.run import RunDirectory
from ventralis.studies.diffeomorph import Diffeomorph
from ventralis.studies.edits.tables import format_effect_summary
from ventralis.studies.significance import orient_change

NETWORK = "test_resnet"


def format_model_flag(encoder, pool, **settings):
    taps = [{"layer": "layer1", "pool": pool}]
    backbone = {"name": NETWORK, "weights": "untrained", "size_px": 32, "taps": taps}
    model = {"class_path": f"encoders.{encoder}", "init_args": {"backbones": [backbone]} | settings}
    return f"--model={json.dumps(model)}"


@pytest.fixture
def run_and_check_disclosure(tmp_path, capsys):
    """Run a command into `tmp_path / name`, check all its outputs, and return what it printed."""

    def run_command(name, *args):
        run_cli(*args, "--run_dir", tmp_path / name)
        printed = capsys.readouterr().out
        assert_discloses_untrained(tmp_path / name, printed)
        return printed

    return run_command


def assert_discloses_untrained(run_dir, printed):
    assert f"{NETWORK} has untrained weights" in printed
    checks = {
        "**/*.svg": lambda path: f"UNTRAINED weights: {NETWORK}" in path.read_text(),
        "*.csv": lambda path: set(pd.read_csv(path)["untrained"]) <= {NETWORK},
        "figures/*.csv": lambda path: set(pd.read_csv(path)["untrained"]) <= {NETWORK},
        "*.h5": lambda path: h5py.File(path).attrs["untrained"] == NETWORK,
        "metrics.json": lambda _: read_metrics(run_dir)["untrained"] == [NETWORK],
        "brain/*": lambda path: "UNTRAINED" in path.name,
        "maps/*.npy": lambda path: f'"untrained": "{NETWORK}"'.encode() in path.read_bytes(),
    }
    results = {path: check(path) for name, check in checks.items() for path in run_dir.glob(name)}
    assert results
    assert [path for path, is_marked in results.items() if not is_marked] == []


@pytest.mark.slow
def test_fmri_outputs_name_untrained_weights_and_an_unsupported_space(
    tmp_path, run_and_check_disclosure
):
    write_data(tmp_path)
    targets = {"target": list("abcde"), "space": ["civet"] * 3 + ["fsaverage"] * 2}
    targets |= {"hemisphere": "lh", "vertex": range(20_000, 20_005)}
    pd.DataFrame(targets).to_csv(tmp_path / "targets.csv", index=False)
    fit_dir, model_flag = tmp_path / "fit", format_model_flag("RidgeEncoder", 2)
    printed = run_and_check_disclosure("fit", "fit", model_flag, "--data.root", tmp_path)
    assert len(list(fit_dir.glob("brain/*"))) == 1
    for text in (printed, read_report_text(fit_dir)):
        assert "No brain map was written for 3 targets, since their space (civet)" in text
    inputs = "--ckpt_path", fit_dir, "--images", tmp_path / "images"
    run_and_check_disclosure("predict", "predict", *inputs)
    copy = shutil.copytree(fit_dir, tmp_path / "copy")
    run_and_check_disclosure("compare", "compare", fit_dir, copy)


@pytest.mark.slow
def test_meaning_outputs_name_untrained_weights_and_a_rise(
    tmp_path, run_and_check_disclosure, monkeypatch
):
    run_cli("simulate", "meaning", root := tmp_path / "data", "--images=20")
    model_flag = format_model_flag("MeaningEncoder", "none", dense=True)
    data_flags = "--data=datamodules.MeaningDataModule", "--data.root", root
    run_and_check_disclosure("fit", "fit", model_flag, *data_flags)

    checkpoint_flags = "--ckpt_path", tmp_path / "fit"
    run_and_check_disclosure("predict", "predict", *checkpoint_flags, "--images", root / "images")
    scene = open_scenes(root / "images", False)[0]
    path = tmp_path / f"predict/maps/{scene.name}.npy"
    unlabeled = draw_overlay(scene.load_pixels(), read_map(path), ["SIMULATED data"])
    assert ImageChops.difference(Image.open(path.with_suffix(".png")), unlabeled).getbbox()

    flags = "--predicted", path.parent, "--data.root", root
    run_and_check_disclosure("attention", "study", "attention", *flags)

    score = Diffeomorph._score_disc
    monkeypatch.setattr(
        Diffeomorph, "_score_disc", lambda self, disc: score(self, disc) | {"fall": -0.119}
    )
    flags = *checkpoint_flags, "--data.root", root, "--steps=1"
    printed = run_and_check_disclosure("study", "study", "diffeomorph", *flags)
    assert "rises by 0.119 [0.119, 0.119]" in printed
    assert "Rise in meaning</dt><dd>0.119" in (tmp_path / "study/report.html").read_text()


@pytest.mark.parametrize(("gain", "expected"), [(1, ("rise", 1, -3, 2)), (-1, ("fall", 1, -2, 3))])
def test_the_direction_follows_the_sign(gain, expected):
    change = orient_change({"gain": gain, "ci_low": -3, "ci_high": 2}, "gain", "rise")
    assert tuple(change[key] for key in ("direction", "gain", "ci_low", "ci_high")) == expected


def test_only_effects_that_exceed_their_controls_are_headlined(tmp_path):
    # Per ROI, the change and q of the edit, of its control, and of their contrast.
    rois = {
        "selective": [(-0.9, 0.01), (-0.1, 0.01), (-0.8, 0.01)],
        "equal": [(0.9, 0.01), (0.89, 0.01), (0.01, 0.8)],
        "weaker": [(0.2, 0.01), (0.9, 0.01), (-0.7, 0.01)],
        "opposite": [(0.1, 0.01), (-0.9, 0.01), (1.0, 0.01)],
        "noise": [(-0.9, 0.01), (-0.1, 0.01), (-0.8, 0.01)],
    }

    def create_table(edit, index):
        rows = [(edit, roi, *tests[index], tests[index][1]) for roi, tests in rois.items()]
        table = pd.DataFrame(rows, columns=["edit", "roi", "mean_change", "p", "q"])
        return table.assign(subject="all", hemisphere="both", heldout_r=[0.5] * 4 + [0.02])

    effects = pd.concat([create_table("box", 0), create_table("box_control", 1)], ignore_index=True)
    contrasts = create_table("box", 2)
    assert format_effect_summary(effects, contrasts)[1:] == [
        "  box: selective -0.9 (held-out r 0.50)",
        "Held-out r is under 0.1 in noise, so no effect there counts as clear.",
    ]
    effects.to_csv(tmp_path / "effects.csv")
    contrasts.to_csv(tmp_path / "contrasts.csv")
    (tmp_path / "metrics.json").write_text(json.dumps({"study": "faces", "n_images": 9}))
    title = "Effects that exceed their controls, q < 0.05, held-out r from 0.1"
    assert build_headline(RunDirectory(tmp_path))[title] == "1 of 5"
