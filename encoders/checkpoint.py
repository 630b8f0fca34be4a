"""The format of `model.ckpt`: a Lightning checkpoint of plain values and tensors, plus a header."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from datamodules.errors import InputError
from datamodules.io.response_files import FORMAT_VERSION
from encoders.backbones.networks import OPEN_CLIP, Network
from encoders.backbones.spec import PRETRAINED

HEADER = "ventralis"
FILE_NAME = "model.ckpt"


def create_header(
    model_class: type, settings: dict[str, Any], datamodule: str, data_settings: dict[str, Any]
) -> dict[str, Any]:
    """Describe how to rebuild a model. Classes have bare names, so a file can import nothing."""
    return {
        "format_version": FORMAT_VERSION,
        "encoder": model_class.__name__,
        "settings": settings,
        "datamodule": datamodule,
        "data": data_settings,
    }


def get_model_settings(header: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments that reproduce the model in a header."""
    settings = dict(header["settings"])
    if settings.get("backbone"):
        settings["backbone"] = upgrade_backbone_settings(settings["backbone"])
    if settings.get("backbones"):
        settings["backbones"] = list(map(upgrade_backbone_settings, settings["backbones"]))
    return settings


def upgrade_backbone_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Add the preprocessing that was implied before checkpoints stored `interpolation`."""
    if "interpolation" in saved:
        return saved
    implied: dict[str, Any] = {"interpolation": "bicubic"}
    if saved["name"].startswith("torchvision:"):
        implied |= {"mean": list(Network.mean), "std": list(Network.std)}
    if saved["name"].startswith(OPEN_CLIP) and "/" not in saved["name"]:
        from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD

        implied |= {"mean": list(OPENAI_DATASET_MEAN), "std": list(OPENAI_DATASET_STD)}
    if saved["name"] in ("torchvision:googlenet", "torchvision:inception_v3"):
        implied["transform_input"] = saved["weights"] == PRETRAINED
    return implied | saved


def find_checkpoint_file(path: str | Path) -> Path:
    """Return `path`, or the checkpoint in it if it is a run directory."""
    return Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read and check a checkpoint without running any code from it."""
    file = find_checkpoint_file(path)
    if not file.is_file():
        raise InputError(f"There is no checkpoint {file}. A finished fit writes RUN/{FILE_NAME}.")
    try:
        # Windows cannot replace or delete a mapped file, as a resumed fit does.
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(
            f"Cannot read {file}: it is truncated, is not a checkpoint, or holds objects that "
            "could run code. Copy it again, or fit again."
        ) from error
    if not isinstance(checkpoint, dict) or HEADER not in checkpoint:
        raise InputError(f"{file} is not from Ventralis. Give the {FILE_NAME} of a fit.")
    version = checkpoint[HEADER]["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{file} has format {version}, but this Ventralis reads up to {FORMAT_VERSION}. "
            "Upgrade Ventralis."
        )
    return checkpoint


def is_finished(checkpoint: dict[str, Any]) -> bool:
    """Return whether a checkpoint holds a complete fit."""
    return bool(checkpoint["state_dict"]["_extra_state"]["is_fitted"])
