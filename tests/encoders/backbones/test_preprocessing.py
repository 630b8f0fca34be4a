"""Images are resized with the network's own filter, and checkpoints keep what they used."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import open_clip
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import models, transforms

import encoders
import ventralis
from benchmarks.towers import create_images, save_published_weights, shrink_open_clip
from datamodules import InputError
from datamodules.image_inputs import load_stimuli
from encoders.backbones import BackboneSpec
from encoders.backbones.networks import load_network
from encoders.backbones.preprocessing import resolve_preprocessing
from tests.helpers import fit_pixels, read_matrix, run_cli, write_data

# torch and Pillow round differently, in each of the two passes of a resize.
MAX_PIXEL_ERROR = 2.01 / 255


@cache
def load_network_and_transform(name):
    """Return an untrained network, and its library's evaluation transform."""
    library, _, model_name = name.rpartition(":")
    is_open_clip = library == "open_clip"
    with shrink_open_clip(model_name.partition("/")[0], False) if is_open_clip else nullcontext():
        network = load_network(BackboneSpec(name, "untrained"))
    if library == "torchvision":
        return network, models.get_model_weights(model_name).IMAGENET1K_V1.transforms()
    if is_open_clip:
        config = open_clip.get_pretrained_cfg(*model_name.split("/"))
        options = {key: config[key] for key in ("mean", "std", "resize_mode", "interpolation")}
        return network, open_clip.image_transform(network.size_px, False, **options)
    config = timm.data.resolve_model_data_config(network.module)
    return network, timm.data.create_transform(**config)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.tv_in1k",
        "convnext_atto.d2_in1k",
        "torchvision:squeezenet1_1",
        "torchvision:efficientnet_b1",
        "open_clip:ViT-B-32/openai",
        "open_clip:PE-Core-T-16-384/meta",
    ],
)
@pytest.mark.slow
@given(
    height=st.integers(100, 600), width=st.integers(100, 600), crop=st.sampled_from([None, "auto"])
)
def test_pixels_equal_those_of_the_library_transform(name, height, width, crop):
    network, transform = load_network_and_transform(name)
    pixels = np.random.default_rng(0).integers(48, 208, (1, height, width, 3), np.uint8)
    _, pixel_format = resolve_preprocessing(BackboneSpec(name, crop=crop), network)
    actual = load_stimuli(pixels)[0].load_pixels(*pixel_format)
    image = Image.fromarray(pixels[0])
    if crop:
        expected = transform(image).permute(1, 2, 0) * torch.tensor(network.std)
        expected += torch.tensor(network.mean)
    else:
        resize = getattr(transform, "transforms", [transform])[0]
        image = transforms.Resize([network.size_px] * 2, resize.interpolation)(image)
        expected = torch.tensor(np.array(image)) / 255
    assert (actual / 255 - expected).abs().max() < MAX_PIXEL_ERROR


def test_the_cache_separates_filters():
    images = create_images(50)
    for interpolation in ("bicubic", "bilinear"):
        spec = BackboneSpec("pixels", size_px=20, interpolation=interpolation)
        resample = Image.Resampling[interpolation.upper()]
        expected = np.stack([Image.fromarray(image).resize((20, 20), resample) for image in images])
        actual = ventralis.extract_features(images, spec)["output"].transpose(0, 2, 3, 1)
        assert np.abs(actual - expected / 255).max() < MAX_PIXEL_ERROR


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crop": "auto"}, "no published transform"),
        ({"crop": "center"}, "at most 1, or auto"),
        ({"interpolation": "nearest"}, "bicubic or bilinear"),
        ({"transform_input": True}, "takes no transform_input"),
    ],
)
def test_invalid_preprocessing_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        ventralis.extract_features(create_images(8), {"name": "pixels"} | settings)


def remove_new_fields(value):
    """Make a checkpoint's settings and fingerprints look like those of format 1."""
    for key in ("interpolation", "transform_input") if isinstance(value, dict) else ():
        value.pop(key, None)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            remove_new_fields(item)


@pytest.mark.slow
@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_checkpoint_keeps_its_preprocessing(tmp_path, monkeypatch, is_trained, is_format_1):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    write_data(root := tmp_path / "data")
    settings = {"interpolation": "bicubic", "transform_input": False} if is_format_1 else {}
    path = save_published_weights("googlenet", "")[1]
    spec = BackboneSpec("torchvision:googlenet", path, 24, ["conv3"], **settings)
    phases = [{"epochs": 1, "batch_size": 32, "lr": 1e-3, "trunk": "all"}]
    model = (
        encoders.FinetuneEncoder(spec, phases, embedding=4, precision="float32")
        if is_trained
        else encoders.RidgeEncoder([spec], precision="float32")
    )
    expected = fit_pixels(root, tmp_path / "run", model).model.predict(root / "images")
    if is_format_1:
        remove_new_fields(checkpoint := torch.load(tmp_path / "run/model.ckpt"))
        torch.save(checkpoint, tmp_path / "run/model.ckpt")
    flags = "--ckpt_path", tmp_path / "run", "--images", root / "images"
    run_cli("predict", *flags, "--run_dir", tmp_path / "new")
    np.testing.assert_allclose(read_matrix(tmp_path / "new/predictions.h5"), expected, atol=1e-5)
    actual = encoders.load(tmp_path / "run").predict(root / "images")
    np.testing.assert_allclose(actual, expected, atol=1e-5)
