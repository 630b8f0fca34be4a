"""The NSD and Algonauts 2023 readers, on simulated data in the published formats."""

import os
import shutil
import zipfile

import h5py
import nibabel
import numpy as np
import pytest
from scipy.stats import pearsonr, zscore

import ventralis
from datamodules import InputError, ResponseDataModule
from datamodules.readers.nsd_settings import NsdSettings
from datamodules.simulators import SIMULATORS, Simulation
from datamodules.simulators.nsd import Design, simulate_nsd
from datamodules.simulators.tuning import draw_scene
from tests.helpers import (
    DirectoryCreatingPickle,
    fit_pixels,
    read_matrix,
    run_cli,
    run_cli_expecting_error,
    truncate_file,
)

BETAS = "nsddata_betas/ppdata/subj01/{}/betas_fithrf_GLMdenoise_RR"
SURFACE, VOLUME = BETAS.format("fsaverage"), BETAS.format("func1pt8mm")
# The ROIs tuned to brightness, color and contrast. A pixel model cannot predict contrast.
ROIS = {
    "table": ("brightness", "colour", "contrast"),
    "algonauts": ("OPA", "PPA", "RSC"),
    "nsd-fsaverage": ("V1v", "V1d", "V2v"),
    "nsd-nifti": ("V1v", "V1d", "V2v"),
    "nsd-hdf5": ("V1v", "V1d", "V2v"),
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """A directory with one simulated data set per format."""
    parent = tmp_path_factory.mktemp("simulated")
    for data_format in ROIS:
        simulation = Simulation(images=120, targets=24, noise_sd=0.5)
        SIMULATORS[data_format](parent / data_format, simulation)
    return parent


def load_data(root, **settings):
    data = ResponseDataModule(root, **settings)
    data.setup("fit")
    return data


@pytest.mark.parametrize("data_format", ROIS)
def test_fit_recovers_the_planted_signal(datasets, data_format):
    metrics = fit_pixels(datasets / data_format).metrics
    assert metrics["simulated"]
    assert list(metrics["by_subject"]) == ["subj01", "subj02"]
    for subject in metrics["by_subject"].values():
        brightness, color, contrast = (
            subject["by_roi"][roi]["mean_r"] for roi in ROIS[data_format]
        )
        assert min(brightness, color) > 0.8
        assert contrast < 0.5
    if data_format != "table":
        assert set(metrics["by_hemisphere"]) == {"lh", "rh"}
        # The subjects share 30 images, each of which is one sample in one fold.
        assert metrics["n_images"] == 120 + 90
    if data_format.startswith("nsd"):
        assert metrics["mean_ceiling_r"] == pytest.approx((1 + 0.25 / 3) ** -0.5)


def test_nifti_and_hdf5_volumes_give_the_same_percent_signal_change(datasets):
    nifti, hdf5 = (
        load_data(datasets / data_format, nsd=NsdSettings(units="percent")).recording.subjects[0]
        for data_format in ("nsd-nifti", "nsd-hdf5")
    )
    assert nifti.responses.equal(hdf5.responses)
    voxel = tuple(map(int, nifti.targets.target[5].split("_")))
    paths = sorted((datasets / "nsd-nifti" / VOLUME).glob("betas_*"))
    stored = np.concatenate([nibabel.load(path).get_fdata()[voxel] for path in paths])
    assert nifti.responses[:, 5].mean() == pytest.approx(stored.mean() / 300, abs=1e-4)


@pytest.mark.real_data
def test_nsd_reader_follows_the_published_trial_order(real_data, tmp_path):
    order = np.load(real_data / "algonauts_side/masterordering_0based.npy").astype(int)
    shared_ids = np.load(real_data / "algonauts_side/sharedix_0based.npy")
    nsd_ids = np.r_[shared_ids, np.setdiff1d(np.arange(73000), shared_ids)[:9000]][None]
    design = Design(order[:1500].reshape(2, 750), nsd_ids)
    simulate_nsd(tmp_path, Simulation(targets=9, subjects=1), "hdf5", design)
    data = load_data(tmp_path)
    (subject,), row = data.recording.subjects, data.names.index("nsd-46002")  # NSD's first trial
    np.testing.assert_array_equal(data.stimuli[row].load_pixels(96), draw_scene(46002, 0))
    x, y, z = map(int, subject.targets.target[0].split("_"))
    paths = sorted((tmp_path / VOLUME).glob("betas_*"))
    betas = np.concatenate([zscore(h5py.File(path)["betas"][:, z, y, x]) for path in paths])
    assert subject.responses[row, 0] == pytest.approx(betas[order[:1500] == 625].mean(), abs=1e-5)
    assert fit_pixels(tmp_path).metrics["by_roi"]["V1v"]["mean_r"] > 0.65


@pytest.mark.real_data
def test_nsd_reader_applies_the_published_masks(real_data, tmp_path):
    paths = {name: real_data / f"algonauts_side/{name}.nsdgeneralRSC.mgz" for name in ("lh", "rh")}
    masks = [nibabel.load(path).get_fdata() > 0 for path in paths.values()]
    simulation = Simulation(images=80, subjects=1, repeats=1, noise_sd=0.1)
    simulate_nsd(tmp_path, simulation, "mgh", masks=masks)
    label_directory = tmp_path / "nsddata/freesurfer/fsaverage/label"
    for hemisphere, path in paths.items():
        shutil.copyfile(path, label_directory / f"{hemisphere}.nsdgeneral.mgz")
    scores = fit_pixels(tmp_path).scores
    assert scores.vertex.tolist() == [*np.flatnonzero(masks[0]), *np.flatnonzero(masks[1])]
    assert scores.r[scores.roi == "V1d"].mean() > 0.7


def test_changed_betas_invalidate_the_cache_and_constant_betas_are_missing(
    datasets, tmp_path, monkeypatch
):
    monkeypatch.setattr("datamodules.readers.betas.store.MIN_CACHED_VALUES", 0)
    root = shutil.copytree(datasets / "nsd-fsaverage", tmp_path / "nsd")
    percent = load_data(root, nsd=NsdSettings(units="percent")).recording.subjects[0]
    before = load_data(root).recording.subjects[0]
    trials = before.rows[:5]
    assert not before.read_responses(trials).equal(percent.sessions.read_raw_responses(trials))
    for path in (root / SURFACE).glob("lh.betas_*"):
        values = nibabel.load(path).get_fdata(dtype=np.float32).copy()
        values[before.targets.vertex[0]], values[before.targets.vertex[1]] = np.nan, 0
        nibabel.MGHImage(values, np.eye(4)).to_filename(path)
    after = load_data(root).recording.subjects[0]
    assert after.responses[:, :2].isnan().all()
    assert after.responses[:, 2:].equal(before.responses[:, 2:])


def test_algonauts_submission_matches_the_test_score(datasets, tmp_path):
    root, run_dirs = datasets / "algonauts", (tmp_path / "subj01", tmp_path / "subj02")
    fit_metrics = fit_pixels(root, run_dirs[0], subjects=["subj01"]).metrics
    fit_pixels(root / "subj02", run_dirs[1])
    run_cli("submit", "--ckpt_path", *run_dirs, "--data.root", root, "--run_dir", tmp_path / "zip")
    with zipfile.ZipFile(tmp_path / "zip" / "submission.zip") as archive:
        submission = {name: np.load(archive.open(name)) for name in archive.namelist()}
    assert {name: (array.shape, array.dtype) for name, array in submission.items()} == {
        f"{subject}/{hemisphere}_pred_test.npy": ((24, vertex_count), np.float32)
        for subject, vertex_counts in (("subj01", (11, 13)), ("subj02", (10, 12)))
        for hemisphere, vertex_count in zip(("lh", "rh"), vertex_counts, strict=True)
    }
    expected = []
    for hemisphere in ("lh", "rh"):
        measured = np.load(root / f"subj01/test_split/test_fmri/{hemisphere}_test_fmri.npy")
        ceiling = np.load(root / f"subj01/test_split/noise_ceiling/{hemisphere}_noise_ceiling.npy")
        r = pearsonr(submission[f"subj01/{hemisphere}_pred_test.npy"], measured).statistic
        expected += list(np.minimum(100, 100 * r.clip(0) ** 2 / ceiling))
    test_metrics = ventralis.evaluate(ventralis.load(run_dirs[0]), root).metrics
    assert test_metrics["challenge_score"] == pytest.approx(np.mean(expected), abs=1e-3)
    assert test_metrics["challenge_score"] > 50
    assert test_metrics["left_out"]["subjects"] == ["subj02"]
    assert "challenge_score" not in fit_metrics


def test_test_image_of_another_subject_is_excluded_from_the_fit(datasets, tmp_path):
    root = shutil.copytree(datasets / "algonauts", tmp_path / "data")
    training_path = next((root / "subj01/training_split/training_images").glob("train-0007*"))
    name = training_path.stem.removeprefix("train-0007_")
    test_path = next((root / "subj02/test_split/test_images").glob("test-0001*"))
    test_path.rename(test_path.with_name(f"test-0001_{name}.png"))
    result = fit_pixels(root, tmp_path / "run")
    assert name not in read_matrix(tmp_path / "run/heldout.h5").index
    assert name not in ventralis.load(tmp_path / "run").trained_on
    assert result.metrics["left_out"]["images"]["test_image_of_another_subject"] >= 1


def test_algonauts_without_test_responses(datasets, tmp_path):
    root = shutil.copytree(datasets / "algonauts" / "subj01", tmp_path / "subj01")
    for name in ("test_fmri", "noise_ceiling"):
        shutil.rmtree(root / "test_split" / name)
    names = {np.int64(label): f"s{label}" for label in range(4)}
    np.save(root / "roi_masks/mapping_streams.npy", names)
    result = fit_pixels(root)
    assert result.scores.roi.iloc[1] == "PPA;s2"
    with pytest.raises(InputError, match="are missing"):
        ventralis.evaluate(result.model, root)


def drop_last_value(path):
    np.save(path, np.load(path)[:-1])


def create_file_remover(index):
    return lambda directory: sorted(directory.iterdir())[index].unlink()


def replace_grid(path):
    nibabel.Nifti1Image(np.ones((2, 3, 4)), np.eye(4)).to_filename(path)


IMAGES = "subj01/training_split/training_images"
RESPONSES = "subj01/training_split/training_fmri/rh_training_fmri.npy"
ROI_LABELS = "subj02/roi_masks/lh.streams_challenge_space.npy"
CEILINGS = "subj01/test_split/noise_ceiling/lh_noise_ceiling.npy"
MASK = "nsddata/ppdata/subj01/func1pt8mm/roi/nsdgeneral.nii.gz"
CORRUPTIONS = [
    ("algonauts", IMAGES, create_file_remover(3), ["119 images", "to 120"]),
    ("algonauts", IMAGES, create_file_remover(-1), ["120 images", "has 119"]),
    ("algonauts", RESPONSES, truncate_file, ["4,776 of 6,368 bytes"]),
    ("algonauts", RESPONSES, os.remove, ["is missing"]),
    ("algonauts", ROI_LABELS, drop_last_value, ["9 vertices", "has 10"]),
    ("algonauts", CEILINGS, drop_last_value, ["10 vertices", "has 11"]),
    ("nsd-fsaverage", f"{SURFACE}/rh.betas_session04.mgh", os.remove, ["session 4 of 4"]),
    ("nsd-fsaverage", f"{SURFACE}/lh.betas_session02.mgh", truncate_file, [" of 8,924 bytes"]),
    ("nsd-nifti", f"{VOLUME}/betas_session02.nii.gz", truncate_file, ["partial"]),
    ("nsd-hdf5", f"{VOLUME}/betas_session02.hdf5", truncate_file, ["truncated file"]),
    ("nsd-hdf5", "nsddata_stimuli/stimuli/nsd/nsd_stimuli.hdf5", truncate_file, ["truncated file"]),
    ("nsd-hdf5", "nsddata/experiments/nsd/nsd_expdesign.mat", truncate_file, ["Download"]),
    ("nsd-hdf5", MASK, replace_grid, ["(4, 6, 5)", "(2, 3, 4)"]),
]


@pytest.mark.parametrize(("data_format", "relative_path", "corrupt_file", "fragments"), CORRUPTIONS)
def test_corrupt_download_error_names_the_file_and_the_sizes(
    datasets, tmp_path, data_format, relative_path, corrupt_file, fragments
):
    root = shutil.copytree(datasets / data_format, tmp_path / "data")
    corrupt_file(root / relative_path)
    with pytest.raises(InputError) as error_info:
        fit_pixels(root, tmp_path / "run")
    for fragment in (str(root / relative_path), *fragments):
        assert fragment in str(error_info.value)
    assert not (tmp_path / "run").exists()


def test_pickled_roi_names_cannot_execute_code(datasets, tmp_path):
    root = shutil.copytree(datasets / "algonauts" / "subj01", tmp_path / "subj01")
    payload = DirectoryCreatingPickle(tmp_path / "executed")
    np.save(root / "roi_masks/mapping_streams.npy", {1: payload})
    with pytest.raises(InputError, match=r"mapping_streams\.npy"):
        load_data(root)
    assert not (tmp_path / "executed").exists()


def test_simulate_command_writes_only_to_an_empty_directory(tmp_path):
    run_cli("simulate", "table", tmp_path, "--images=20", "--targets=8", "--noise_sd=0.5")
    assert np.load(tmp_path / "responses.npy").shape == (120, 8)
    assert "not empty" in run_cli_expecting_error("simulate", "table", tmp_path)


def test_unknown_nsd_units_are_rejected():
    with pytest.raises(InputError, match=r"`data\.nsd\.units` is 'Z'"):
        NsdSettings(units="Z")
