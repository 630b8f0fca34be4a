"""torchvision's classifiers and open_clip's towers give their library's own features."""

import re

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import save_file
from torchvision import models

from benchmarks.towers import (
    compare_features,
    create_images,
    save_published_weights,
    shrink_open_clip,
)
from datamodules import InputError
from encoders.backbones import Backbone, BackboneSpec, Tap
from encoders.backbones.networks import load_network
from encoders.backbones.torchvision_loader import load_torchvision
from encoders.checkpoint import upgrade_backbone_settings

SLOW_BACKBONES = [
    "torchvision:inception_v3",
    "torchvision:mobilenet_v3_small",
    "torchvision:swin_v2_t",
    "torchvision:vit_b_32",
    "open_clip:coca_ViT-B-32/laion2b_s13b_b90k",
    "open_clip:roberta-ViT-B-32/laion2b_s12b_b32k",
    "open_clip:MobileCLIP2-S0/dfndr2b",
    "open_clip:PE-Core-T-16-384/meta",
    "open_clip:mammut2-naflex_ViT-B-32",
]


def load_backbone(name, weights="untrained", **settings):
    spec = BackboneSpec(name, weights, **settings)
    return Backbone(spec, load_network(spec), "float32")


@pytest.fixture(autouse=True)
def _isolate_torch_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        "torchvision:squeezenet1_1",
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_BACKBONES),
    ],
)
def test_features_equal_those_of_the_library(tmp_path, name):
    layers, error = compare_features(name, tmp_path)
    assert len(layers) >= 3
    assert error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["googlenet", "densenet121", "mnasnet0_5"])
def test_a_weights_file_gives_the_pretrained_network(tmp_path, name):
    weights, path = save_published_weights(name, "")
    state = torch.load(path)
    if name == "densenet121":  # The published file has older key names, and no batch counts.
        state = {key: value for key, value in state.items() if value.is_floating_point()}
        state = {re.sub(r"(layer\d+\.\D+)([12])\.", r"\1.\2.", k): v for k, v in state.items()}
        assert "features.denseblock1.denselayer1.norm.1.weight" in state
        torch.save(state, path)
    save_file({k: v for k, v in state.items() if "aux" not in k}, tmp_path / "own.safetensors")
    inputs = torch.randn(1, 3, 64, 64)
    expected = models.get_model(name, weights=weights).eval()(inputs)
    sources = "pretrained", path, tmp_path / "own.safetensors"
    networks = [load_network(BackboneSpec(f"torchvision:{name}", source)) for source in sources]
    assert len({network.weights_digest for network in networks}) == 1
    for network in networks:
        assert network.module.eval()(inputs).equal(expected)


def test_a_classifier_has_stages_and_its_published_preprocessing(monkeypatch):
    monkeypatch.setattr("encoders.backbones.torchvision_loader.hash_weights", lambda _: "")
    expected = {
        "efficientnet_b1": (240, 0.485, "bicubic"),
        "efficientnet_b1/IMAGENET1K_V2": (240, 0.485, "bilinear"),
        "efficientnet_v2_l": (480, 0.5, "bicubic"),
        "vit_h_14": (518, 0.485, "bicubic"),
        "vit_h_14/IMAGENET1K_SWAG_LINEAR_V1": (224, 0.485, "bicubic"),
    }
    for name, (size_px, mean, interpolation) in expected.items():
        with torch.device("meta"):
            network = load_torchvision(BackboneSpec(f"torchvision:{name}", "untrained"))
        assert (network.size_px, network.mean[0]) == (size_px, mean)
        assert network.interpolation == interpolation
        assert len(network.stages) >= 4


