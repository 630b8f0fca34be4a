"""Image towers from open_clip, with the preprocessing of their tag."""

import re
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from datamodules.errors import InputError, format_truncated_list
from encoders.backbones.initialization import build_pretrained
from encoders.backbones.networks import OPEN_CLIP, Network, hash_weights, suggest_names, use_seed
from encoders.backbones.spec import PRETRAINED, UNTRAINED, BackboneSpec
from encoders.backbones.timm_loader import compute_timm_maps, list_timm_stages

_STAGE_PATTERN = re.compile(r"transformer\.resblocks\.\d+|layer\d")
_CROP_MODES: dict[str, Any] = {"shortest": "center", "squash": "squash"}
_MINIMAL_TEXT_CONFIG = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}


def load_open_clip(spec: BackboneSpec) -> Network:
    """Load the image tower of `open_clip:MODEL/TAG`."""
    preprocess = _get_preprocessing(spec)
    visual = _create_tower(spec, None)
    # Hash before resizing: interpolated position embeddings may round differently per machine.
    digest, own_px = hash_weights(visual), int(torch.tensor(visual.image_size).max())
    if spec.size_px not in (None, own_px):
        visual = _create_tower(spec, spec.size_px)
    network = Network(
        visual,
        digest,
        spec.size_px or own_px,
        tuple(preprocess["mean"]),
        tuple(preprocess["std"]),
        [layer for layer, _ in visual.named_modules() if _STAGE_PATTERN.fullmatch(layer)],
        prefix_token_count=1,
        interpolation=preprocess["interpolation"],
        crop_mode=_CROP_MODES.get(preprocess["resize_mode"]),
        trace_layouts=True,
    )
    if hasattr(visual, "trunk"):
        visual.output_tokens = False  # So that `output` is the embedding, and not a dict
        network.stages = list_timm_stages(visual.trunk, "trunk.")
        network.compute_stage_maps = partial(compute_timm_maps, visual.trunk)
        network.prefix_token_count = getattr(visual.trunk, "num_prefix_tokens", 0)
    return network


def load_open_clip_model(spec: BackboneSpec) -> tuple[Any, Any]:
    """Return the image and text model and the tokenizer of a spec that `load_network` accepts."""
    import open_clip

    with use_seed(spec.seed):
        model = _create_model(spec, spec.size_px)
    return model.eval().requires_grad_(False), open_clip.get_tokenizer(_find_model(spec)[0])


def _find_model(spec: BackboneSpec) -> tuple[str, dict[str, Any]]:
    """Return the architecture's name, and the config of its tag; empty if there is no tag."""
    import open_clip

    name, _, tag = spec.name.removeprefix(OPEN_CLIP).partition("/")
    if name not in open_clip.list_models():
        raise InputError(
            f"Unknown backbone '{spec.name}'.{suggest_names(name, open_clip.list_models())} "
            "Use a name from open_clip.list_pretrained()."
        )
    if "vision_cfg" not in (config := open_clip.get_model_config(name)) or "genlip_cfg" in config:
        raise InputError(
            f"'{spec.name}' has no separate image tower. Use a CLIP, SigLIP, CoCa or MaMMUT model."
        )
    tags = open_clip.list_pretrained_tags_by_model(name)
    tag_config = open_clip.get_pretrained_cfg(name, tag)
    if not tag_config and (tag or spec.weights == PRETRAINED):
        raise InputError(
            f"'{spec.name}' names no published weights. Write '{OPEN_CLIP}{name}/TAG' "
            f"with one of these tags: {format_truncated_list(tags, 20) or 'there are none'}."
        )
    return name, tag_config


def _get_preprocessing(spec: BackboneSpec) -> dict[str, Any]:
    """Return the tag's preprocessing, or else the default that open_clip trains with."""
    import open_clip

    (name, tag_config), default = _find_model(spec), asdict(open_clip.transform.PreprocessCfg())
    if spec.has_weights_file and not tag_config and not (spec.mean and spec.std):
        tags = open_clip.list_pretrained_tags_by_model(name)
        configs = [default | open_clip.get_pretrained_cfg(name, tag) for tag in tags]
        if any(tuple(config[key]) != default[key] for config in configs for key in ("mean", "std")):
            raise InputError(
                f"The mean and std for {spec.weights} are unknown: '{spec.name}' has no tag, and "
                "not all of its published weights use open_clip's defaults. Write "
                f"'{OPEN_CLIP}{name}/TAG' with the tag that the file derives from "
                f"({format_truncated_list(tags, 20)}), or set both mean and std."
            )
    return default | tag_config


def _create_model(spec: BackboneSpec, size_px: int | None) -> Any:
    """Build both towers, and load their weights."""
    import open_clip

    name, tag_config = _find_model(spec)
    tag = spec.name.partition("/")[2]
    weights = {PRETRAINED: tag, UNTRAINED: None}.get(spec.weights, spec.weights)
    build_model = partial(
        open_clip.create_model,
        name,
        weights,
        force_image_size=size_px,
        # With the wrong activation, weights load without an error but give different features.
        force_quick_gelu=tag_config.get("quick_gelu", False),
        pretrained_text=False,
        require_pretrained=weights is not None,
    )
    return build_model() if weights is None else build_pretrained(build_model)


def _create_tower(spec: BackboneSpec, size_px: int | None) -> Any:
    """Build the image tower. A Hugging Face text tower is omitted, since it needs a download."""
    import open_clip

    name, tag_config = _find_model(spec)
    config = open_clip.get_model_config(name)
    if "hf_model_name" not in config.get("text_cfg", ()):
        return _create_model(spec, size_px).visual
    vision_config = config["vision_cfg"] | ({"image_size": size_px} if size_px else {})
    has_quick_gelu = bool(config.get("quick_gelu") or tag_config.get("quick_gelu"))
    visual = open_clip.CustomTextCLIP(
        config["embed_dim"], vision_config, _MINIMAL_TEXT_CONFIG, has_quick_gelu
    ).visual
    if spec.weights != UNTRAINED:
        path = spec.weights if spec.has_weights_file else open_clip.download_pretrained(tag_config)
        keys = open_clip.load_checkpoint(nn.ModuleDict({"visual": visual}), path, strict=False)
        unmatched = [*keys.missing_keys, *keys.unexpected_keys]
        if unmatched := [key for key in unmatched if key.startswith("visual.")]:
            raise ValueError(f"Missing or unexpected tensors: {format_truncated_list(unmatched)}.")
    if size_px and hasattr(visual, "trunk"):
        visual.set_input_size(size_px)
    return visual
