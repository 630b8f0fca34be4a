"""The feature cache, and the backbone state in a checkpoint."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch import nn

import ventralis
from datamodules import InputError
from datamodules.images import Stimulus, release_pixels
from datamodules.io.image_files import find_images, open_stimuli
from encoders import BackboneSpec, MeaningEncoder, RidgeEncoder, Tap
from encoders.features import FeaturePipeline
from tests.helpers import (
    build_command,
    build_fit_args,
    read_matrix,
    read_scores,
    run_cli,
    run_cli_expecting_error,
    run_fit_command,
    write_data,
    write_images,
)
from tests.scenes import simulate_scenes

SPEC = BackboneSpec("test_resnet", "untrained", 32, [Tap("layer1", 2), Tap("layer2", "none")])


@pytest.fixture
def extract(tmp_path, empty_cache, monkeypatch):
    """A function that returns the features of five images, and the names of those it decoded."""
    write_images(tmp_path / "images", 5)
    decoded_names, load_pixels = [], Stimulus.load_pixels

    def record_name(stimulus, *args, **kwargs):
        decoded_names.append(stimulus.name)
        return load_pixels(stimulus, *args, **kwargs)

    def extract_features(spec=SPEC, precision="float32"):
        decoded_names.clear()
        pipeline = FeaturePipeline([spec], precision)
        stimuli = open_stimuli(find_images(tmp_path / "images"))
        return pipeline.read_features(stimuli, pipeline.features), sorted(decoded_names)

    monkeypatch.setattr(Stimulus, "load_pixels", record_name)
    return extract_features


def test_the_cache_is_keyed_by_image_content(extract, tmp_path):
    first, decoded_names = extract()
    assert len(decoded_names) == 5
    (tmp_path / "images/img1.png").rename(tmp_path / "images/renamed.png")
    second, decoded_names = extract()
    assert decoded_names == []
    assert second.equal(first.roll(-1, 0))
    write_images(tmp_path / "other", 2, seed=1)
    shutil.copy(tmp_path / "other/img2.png", tmp_path / "images")
    third, decoded_names = extract()
    assert decoded_names == ["img2.png"]
    assert (third != second).any(1).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    "change",
    [
        {"spec": replace(SPEC, size_px=48)},
        {"spec": replace(SPEC, seed=1)},
        {"spec": replace(SPEC, std=0.1)},
        {"spec": replace(SPEC, taps=[Tap("layer1", 1)])},
        {"spec": replace(SPEC, taps=[Tap("layer3", 2)])},
        {"precision": "bfloat16"},
    ],
)
def test_any_change_of_settings_misses_the_cache(extract, change):
    extract()
    assert len(extract(**change)[1]) == 5


def test_an_unpooled_bfloat16_tap_is_cached_exactly_in_two_bytes_per_value(tmp_path, empty_cache):
    write_images(tmp_path / "images", 3)
    stimuli = open_stimuli(find_images(tmp_path / "images"))
    old_paths = set(empty_cache.rglob("*.data"))
    pipeline = FeaturePipeline([replace(SPEC, taps=[Tap("layer1", "none")])], "bfloat16")
    byte_count = pipeline.count_uncached_bytes(stimuli)
    computed, cached = (pipeline.read_features(stimuli, pipeline.features) for _ in range(2))
    (path,) = set(empty_cache.rglob("*.data")) - old_paths
    assert path.stat().st_size == byte_count == 2 * computed.numel()
    assert cached.dtype == torch.float32
    assert cached.equal(computed)


def test_a_module_hits_the_cache_until_its_weights_or_layers_change(extract):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    spec = BackboneSpec("mine", module=network, size_px=8)
    assert [len(extract(spec)[1]) for _ in range(2)] == [5, 0]
    network[0].bias.data += 1
    assert len(extract(spec)[1]) == 5
    network[1] = nn.Tanh()
    assert len(extract(spec)[1]) == 5


def test_features_of_another_decoder_version_are_not_reused(extract, monkeypatch):
    extract()
    monkeypatch.setattr("encoders.features.pipeline.DECODER_VERSION", 0)
    assert len(extract()[1]) == 5


@pytest.mark.parametrize(("suffix", "kept_bytes"), [(".data", 0), (".data", -8), (".index", 20)])
def test_a_truncated_entry_is_recomputed(extract, empty_cache, suffix, kept_bytes):
    expected, _ = extract()
    for path in empty_cache.rglob(f"*{suffix}"):
        path.write_bytes(path.read_bytes()[:kept_bytes])
    actual, decoded_names = extract()
    assert len(decoded_names) == 5
    assert actual.equal(expected)
    assert extract()[1] == []


@pytest.mark.usefixtures("empty_cache")
def test_an_image_that_changes_during_a_run_is_not_cached(tmp_path):
    write_images(tmp_path, 1)
    stimuli = open_stimuli(find_images(tmp_path))
    write_images(tmp_path, 1, seed=1)
    release_pixels(stimuli)
    with pytest.raises(InputError, match="changed"):
        FeaturePipeline([SPEC]).cache_features(stimuli)


@pytest.mark.subprocess
@pytest.mark.usefixtures("empty_cache")
def test_two_processes_share_one_cache(tmp_path):
    write_data(tmp_path, 200)
    run_dirs, flags = [tmp_path / "a", tmp_path / "b"], ("--data.batch_size=2", "--report=false")
    commands = [build_command(*build_fit_args(tmp_path, run_dir, *flags)) for run_dir in run_dirs]
    processes = list(map(subprocess.Popen, commands))
    assert [process.wait(600) for process in processes] == [0, 0]
    pd.testing.assert_frame_equal(*map(read_scores, run_dirs))
    assert read_scores(run_dirs[0]).r.min() > 0.98


def create_backbones(weights, **settings):
    return [{"name": "test_resnet", "weights": str(weights), "size_px": 32, **settings}]


def test_a_checkpoint_holds_only_the_hash_of_a_weights_file(tmp_path):
    write_data(tmp_path, 20)
    path, moved_path, run_dir = tmp_path / "weights.pth", tmp_path / "moved.pth", tmp_path / "run"
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    model = ventralis.fit(RidgeEncoder(create_backbones(path)), tmp_path, run_dir).model
    expected = model.predict(tmp_path / "images")
    assert (run_dir / "model.ckpt").stat().st_size < path.stat().st_size / 10

    path.rename(moved_path)
    with pytest.raises(InputError, match="no weights file"):
        ventralis.load(run_dir)
    torch.manual_seed(123)
    torch.save(timm.create_model("test_resnet").state_dict(), path)
    with pytest.raises(InputError, match="Use the weights that it was fitted with"):
        ventralis.load(run_dir)
    flags = "--ckpt_path", run_dir, "--images", tmp_path / "images", "--run_dir", tmp_path / "out"
    run_cli("predict", *flags, "--model.backbones", json.dumps(create_backbones(moved_path)))
    pd.testing.assert_frame_equal(read_matrix(tmp_path / "out/predictions.h5"), expected)


def test_untrained_weights_are_reported_stay_frozen_and_are_saved(tmp_path, capsys, monkeypatch):
    write_data(tmp_path, 20)
    init_args = {"backbones": create_backbones("untrained")}
    config = {"class_path": "encoders.RidgeEncoder", "init_args": init_args}
    run_dir = run_fit_command(tmp_path, tmp_path / "run", "--report=false", model=config)
    assert "untrained weights" in capsys.readouterr().out
    expected = ventralis.load(run_dir).predict(tmp_path / "images")

    monkeypatch.setenv("VENTRALIS_CACHE", str(tmp_path / "new_cache"))
    model = ventralis.load(run_dir, backbones=create_backbones("untrained", seed=1)).train()
    pd.testing.assert_frame_equal(model.predict(tmp_path / "images"), expected)


@pytest.mark.parametrize("ensemble", [1, 2])
def test_a_run_with_a_module_loads_only_with_the_same_module(tmp_path, ensemble):
    write_data(tmp_path, 60)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Identity())
    original_bias, images, run_dir = network[0].bias.data, tmp_path / "images", tmp_path / "run"
    model = RidgeEncoder([BackboneSpec("mine", module=network, size_px=8)])
    result = ventralis.fit(model, tmp_path, run_dir, ensemble=ensemble)
    assert result.metrics["mean_r"] > 0.9
    expected = ventralis.load(run_dir, modules={"mine": network}).predict(images)

    network[0].bias.data = original_bias + 1
    new_images = np.full((1, 8, 8, 3), 77, np.uint8)
    unaffected = result.model.predict(new_images)
    with pytest.raises(InputError, match="other weights"):
        ventralis.load(run_dir, modules={"mine": network})
    network[0].bias.data = original_bias
    loaded = ventralis.load(run_dir, modules={"mine": network})
    pd.testing.assert_frame_equal(loaded.predict(new_images), unaffected)
    pd.testing.assert_frame_equal(result.model.predict(images), expected)

    with pytest.raises(InputError, match="other features"):
        ventralis.load(run_dir, modules={"mine": nn.Sequential(network[0], nn.ReLU())})
    flags = "--ckpt_path", run_dir, "--images", images, "--run_dir", tmp_path / "out"
    assert "modules={'mine': module}" in run_cli_expecting_error("predict", *flags)


@pytest.mark.parametrize("dense", [False, True])
def test_a_meaning_model_accepts_a_module(tmp_path, dense):
    root, network = simulate_scenes(tmp_path / "data"), nn.AvgPool2d(4)
    spec = BackboneSpec("mine", module=network, size_px=32 if dense else 4)
    model = MeaningEncoder([spec], dense=dense, patch_px=128)
    ventralis.fit(model, root, tmp_path / "run")
    images = sorted((root / "images").iterdir())[:1]
    loaded = ventralis.load(tmp_path / "run", modules={"mine": network})
    np.testing.assert_equal(loaded.predict(images), model.predict(images))
    with pytest.raises(InputError, match="other features"):
        ventralis.load(tmp_path / "run", modules={"mine": nn.MaxPool2d(4)})