@pytest.mark.slow
def test_a_vit_takes_its_size_from_the_file_and_can_be_resized(tmp_path):
    model = models.vit_b_32(image_size=64, num_classes=3)
    torch.save(model.state_dict(), path := tmp_path / "own.pth")
    assert load_network(BackboneSpec("torchvision:vit_b_32", path)).size_px == 64
    taps = [Tap("encoder.layers.encoder_layer_0", "none")]
    backbone = load_backbone("torchvision:vit_b_32", path, size_px=96, taps=taps)
    assert backbone.shapes == [(768, 3, 3)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torchvision:quantized_resnet18", "only the image classifiers"),
        ("torchvision:fasterrcnn_resnet50_fpn", "only the image classifiers"),
        ("torchvision:r3d_18", "only the image classifiers"),
        ("torchvision:resnet50/DEFAULT", "IMAGENET1K_V1, IMAGENET1K_V2"),
        ("open_clip:CLAP-HTSAT-tiny", "no separate image tower"),
        ("open_clip:naflexgenlip_test", "no separate image tower"),
    ],
)
def test_other_kinds_of_models_are_refused_by_name(name, message):
    with pytest.raises(InputError, match=f"'{name}'.*{message}"):
        load_network(BackboneSpec(name, "untrained"))


def test_the_published_file_of_other_weights_needs_their_name(tmp_path):
    path = tmp_path / models.RegNet_Y_16GF_Weights.IMAGENET1K_SWAG_E2E_V1.url.rpartition("/")[2]
    path.touch()
    with pytest.raises(InputError, match="Set name to 'torchvision:regnet_y_16gf/IMAGENET1K_SWAG"):
        load_network(BackboneSpec("torchvision:regnet_y_16gf", path))


@pytest.mark.parametrize(
    ("name", "settings", "tag"),
    [
        ("ViT-B-16-SigLIP", {}, "webli"),
        ("MobileCLIP-S1", {"mean": 0}, "datacompdr"),
        ("ViT-L-14", {}, "laion2b_s32b_b82k"),  # Its other tags use the defaults.
    ],
)
def test_a_file_needs_a_tag_if_a_published_one_has_another_mean(tmp_path, name, settings, tag):
    (path := tmp_path / "weights.pt").touch()
    with pytest.raises(InputError, match=f"'open_clip:{name}/TAG'.*{tag}.*both mean and std"):
        load_network(BackboneSpec(f"open_clip:{name}", path, **settings))


@pytest.mark.slow
def test_a_file_gets_the_mean_of_its_tag_its_settings_or_its_format_1_checkpoint(tmp_path):
    name, path = "open_clip:PE-Core-T-16-384", tmp_path / "weights.pt"
    with shrink_open_clip("PE-Core-T-16-384", keep_hf_text=False):
        torch.save(open_clip.create_model("PE-Core-T-16-384").state_dict(), path)
        saved_settings = upgrade_backbone_settings({"name": name, "weights": str(path)})
        for spec, expected in [
            (BackboneSpec(f"{name}/meta", path), (0.5, 0.5)),
            (BackboneSpec(name, path, mean=0, std=1), (0, 1)),
            (BackboneSpec(**saved_settings), (0.48145466, 0.26862954)),
        ]:
            network = load_network(spec)
            assert (network.mean[0], network.std[0]) == expected


@pytest.mark.slow
def test_the_queries_of_an_attention_pooler_are_no_grid():
    with shrink_open_clip("coca_ViT-B-32", True), pytest.raises(InputError, match="pool: none"):
        load_backbone("open_clip:coca_ViT-B-32", taps=["attn_pool"])


@pytest.mark.slow
def test_a_tower_without_its_text_model_resizes_and_loads_whole(tmp_path):
    name, path = "roberta-ViT-B-32", tmp_path / "weights.pt"
    with shrink_open_clip(name, keep_hf_text=False):
        torch.save(state := open_clip.create_model(name).state_dict(), path)
        reference = open_clip.create_model(name, str(path), force_image_size=64).eval()
    with shrink_open_clip(name, keep_hf_text=True):
        backbone = load_backbone(f"open_clip:{name}", path, size_px=64, taps=["output"])
        pixels = torch.tensor(create_images(64))
        expected = reference.visual(backbone.network.normalize_pixels(pixels))
        np.testing.assert_allclose(backbone(pixels)[0], expected.detach(), atol=1e-4)
        del state["visual.proj"]
        torch.save(state, path)
        with pytest.raises(InputError, match=r"visual\.proj"):
            load_backbone(f"open_clip:{name}", path)
