"""The shipped configs on real recordings."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pymatreader import read_mat
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr, zscore

import ventralis
from datamodules import ResponseDataModule
from encoders import BackboneSpec, RidgeEncoder, Tap
from encoders.spikes.trajectory import get_layer_taps
from numerics.rsa import compare_rdms, compute_rdm
from tests.helpers import read_matrix, read_scores, run_cli_process, save_data

pytestmark = pytest.mark.real_data


@pytest.mark.distributed
@pytest.mark.network
def test_nsd_results_match_on_one_and_two_ranks(real_data, tmp_path):
    root, single_dir, ddp_dir = real_data / "nsd_rois", tmp_path / "single", tmp_path / "ddp"
    run_cli_process("fit", "-c", "fmri/ridge", "--data.root", root, "--run_dir", ddp_dir, n_ranks=2)
    result = ventralis.fit("fmri/ridge", root, single_dir)
    subject = result.metrics["by_subject"]["subj01"]
    assert 0.54 <= subject["mean_r"] < subject["mean_ceiling_r"] < 0.73
    scores, ddp_scores = read_scores(single_dir), read_scores(ddp_dir)
    coverage_difference = (scores.pop("coverage_90") - ddp_scores.pop("coverage_90")).abs()
    pd.testing.assert_frame_equal(scores, ddp_scores, atol=1e-4)
    heldout = read_matrix(single_dir / "heldout.h5")
    pd.testing.assert_frame_equal(heldout, read_matrix(ddp_dir / "heldout.h5"), atol=1e-4)
    # Coverage is a count, so rounding changes it only through errors at the interval's bound.
    errors = (heldout - read_matrix(single_dir / "heldout.h5", "measured")).abs().to_numpy()
    trial_counts = pd.read_csv(root / "trials.csv").groupby(["image", "subject"]).size().unstack()
    repeat_counts = torch.tensor(trial_counts.loc[heldout.index, scores.subject].to_numpy())
    half_width = ventralis.load(single_dir).intervals.get_half_width(1 / repeat_counts).numpy()
    boundary_counts = (np.abs(errors - half_width) < 2e-5).sum(0)
    count_difference = (coverage_difference * scores.n_images).round()
    assert (count_difference <= boundary_counts)[scores.r.notna()].all()
    assert scores.groupby("roi").share_early.mean().idxmax() == "early"

    ventralis.predict(ventralis.load(ddp_dir), real_data / "coco100/val2017", tmp_path / "predict")
    predictions = read_matrix(tmp_path / "predict/predictions.h5")
    assert predictions.shape == (50, 96)
    np.testing.assert_array_equal(predictions.isna().any(), ddp_scores.r.isna())


@pytest.mark.network
def test_digits_accuracy_on_thousands_of_voxels(real_data):
    r = ventralis.fit("fmri/ridge", real_data / "digits69").scores.r
    assert r.notna().sum() == 3092
    assert r.nlargest(100).mean() > 0.74  # The score of ridge regression on pixels
    assert r.mean() == pytest.approx(0.217, abs=0.005)


def test_cross_validation_and_test_splits_rank_models_equally(real_data, tmp_path):
    root = real_data / "digits69"
    names = pd.read_csv(root / "trials.csv")["image"]
    test_folds = np.random.default_rng(0).permutation(100) % 5
    backbones = [BackboneSpec("pixels", size_px=28, taps=[Tap("output", "none")])]
    factories = {
        "ridge": partial(RidgeEncoder, backbones),
        "overfitted": partial(RidgeEncoder, backbones, alphas=[0.01]),
        "underfitted": partial(RidgeEncoder, backbones, alphas=[1e4]),
        "20 axes": partial(RidgeEncoder, backbones, alphas=[0], max_axes=20),
    }
    r = pd.DataFrame(0.0, list(factories), ["folds", "test"])
    for name, create_model in factories.items():
        r.loc[name, "folds"] = ventralis.fit(create_model(), root).scores.r.mean(skipna=False)
        for fold in range(5):
            splits = {"image": names, "split": np.where(test_folds == fold, "test", "train")}
            pd.DataFrame(splits).to_csv(tmp_path / "splits.csv", index=False)
            data = ResponseDataModule(root, splits=tmp_path / "splits.csv")
            model = ventralis.fit(create_model(), data).model
            r.loc[name, "test"] += ventralis.evaluate(model, data).scores.r.mean(skipna=False) / 5
    print(r.round(3))
    # "ridge" and "underfitted" tie to within 0.003 in both columns, so their order is not tested.
    assert r.drop("underfitted").rank().nunique(axis=1).eq(1).all()
    assert r.drop("ridge").rank().nunique(axis=1).eq(1).all()
    np.testing.assert_allclose(r["folds"], r["test"], atol=0.015)


@pytest.mark.network
def test_removed_session_offsets_change_neither_r_nor_the_ceiling(real_data, tmp_path):
    """The targets are subject 1's ROI means, and 20 copies with the noise of single voxels."""
    rng, source = np.random.default_rng(0), real_data / "nsd_rois"
    trials = pd.read_csv(source / "trials.csv").query("subject == 'subj01'")
    roi_means = np.load(source / "responses.npy")[trials.index]
    roi_means = zscore(roi_means[:, ~np.isnan(roi_means).all(0)], nan_policy="omit")
    copies = np.tile(roi_means, 20)
    noisy_copies = zscore(copies + rng.normal(0, 4, copies.shape), nan_policy="omit")
    unshifted = np.hstack([roi_means, noisy_copies])
    shifted = unshifted + rng.standard_normal((41, unshifted.shape[1]))[trials["session"]]
    is_noisy = np.arange(unshifted.shape[1]) >= roi_means.shape[1]
    (tmp_path / "images").symlink_to(source / "images")
    means = {}
    for name, responses, columns in (
        ("absent", unshifted, ["image"]),
        ("removed", shifted, ["image", "session"]),
        ("kept", shifted, ["image"]),
    ):
        save_data(tmp_path, trials[columns], responses)
        scores = ventralis.fit("fmri/ridge", tmp_path).scores
        means[name] = scores[["r", "ceiling_r"]].groupby(is_noisy).mean()
    print(pd.concat(means).round(4))
    np.testing.assert_allclose(means["removed"], means["absent"], atol=0.01)
    assert (means["kept"]["r"] < 0.8 * means["absent"]["r"]).all()


