"""Whole studies in each format of betas, through the API and the command line."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest

import ventralis
from datamodules import InputError, ResponseDataModule
from datamodules.simulators import SIMULATORS, Simulation
from datamodules.simulators.bids import BETAS_FORMATS, write_subject
from datamodules.simulators.tuning import PROPERTIES
from tests.helpers import (
    build_fit_args,
    fit_pixels,
    read_metrics,
    read_scores,
    run_cli,
    run_cli_process,
    run_fit_command,
    write_data,
    write_images,
)

ATLAS = "*_dseg.*"
SMALL_SIMULATION = Simulation(images=40, targets=12, repeats=2)
SCORE_COLUMNS = ["r", "ceiling_r"]


def convert_table_layout(source, root, trials, responses, rois, file_format):
    (root / "stimuli").symlink_to(source / "images")
    events = trials.rename(columns={"image": "stim_file"})
    write_subject(root, "sub-01", events, responses, rois, file_format)


@pytest.mark.parametrize("file_format", BETAS_FORMATS)
def test_a_simulated_study_has_its_targets_and_rois(tmp_path, file_format):
    SIMULATORS[file_format](tmp_path, SMALL_SIMULATION)
    data = ResponseDataModule(tmp_path, mask=ATLAS, rois=ATLAS)
    data.setup("fit")
    assert data.simulated
    for subject, target_count in zip(data.recording.subjects, (12, 10), strict=True):
        assert subject.targets["roi"].tolist() == np.resize(PROPERTIES, target_count).tolist()
        assert subject.repeat_counts.tolist() == [2] * 40
        assert subject.ncsnr.mean() == pytest.approx(1, abs=0.2)


@pytest.fixture(scope="module")
def nsd_subject(real_data):
    source = real_data / "nsd_rois"
    trials = pd.read_csv(source / "trials.csv")
    is_subject = trials["subject"] == "subj01"
    expected = fit_pixels(source, subjects=["subj01"]).scores
    # Each session becomes 11 runs, so that run 10 sorts before run 2 as text.
    trials = trials[is_subject].assign(run=lambda table: table.groupby("session").cumcount())
    trials["run"] = 1 + 11 * trials["run"] // trials.groupby("session")["run"].transform("size")
    return source, trials, np.load(source / "responses.npy")[is_subject], expected


@pytest.mark.parametrize("file_format", BETAS_FORMATS)
def test_real_responses_score_as_in_the_table_layout(nsd_subject, tmp_path, file_format):
    source, trials, responses, expected = nsd_subject
    convert_table_layout(
        source, tmp_path, trials, responses, expected["target"].tolist(), file_format
    )
    actual = fit_pixels(tmp_path, mask=ATLAS, rois=ATLAS).scores
    assert actual["roi"].tolist() == expected["target"].tolist()
    assert expected["r"].mean() > 0.02
    np.testing.assert_allclose(actual[SCORE_COLUMNS], expected[SCORE_COLUMNS], atol=1e-5)


@pytest.mark.slow
def test_the_command_takes_globs_and_test_inherits_them(tmp_path):
    root = tmp_path / "study"
    trials, responses = write_data(tmp_path / "source", n_targets=6)
    root.mkdir()
    trials = trials.assign(session=1 + trials.index // 60, run=1 + trials.index // 30)
    convert_table_layout(tmp_path / "source", root, trials, responses, list("aabbcc"), "bids-nifti")
    names = trials["image"].unique()
    splits = pd.DataFrame(
        {"image": names, "split": np.resize(["train"] * 3 + ["test"], len(names))}
    )
    splits.to_csv(root / "splits.csv", index=False)
    shutil.copy(next(root.rglob("*_betas.nii.gz")), root / "old_betas_copy.nii.gz")
    flags = "--data.betas", "*_betas.nii.gz", "--data.events=*_events.tsv", "--data.mask", ATLAS
    flags += "--data.rois", "['*_dseg.nii.gz']", "--data.splits", root / "splits.csv"
    run = run_fit_command(root, tmp_path / "fit", *flags)
    scores, volume = read_scores(run), nibabel.load(run / "brain/sub-01_r.nii.gz").get_fdata()
    voxels = [tuple(map(int, name.split("_"))) for name in scores.index]
    np.testing.assert_allclose([volume[voxel] for voxel in voxels], scores["r"], atol=1e-5)
    run_cli("test", "--ckpt_path", run, "--data.root", root, "--run_dir", tmp_path / "test")
    assert read_metrics(tmp_path / "test")["by_roi"]["b"]["mean_r"] > 0.9


def write_study(root, seed):
    """Write the same trials as betas in `root`, and as a table layout in `root/table`."""
    trials, responses = write_data(root / "table", 30, 4, seed=seed)
    (root / "stimuli").symlink_to(root / "table/images")
    trials.to_csv(root / "events.tsv", sep="\t", index=False, header=["stim_file"])
    nibabel.Nifti1Image(responses.T[:, None, None], np.eye(4)).to_filename(root / "glm.nii")
    targets = pd.DataFrame({"target": [f"{x}_0_0" for x in range(4)]})
    targets.to_csv(root / "table/targets.csv", index=False)


@pytest.mark.parametrize("pattern", ["glm.nii", "first/glm.nii", "{directory}/first/gl*.nii"])
def test_an_evaluation_reads_its_own_directory_in_any_format(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path / "first", 0)
    write_study(tmp_path / "second", 5)
    model = fit_pixels(Path("first"), betas=pattern.format(directory=tmp_path)).model
    for root in ("second", "second/table"):
        assert ventralis.evaluate(model, root, verbose=False).metrics["mean_r"] > 0.9


def test_betas_outside_the_root_are_not_inherited_by_another_study(tmp_path):
    write_study(tmp_path / "first", 0)
    write_study(tmp_path / "second", 5)
    betas = (tmp_path / "first/glm.nii").rename(tmp_path / "glm.nii")
    model = fit_pixels(tmp_path / "first", betas=betas).model
    with pytest.raises(InputError, match="may not be those of"):
        ventralis.evaluate(model, tmp_path / "second")


@pytest.mark.distributed
def test_two_ranks_score_betas_as_one_does(tmp_path):
    SIMULATORS["bids-cifti"](root := tmp_path / "data", SMALL_SIMULATION)
    run_cli_process(*build_fit_args(root, tmp_path / "run", "--data.rois", ATLAS), n_ranks=2)
    expected = fit_pixels(root).scores["r"]
    np.testing.assert_allclose(read_scores(tmp_path / "run")["r"], expected, atol=1e-5)


def test_plain_files_need_no_entities_and_no_session(tmp_path):
    names, _ = write_images(tmp_path / "stimuli", 12)
    pd.DataFrame({"stim_file": names}).to_csv(tmp_path / "events.tsv", sep="\t", index=False)
    labels = np.array([1, 0, 2, 3], np.uint8).reshape(2, 2, 1)
    betas = np.random.default_rng(0).normal(size=(2, 2, 1, 12))
    for name, values in {"labels": labels, "betas": betas}.items():
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(tmp_path / f"{name}.nii.gz")
    data = ResponseDataModule(tmp_path, folds=3, mask=tmp_path / "labels.nii.gz")
    data.setup("fit")
    rows = [names.index(name) for name in data.names]
    expected = betas[labels > 0].T[rows]
    np.testing.assert_allclose(data.recording.subjects[0].responses, expected, atol=1e-6)


def test_the_post_challenge_algonauts_layout_equals_the_original(tmp_path):
    for name in ("algonauts", "algonauts-post"):
        SIMULATORS[name](tmp_path / name, SMALL_SIMULATION)

    def load_fingerprint(root):
        data = ResponseDataModule(tmp_path / root, subjects=["subj02"])
        data.load("test")
        return data.recording.compute_fingerprint(), data.recording.subjects[
            0
        ].test_ceiling.tolist()

    expected, directory = load_fingerprint("algonauts"), tmp_path / "algonauts-post"
    assert load_fingerprint("algonauts-post") == expected
    # Some copies keep the test images beside the training split.
    images = "subj02/test_split/test_images"
    (directory / "train_data" / images).parent.mkdir()
    (directory / "test_data" / images).rename(directory / "train_data" / images)
    for root in ("", "train_data", "train_data/subj02"):
        assert load_fingerprint(directory / root) == expected
