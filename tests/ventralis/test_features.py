"""Users' own feature arrays, exported features and fitted weights."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import RidgeCV

import ventralis
from datamodules import ArrayDataModule, InputError, ResponseDataModule
from datamodules.io.feature_files import write_feature_file
from encoders import ReadoutEncoder, RidgeEncoder
from tests.helpers import (
    PIXEL_BACKBONE,
    create_pixel_model,
    read_matrix,
    read_scores,
    run_cli,
    run_cli_expecting_error,
    save_data,
    write_data,
    write_images,
)

RNG = np.random.default_rng(0)
FEATURES, WEIGHTS = RNG.standard_normal((120, 6)), RNG.standard_normal((6, 4))
RESPONSES = 3 + FEATURES @ WEIGHTS + 0.05 * RNG.standard_normal((120, 4))


def fit_arrays(model, features, rows=slice(100), run_dir=None):
    bands = {name: values[rows] for name, values in features.items()}
    return ventralis.fit(model, ArrayDataModule(RESPONSES[rows], features=bands), run_dir)


def test_arrays_alone_recover_the_planted_weights_and_predict_after_loading(tmp_path):
    bands = {"signal": FEATURES, "noise": RNG.standard_normal((120, 2, 3))}
    result = fit_arrays(RidgeEncoder(), bands, run_dir=tmp_path)
    assert result.scores.r.min() > 0.99
    assert result.scores.share_signal.min() > 0.95
    weights = result.model.get_weights()
    np.testing.assert_allclose(weights.bands["signal"], WEIGHTS, atol=0.05)
    np.testing.assert_allclose(weights.intercept, 3, atol=0.05)
    new_bands = {name: values[100:] for name, values in reversed(bands.items())}
    predicted = ventralis.predict(tmp_path, features=new_bands)
    np.testing.assert_allclose(predicted, RESPONSES[100:], atol=0.25)
    test_data = ArrayDataModule(RESPONSES, features=bands)
    metrics = ventralis.evaluate(tmp_path, test_data).metrics
    assert (metrics["n_images"], metrics["left_out"]["images"]) == (20, {"trained_on": 100})


def test_the_linear_readout_agrees_with_scikit_learn():
    model = fit_arrays(ReadoutEncoder(), {"a": FEATURES[:, :2], "b": FEATURES[:, 2:]}).model
    alphas = np.logspace(-3, 4, 15) * FEATURES[:100].var(0, ddof=1).sum()
    reference = RidgeCV(alphas, alpha_per_target=True).fit(FEATURES[:100], RESPONSES[:100])
    predicted = model.predict(features={"a": FEATURES[100:, :2], "b": FEATURES[100:, 2:]})
    np.testing.assert_allclose(predicted, reference.predict(FEATURES[100:]), atol=1e-4)


def test_missing_misshapen_and_unknown_arrays_are_refused():
    model = fit_arrays(RidgeEncoder(), {"signal": FEATURES}).model
    with pytest.raises(InputError, match="needs the feature array 'signal'"):
        model.predict(features={"other": FEATURES})
    with pytest.raises(InputError, match=r"shape \(6,\) per image, but '0' has \(5,\)"):
        model.predict(features={"signal": FEATURES[:, :5]})
    with pytest.raises(InputError, match=r"names sgnal, but .* are: signal"):
        fit_arrays(RidgeEncoder(arrays=["sgnal"]), {"signal": FEATURES})


def test_a_feature_file_beside_a_backbone_is_joined_by_name(tmp_path, capsys):
    """Target 0 follows the pixels, and target 1 a feature that only the file holds."""
    trials, responses = write_data(tmp_path, n_targets=2)
    names = sorted(set(trials.image))
    ratings = pd.Series(RNG.standard_normal(len(names)), names, name="rating")
    responses[:, 1] = ratings[trials.image]
    save_data(tmp_path, trials, responses)
    (tmp_path / "features").mkdir()
    ratings.sample(frac=1, random_state=0).to_csv(tmp_path / "features/r.csv", index_label="image")
    result = ventralis.fit(create_pixel_model(), tmp_path, tmp_path / "run", ensemble=2)
    assert result.scores.r.min() > 0.97
    predicted = ventralis.predict(result.run_dir, tmp_path / "images")
    np.testing.assert_allclose(predicted["1"], ratings[predicted.index], atol=0.1)
    assert ventralis.fit(create_pixel_model(arrays=[]), tmp_path).scores.r[1] < 0.5
    assert "takes no feature arrays" in capsys.readouterr().out


def test_weights_times_exported_features_equal_the_predictions(tmp_path):
    trials, responses = write_data(tmp_path, n_repeats=4)
    save_data(tmp_path, trials.assign(subject=["a", "b"] * 120), responses)
    taps = [{"layer": "output", "pool": pool, "band": "both"} for pool in (2, 4)]
    backbone = PIXEL_BACKBONE | {"taps": taps}
    model = ventralis.fit(RidgeEncoder([backbone], fields={"both": 2}), tmp_path).model
    features = ventralis.extract_features(tmp_path / "images", backbone)
    assert {key: values.shape for key, values in features.items()} == {
        "output:2": (60, 3, 2, 2),
        "output:4": (60, 3, 4, 4),
    }
    design = np.hstack([values.reshape(60, -1) for values in features.values()])
    weights = model.get_weights()
    predicted = design @ weights.bands["both"] + weights.intercept
    np.testing.assert_allclose(predicted, model.predict(tmp_path / "images"), atol=1e-4)


def test_extracted_features_equal_the_librarys_own(tmp_path):
    network = timm.create_model("test_resnet").eval()
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    images = RNG.integers(0, 256, (5, 32, 32, 3), np.uint8)
    taps = [{"layer": name, "pool": "none"} for name in ("layer2", "layer1")]
    backbone = {
        "name": "test_resnet",
        "weights": tmp_path / "weights.pt",
        "size_px": 32,
        "taps": taps,
    }
    actual = ventralis.extract_features(list(map(Image.fromarray, images)), backbone, "float32")
    mean, std = (np.array(network.pretrained_cfg[key]) for key in ("mean", "std"))
    inputs = torch.tensor((images / 255 - mean) / std).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = network.forward_intermediates(inputs, indices=[1, 2], intermediates_only=True)
    assert list(actual) == ["layer2", "layer1"]
    for values, reference in zip(actual.values(), reversed(expected), strict=True):
        np.testing.assert_allclose(values, reference, atol=1e-4)


def test_the_exported_files_give_the_scores_of_their_backbone(tmp_path):
    write_data(tmp_path)
    backbone = "{name: pixels, size_px: 8, taps: [{layer: output, pool: 2}]}"
    export = ["features", "--images", tmp_path / "images", "--backbone", backbone]
    run_cli(*export, "--run_dir", tmp_path / "export")
    flags = ["--data.root", tmp_path, "--report=false", "--model=encoders.RidgeEncoder"]
    run_cli("fit", *flags, "--model.backbones", f"[{backbone}]", "--run_dir", tmp_path / "network")
    feature_flag = f"--data.features={tmp_path / 'export/features'}"
    run_cli("fit", *flags, feature_flag, "--run_dir", tmp_path / "files")
    np.testing.assert_allclose(*(read_scores(tmp_path / name).r for name in ("files", "network")))
    predict = ["predict", "--ckpt_path", tmp_path / "files", "--images", tmp_path / "images"]
    assert "with --data.features" in run_cli_expecting_error(*predict)
    run_cli(*predict, feature_flag, "--run_dir", tmp_path / "predicted")
    expected = ventralis.predict(tmp_path / "network", tmp_path / "images")
    np.testing.assert_allclose(read_matrix(tmp_path / "predicted/predictions.h5"), expected, 1e-4)
    assert "finished run" in run_cli_expecting_error(*export, "--run_dir", tmp_path / "export")


def test_a_model_without_arrays_ignores_feature_files_that_lack_its_images(tmp_path):
    write_data(tmp_path / "data")
    model = ventralis.fit(create_pixel_model(), ResponseDataModule(tmp_path / "data")).model
    write_images(tmp_path / "images", 3)
    (tmp_path / "features").mkdir()
    write_feature_file(tmp_path / "features/other.npz", ["other.png"], np.ones((1, 2)))
    assert len(ventralis.predict(model, tmp_path / "images")) == 3