@pytest.mark.network
def test_v4_spike_count_accuracy(real_data):
    metrics = ventralis.fit("spikes/ridge", real_data / "v4_210325").metrics
    assert 0.62 <= metrics["mean_r"] < metrics["mean_ceiling_r"]


@pytest.mark.network
def test_rsa_of_resnet18_and_monkey_it_matches_scipy(real_data):
    variables = read_mat(real_data / "it92/Kriegeskorte_Neuron2008_supplementalData.mat")
    images = [Image.fromarray(pixels) for pixels in variables["stimuli_92objs"]["image"]]
    monkey_rdm = variables["RDMs_mIT_hIT_fig1"]["RDM"][0]
    spec = BackboneSpec("resnet18.tv_in1k", crop=0.875, interpolation="bicubic")
    spec.taps = get_layer_taps(spec)
    rho_by_layer = []
    for index, maps in enumerate(ventralis.extract_features(images, spec, "float32").values()):
        features = torch.as_tensor(maps).flatten(1)
        rho = compare_rdms(compute_rdm(features), torch.tensor(squareform(monkey_rdm)))
        rho_by_layer.append(rho)
        if index in (4, 16):
            expected = spearmanr(pdist(features, "correlation"), monkey_rdm).statistic
            assert rho == pytest.approx(expected, abs=1e-6)
    print("Spearman's rho by layer:", np.round(rho_by_layer, 2))
    assert max(rho_by_layer[9:]) > max(rho_by_layer[:5])
