"""Classifiers from torchvision, with the preprocessing of their published weights."""

import re
from collections import OrderedDict
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from datamodules.errors import InputError
from encoders.backbones.initialization import build_pretrained
from encoders.backbones.networks import Network, hash_weights, suggest_names
from encoders.backbones.spec import PRETRAINED, UNTRAINED, BackboneSpec

# By the start of a model's name, its stages: the last block at each resolution, or else AlexNet's
# five convolutional layers and each block of a ViT. VGG's are its pooling layers.
_STAGE_PATTERNS = {
    "alexnet": r"features\.(2|5|7|9|12)",
    "convnext|swin": r"features\.[1357]",
    "densenet": r"features\.denseblock\d",
    "efficientnet_v2_s": r"features\.[12356]",
    "efficientnet": r"features\.[12357]",
    "googlenet": r"conv3|inception(3b|4e|5b)",
    "inception": r"Conv2d_4a_3x3|Mixed_(5d|6e|7c)",
    "maxvit": r"blocks\.\d",
    "mnasnet": r"layers\.(8|9|11|13)",
    "mobilenet_v2": r"features\.(1|3|6|13|17)",
    "mobilenet_v3_large": r"features\.(1|3|6|12|15)",
    "mobilenet_v3_small": r"features\.(1|3|8|11)",
    "regnet": r"trunk_output\.block\d",
    "resne|wide_resnet": r"layer\d",
    "shufflenet": r"maxpool|stage\d",
    "squeezenet1_0": r"features\.(5|10|12)",
    "squeezenet1_1": r"features\.(4|7|12)",
    "vit": r"encoder\.layers\.encoder_layer_\d+",
}
_INCEPTION_MODELS = ("googlenet", "inception_v3")
_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")
_POSITION_KEY = "encoder.pos_embedding"


def load_torchvision(spec: BackboneSpec) -> Network:
    """Load the classifier `torchvision:MODEL` or `torchvision:MODEL/WEIGHTS`."""
    name, weights = _find_weights(spec)
    settings = _get_preprocessing(weights)
    state = None if spec.weights == UNTRAINED else _read_state(spec, weights)
    own_px = settings.pop("size_px")
    if state is None:
        own_px = spec.size_px or own_px
    elif name.startswith("vit"):  # A file may be for another size than the published weights.
        own_px = isqrt(state[_POSITION_KEY].shape[1]) * state["conv_proj.weight"].shape[-1]
    size_px = spec.size_px or own_px
    options: dict[str, Any] = {}
    if name in _INCEPTION_MODELS:
        is_transformed = state is not None if spec.transform_input is None else spec.transform_input
        settings["transform_input"] = is_transformed
        options = {"transform_input": is_transformed, "init_weights": state is None}
    elif name.startswith("vit"):
        options = {"image_size": own_px}
    elif name.startswith("maxvit"):
        options = {"input_size": (size_px, size_px)}
    if state is None:
        model = models.get_model(name, **options)
    else:
        model = build_pretrained(partial(_build_model, name, state, **options))
    if name == "googlenet" and model.transform_input:  # As torchvision does for published weights
        model.aux_logits, model.aux1, model.aux2 = False, None, None
    # Hash before resizing: interpolated position embeddings may round differently per machine.
    digest = hash_weights(model)
    if name.startswith("vit") and size_px != own_px:
        resize = models.vision_transformer.interpolate_embeddings
        state = resize(size_px, model.patch_size, model.state_dict())
        model.image_size, model.encoder.pos_embedding = size_px, nn.Parameter(state[_POSITION_KEY])
    stages = _list_stages(name, model)
    return Network(
        model, digest, size_px, stages=stages, crop_mode="center", trace_layouts=True, **settings
    )


def _find_weights(spec: BackboneSpec) -> tuple[str, Any]:
    """Return the model's name, and the published weights whose preprocessing it gets."""
    name, _, tag = spec.name.partition(":")[2].partition("/")
    if name not in (known_names := models.list_models(models)):
        raise InputError(
            f"Unknown backbone '{spec.name}'.{suggest_names(name, known_names)} Of torchvision's "
            "models only the image classifiers load, and not their quantized versions."
        )
    published = {weights.name: weights for weights in models.get_model_weights(name)}
    if tag and tag not in published:  # DEFAULT is left out, because it changes between versions.
        raise InputError(
            f"'{spec.name}' names no published weights. Write 'torchvision:{name}/WEIGHTS' with "
            f"one of these: {', '.join(published)}."
        )
    weights = published[tag or next(iter(published))]
    for other in published.values():
        if Path(other.url).name == Path(spec.weights).name:
            changes = _get_preprocessing(other).items() - _get_preprocessing(weights).items()
            if any(getattr(spec, key) == ("auto" if key == "crop" else None) for key, _ in changes):
                raise InputError(
                    f"{spec.weights} holds the weights {other.name}, whose preprocessing differs "
                    f"from that of '{spec.name}'. Set name to 'torchvision:{name}/{other.name}'."
                )
    return name, weights


def _get_preprocessing(weights: Any) -> dict[str, Any]:
    """Return the fields of `Network` that the transform of `weights` determines."""
    transform = weights.transforms()
    return {
        "size_px": transform.crop_size[0],
        "mean": tuple(transform.mean),
        "std": tuple(transform.std),
        "interpolation": transform.interpolation.value,
        "crop": transform.crop_size[0] / transform.resize_size[0],
    }


def _read_state(spec: BackboneSpec, weights: Any) -> dict[str, Tensor]:
    """Read published weights or a file in the same way, so that both give the same network."""
    if spec.weights == PRETRAINED:
        state = weights.get_state_dict(check_hash=True)
    else:
        from timm.models import load_state_dict  # It also reads safetensors and training runs.

        state = load_state_dict(spec.weights, use_ema=False, weights_only=True)
    # DenseNet's published files have `norm.1` where its modules are named `norm1`.
    pattern = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")
    return {pattern.sub(r"\1", key): value for key, value in state.items()}


def _build_model(name: str, state: dict[str, Tensor], **options: Any) -> Any:
    """Build a model with the class count of `state`, and load every tensor."""
    model = models.get_model(name, **options)
    # The last tensor belongs to the classifier, and has a row per class.
    *_, (head_key, head) = model.state_dict().items()
    if head_key in state and len(state[head_key]) != len(head):
        model = models.get_model(name, num_classes=len(state[head_key]), **options)
    expected, complete = model.state_dict(), OrderedDict(state)
    for key, value in expected.items():
        # These heads never run in eval mode, and fine-tuning often removes or ignores them.
        if key.startswith(_AUXILIARY_HEADS) and (
            key not in state or state[key].shape != value.shape
        ):
            complete[key] = torch.zeros_like(value)
    if name.startswith("mnasnet"):  # Version 1 has a stem of another width.
        is_current = state["layers.0.weight"].shape == expected["layers.0.weight"].shape
        complete._metadata = {"": {"version": 2 if is_current else 1}}  # type: ignore[attr-defined]
    model.load_state_dict(complete)
    return model


def _list_stages(name: str, model: nn.Module) -> list[str]:
    modules = dict(model.named_modules())
    if name.startswith("vgg"):
        return [layer for layer, module in modules.items() if isinstance(module, nn.MaxPool2d)]
    pattern = next((value for key, value in _STAGE_PATTERNS.items() if re.match(key, name)), None)
    return [layer for layer in modules if pattern and re.fullmatch(pattern, layer)]
