"""Constructor arguments as plain values, for checkpoints and configs."""

import inspect
from collections.abc import Collection
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningDataModule, LightningModule

Settings = TypeVar("Settings")


def save_constructor_arguments(
    owner: LightningModule | LightningDataModule, ignore: Collection[str] = ()
) -> None:
    """Call `save_hyperparameters` from a base class's constructor, for the subclass's arguments."""
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    owner.save_hyperparameters(ignore=list(ignore), frame=caller, logger=False)
    parameters = inspect.signature(type(owner)).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        # Lightning also collects the arguments that one constructor passes to the next.
        for name in owner.hparams.keys() - parameters.keys():
            del owner.hparams[name]


def resolve_settings(
    settings_class: type[Settings], value: Settings | dict[str, Any] | None
) -> Settings:
    """Return `value` as a settings dataclass. It may be a dict, as in a config, or None."""
    return value if isinstance(value, settings_class) else settings_class(**(value or {}))  # type: ignore[arg-type]


def convert_to_plain(value: Any) -> Any:
    """Replace dataclasses by dicts and paths by absolute strings, for `weights_only` loading."""
    if isinstance(value, Path):
        return str(value.resolve())
    if isinstance(value, list | tuple):
        return [convert_to_plain(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        return value.tolist()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
