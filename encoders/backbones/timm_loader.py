"""Networks from timm."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from datamodules.errors import InputError
from encoders.backbones.initialization import build_pretrained
from encoders.backbones.networks import OPEN_CLIP, PIXELS, Network, hash_weights, suggest_names
from encoders.backbones.preprocessing import resolve_size_px
from encoders.backbones.spec import PRETRAINED, UNTRAINED, BackboneSpec


def load_timm(spec: BackboneSpec) -> Network:
    """Load the model `ARCHITECTURE[.TAG]`."""
    import timm

    architecture, _, tag = spec.name.partition(".")
    if ":" not in spec.name:
        known_names = timm.list_pretrained()
        if not timm.is_model(architecture) or (tag and spec.name not in known_names):
            raise InputError(
                f"Unknown backbone '{spec.name}'.{suggest_names(spec.name, known_names)} Use a "
                f"name from timm.list_pretrained(), '{OPEN_CLIP}MODEL/TAG' or '{PIXELS}'."
            )
    with torch.device("meta"):
        is_dynamic = spec.keep_aspect and hasattr(timm.create_model(spec.name), "dynamic_img_size")
    options = {"dynamic_img_size": True} if is_dynamic else {}

    def build_model() -> Any:
        model = timm.create_model(spec.name, pretrained=spec.weights == PRETRAINED, **options)
        if spec.has_weights_file:
            _load_timm_file(model, spec.weights)
        return model

    model = build_model() if spec.weights == UNTRAINED else build_pretrained(build_model)
    config = timm.data.resolve_model_data_config(model)
    # Hash before resizing: interpolated position embeddings may round differently per machine.
    digest = hash_weights(model)
    size_px = resolve_size_px(spec, config["input_size"])
    is_resized = (size_px, size_px) != tuple(config["input_size"][1:])
    if is_resized and hasattr(model, "set_input_size") and not is_dynamic:
        model.set_input_size(img_size=(size_px, size_px))
    return Network(
        model,
        digest,
        size_px,
        tuple(config["mean"]),
        tuple(config["std"]),
        list_timm_stages(model),
        getattr(model, "num_prefix_tokens", 0),
        getattr(model, "output_fmt", "") == "NHWC",
        interpolation=config["interpolation"],
        crop=config["crop_pct"],
        crop_mode=config["crop_mode"],
        compute_stage_maps=partial(compute_timm_maps, model),
        trace_layouts=True,
    )


def list_timm_stages(model: Any, prefix: str = "") -> list[str]:
    """Return the names that a timm model gives its stages, some of which may be no layers."""
    info = getattr(model, "feature_info", [])
    return [prefix + stage["module"] for stage in getattr(info, "info", info)]


def compute_timm_maps(model: Any, inputs: Tensor) -> list[Tensor]:
    """Return a timm model's own (n, channels, rows, columns) map of each stage."""
    return list(model.forward_intermediates(inputs, intermediates_only=True))


def _load_timm_file(model: Any, path: str) -> None:
    """Load every tensor, except a classifier that is absent or has another class count."""
    from timm.models import load_state_dict

    state, expected = load_state_dict(path, weights_only=True), model.state_dict()
    names = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
    head_keys = [key for key in expected if key.startswith(prefixes)]
    if any(key not in state or state[key].shape != expected[key].shape for key in head_keys):
        model.reset_classifier(0)
        state = {key: value for key, value in state.items() if not key.startswith(prefixes)}
    model.load_state_dict(state)
