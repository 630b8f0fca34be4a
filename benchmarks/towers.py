"""Features of each kind of torchvision classifier and open_clip tower, against the library's own.

`python -m benchmarks.towers NAME...` checks only the named backbones. The weights are random, and
open_clip's transformers have four blocks.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import open_clip
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import models
from torchvision.transforms.functional import normalize

from benchmarks.families import TOLERANCE, compute_error
from benchmarks.timing import create_scratch_directory, print_header, print_row
from datamodules import InputError
from encoders.backbones import BackboneSpec, Tap
from ventralis import extract_features

_TORCHVISION_MODELS = """
alexnet vgg11_bn resnet18 resnet50/IMAGENET1K_V2 resnext50_32x4d wide_resnet50_2 densenet121
squeezenet1_0 squeezenet1_1 googlenet inception_v3 mobilenet_v2 mobilenet_v3_small
mobilenet_v3_large mnasnet0_5 shufflenet_v2_x0_5 efficientnet_b0 efficientnet_b3 efficientnet_v2_s
regnet_x_400mf regnet_y_400mf convnext_tiny vit_b_32 vit_b_16/IMAGENET1K_SWAG_E2E_V1 swin_t
swin_v2_t maxvit_t
"""
_OPEN_CLIP_MODELS = """
RN50/openai ViT-B-32/openai ViT-M-16-alt ViT-L-14-CLIPA/datacomp1b coca_ViT-B-32/laion2b_s13b_b90k
coca2_ViT-B-32 coca_roberta-ViT-B-32 mammut2_ViT-B-32 mammut_ViT-L-14 mammut2-naflex_ViT-B-32
roberta-ViT-B-32/laion2b_s12b_b32k nllb-clip-base-siglip/v1 convnext_tiny EVA01-g-14
EVA02-B-16/merged2b_s8b_b131k ViT-B-16-SigLIP/webli ViT-B-16-SigLIP2-naflex/webli naflex_ViT-B-32
moderntext-naflex_ViT-B-32 ViTamin-S/datacomp1b MobileCLIP-S1/datacompdr MobileCLIP2-S0/dfndr2b
MobileCLIP-B/datacompdr PE-Core-T-16-384/meta PE-Core-B-16/meta swin_base_patch4_window7_224
vit_medium_patch16_gap_256 vit_relpos_medium_patch16_cls_224
"""
_BLOCK_COUNT = 4
_SMALL_TEXT_CONFIG = {"context_length": 4, "vocab_size": 8, "heads": 1, "layers": 1}
Comparison = tuple[list[str], float]  # The default taps, and the largest relative error


def create_images(size_px: int) -> Any:
    """Return (2, size_px, size_px, 3) uint8 noise with structure at a coarse and a fine scale."""
    generator = np.random.default_rng(0)
    coarse = generator.integers(0, 192, (2, 7, 7, 3), np.uint8)
    images = np.stack([Image.fromarray(image).resize((size_px, size_px)) for image in coarse])
    return images + generator.integers(0, 64, images.shape, np.uint8)


@torch.no_grad()
def randomize_model(model: nn.Module, size_px: int) -> None:
    """Perturb constant parameters, and calibrate batch norms so that no layer ignores its input."""
    for values in model.eval().parameters():
        if values.min() == values.max():
            values.add_(torch.randn_like(values) * 0.1)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(torch.tensor(create_images(size_px)).permute(0, 3, 1, 2) / 64 - 2)
    for norm in norms:
        norm.eval().running_var.add_(0.25 * norm.running_var.mean())  # type: ignore[union-attr]


def save_published_weights(name: str, tag: str) -> tuple[Any, Path]:
    """Save random weights where torchvision caches the published ones. Return both."""
    weights = models.get_model_weights(name)[tag or "IMAGENET1K_V1"]
    size_px = weights.transforms().crop_size[0]
    options: dict[str, Any] = {"image_size": size_px} if name.startswith("vit") else {}
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    torch.manual_seed(0)
    randomize_model(model := models.get_model(name, **options), size_px)
    path = Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), path)
    return weights, path


@torch.no_grad()
def compare_torchvision(backbone: str, directory: Path) -> Comparison:
    """Compare the features from a weights file with those of torchvision's pretrained model."""
    name, _, tag = backbone.removeprefix("torchvision:").partition("/")
    with patch.dict(os.environ, TORCH_HOME=str(directory)):
        weights, path = save_published_weights(name, tag)
        model, transform = models.get_model(name, weights=weights).eval(), weights.transforms()
    images = create_images(transform.crop_size[0])
    extract = partial(_extract_taps, images, backbone, path)
    layers, outputs = list(extract([])), {}
    for layer in layers:
        model.get_submodule(layer).register_forward_hook(
            lambda _, __, output, layer=layer: outputs.update({layer: output.clone()})
        )
    expected = {("output", "none"): model(_normalize_images(images, transform.mean, transform.std))}
    for layer, output in outputs.items():
        if name.startswith("vit"):
            expected[layer, "class"] = output[:, 0]
            output = output[:, 1:].mT.unflatten(2, (model.image_size // model.patch_size, -1))
        expected[layer, "none"] = output.permute(0, 3, 1, 2) if name.startswith("swin") else output
    return layers, _compute_largest_error(extract, expected)


@contextmanager
def shrink_open_clip(name: str, keep_hf_text: bool) -> Iterator[None]:
    """Reduce the depth of a model's config, except for a text tower from Hugging Face if kept."""
    config = open_clip.get_model_config(name)
    vision, trunk_name = config["vision_cfg"], config["vision_cfg"].get("timm_model_name", "")
    if trunk_name.startswith(("vit_", "eva", "naflex")):
        vision["timm_model_kwargs"] = vision.get("timm_model_kwargs", {}) | {"depth": _BLOCK_COUNT}
    elif isinstance(vision.get("layers"), int):
        vision["layers"] = _BLOCK_COUNT
    for key in config.keys() & {"text_cfg", "multimodal_cfg"}:
        if not (keep_hf_text and "hf_model_name" in config[key]):
            config[key] = _SMALL_TEXT_CONFIG | {"width": config["embed_dim"]}
    config["custom_text"] = True
    with patch.dict(open_clip.factory._MODEL_CONFIGS, {name: config}):
        yield


@torch.no_grad()
def compare_open_clip(backbone: str, directory: Path) -> Comparison:
    """Compare the features from a weights file with those of open_clip's model for the tag."""
    name, _, tag = backbone.removeprefix("open_clip:").partition("/")
    tag_config = open_clip.get_pretrained_cfg(name, tag)
    torch.manual_seed(0)
    with shrink_open_clip(name, keep_hf_text=False):
        has_quick_gelu = tag_config.get("quick_gelu", False)
        model = open_clip.create_model(
            name, force_quick_gelu=has_quick_gelu, force_preprocess_cfg=tag_config
        ).eval()
    visual, config = model.visual, model.visual.preprocess_cfg
    images = create_images(int(np.max(config["size"])))
    randomize_model(visual, images.shape[1])
    torch.save(model.state_dict(), path := directory / "weights.pt")
    inputs = _normalize_images(images, config["mean"], config["std"])
    has_class_token = hasattr(visual, "class_embedding") or (
        getattr(getattr(visual, "trunk", None), "cls_token", None) is not None
    )
    reference = visual.forward_intermediates(inputs, output_extra_tokens=has_class_token)
    maps = reference["image_intermediates"]
    indices = list(range(len(maps)))[:: -max(1, len(maps) // 4)][:4][::-1]
    with shrink_open_clip(name, keep_hf_text=True):
        extract = partial(_extract_taps, images, backbone, path)
        layers, expected = list(extract([])), {("output", "none"): reference["image_features"]}
        for layer, index in zip(layers, indices, strict=True):
            expected[layer, "none"] = maps[index]
            if has_class_token:
                expected[layer, "class"] = reference["image_intermediates_prefix"][index][:, 0]
        return layers, _compute_largest_error(extract, expected)


def compare_features(backbone: str, directory: Path) -> Comparison:
    """Return the default taps of a backbone, and the largest error of them and of its output."""
    compare = compare_torchvision if backbone.startswith("torchvision:") else compare_open_clip
    return compare(backbone, directory)


def _normalize_images(images: Any, mean: Any, std: Any) -> Tensor:
    inputs: Tensor = normalize(torch.tensor(images).permute(0, 3, 1, 2) / 255, mean, std)
    return inputs.contiguous()


def _extract_taps(images: Any, backbone: str, path: Path, taps: list[Tap]) -> dict[str, Any]:
    return extract_features(images, BackboneSpec(backbone, str(path), taps=taps), "float32")


def _compute_largest_error(
    extract: Callable[[list[Tap]], dict[str, Any]], expected: dict[Any, Tensor]
) -> float:
    actual = extract([Tap(layer, pool) for layer, pool in expected])
    return max(map(compute_error, actual.values(), expected.values()))


def main() -> None:
    backbones = sys.argv[1:] or [
        *(f"torchvision:{name}" for name in _TORCHVISION_MODELS.split()),
        *(f"open_clip:{name}" for name in _OPEN_CLIP_MODELS.split()),
    ]
    errors = []
    print_header(["Backbone", "Default taps", "Largest relative error"])
    for backbone in backbones:
        with create_scratch_directory() as directory:
            try:
                layers, error = compare_features(backbone, directory)
                errors.append(error)
                print_row([backbone, " ".join(layers), f"{error:.0e}"])
            except InputError as refusal:
                print_row([backbone, refusal, "refused"])
    equal_count = sum(error <= TOLERANCE for error in errors)
    print(
        f"\n{equal_count} of {len(backbones)} are within {TOLERANCE:g} of the library's features."
    )
    sys.exit(equal_count < len(backbones))


if __name__ == "__main__":
    main()
