"""Rebuilding a model from its checkpoint."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import LightningModule
from torch import nn

from datamodules.base import ImageDataModule
from datamodules.errors import InputError, format_exception
from encoders.checkpoint import HEADER, find_checkpoint_file, get_model_settings, read_checkpoint
from encoders.plain_settings import check_plain_settings

Base = TypeVar("Base")


class LoadableModule(LightningModule):
    """A model that a checkpoint's header can name.

    Attributes:
        fitted_on: The class name and the settings of the fit's DataModule.
        source_name: The checkpoint that the model was loaded from, for messages.
    """

    fitted_on: tuple[str, dict[str, Any]] = "", {}
    source_name = "The model"

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **settings: Any
    ) -> Self:
        """Load a checkpoint as `encoders.load` does, which never runs code from the file."""
        for name in ("weights_only", "strict"):  # Both always hold.
            settings.pop(name, None)
        model = load(checkpoint_path, **settings)
        if not isinstance(model, cls):
            raise InputError(
                f"{checkpoint_path} holds a {type(model).__name__}, not a {cls.__name__}."
            )
        return model.to(map_location) if isinstance(map_location, str | torch.device) else model


def load(path: str | Path, modules: Mapping[str, nn.Module] | None = None, **settings: Any) -> Any:
    """Return the fitted model of a run directory or a checkpoint file, on the CPU.

    Args:
        path: The run directory or its checkpoint.
        modules: The user's own networks that the model was fitted with, by backbone name.
        settings: Replace saved constructor arguments, such as `precision="float32"`.
    """
    model = build_model(read_checkpoint(path)[HEADER], **settings)
    model.attach_modules(modules or {})
    return restore_model(model, path).eval()


def build_model(header: dict[str, Any], **settings: Any) -> Any:
    """Return the unfitted model that a checkpoint's header describes."""
    return instantiate_class(find_model_class(header), get_model_settings(header) | settings)


def instantiate_class(cls: type[Base], settings: dict[str, Any]) -> Base:
    """Call a constructor with plain values, which are converted to its annotated types."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, "instance")
    try:
        # The parser rewrites nested settings in place.
        config = parser.parse_object({"instance": deepcopy(settings)})
    except ArgumentError as error:
        raise InputError(f"Cannot use the saved settings: {format_exception(error)}") from error
    instance: Base = parser.instantiate(config).instance
    return instance


def restore_model(model: LoadableModule, path: str | Path) -> LoadableModule:
    """Load the fitted state in a checkpoint into `model`."""
    checkpoint, model.source_name = read_checkpoint(path), str(find_checkpoint_file(path))
    header, fix = checkpoint[HEADER], "Give no model settings or config with a checkpoint."
    if type(model) is not find_model_class(header):
        raise InputError(
            f"{model.source_name} holds a {header['encoder']}, not a {type(model).__name__}. {fix}"
        )
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"{model.source_name} does not fit the model: {format_exception(error)} {fix}"
        ) from error
    model.fitted_on = header["datamodule"], header["data"]
    return model


def find_model_class(header: dict[str, Any]) -> type[Any]:
    """Return the model class that a header names, after checking that its settings are plain."""
    model_class = _find_subclass(LoadableModule, header["encoder"])
    check_plain_settings(header["settings"], model_class)
    return model_class


def get_data_settings(
    fitted_on: tuple[str, dict[str, Any]], default_class: type[ImageDataModule], stage: str
) -> tuple[type[ImageDataModule], dict[str, Any]]:
    """Return the class and the settings of a DataModule that reads a directory as a fit did.

    Args:
        fitted_on: The class name and the settings of the fit's DataModule.
        default_class: Replaces a class that reads no directory.
        stage: For any stage but `fit`, only the class's `inherited_settings` are returned.
    """
    name, settings = fitted_on
    data_class = _find_subclass(ImageDataModule, name) if name else default_class  # type: ignore[type-abstract]
    check_plain_settings(settings, data_class)
    data_class = data_class if data_class.requires_root else default_class
    keys = settings if stage == "fit" else data_class.inherited_settings
    return data_class, {key: value for key, value in settings.items() if key in keys}


def _find_subclass(base: type[Base], name: str) -> type[Base]:
    """Search the classes that are already imported."""
    candidates = [base]
    for candidate in candidates:
        if candidate.__name__ == name:
            return candidate
        candidates += candidate.__subclasses__()
    raise InputError(
        f"The checkpoint needs the class {name!r}. Upgrade Ventralis or, if the class is your "
        "own, import it before loading."
    )
