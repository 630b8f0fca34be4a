"""The settings of a backbone and of its taps."""

import copy
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from torch import nn

from datamodules.errors import InputError
from datamodules.resizing import Interpolation

Precision = Literal["auto", "float32", "bfloat16"]
PRETRAINED, UNTRAINED, MODULE = "pretrained", "untrained", "module"
# Their default, None, stands for the network's own value.
PREPROCESSING_FIELDS = ("size_px", "mean", "std", "interpolation", "transform_input")
# Format 1 lacks these fields, and resume keys contain the settings, so None is not saved.
_OPTIONAL_FIELDS = (
    "mean",
    "std",
    "interpolation",
    "transform_input",
    "module_fingerprint",
    "module",
)
Settings = TypeVar("Settings")


@dataclass
class Tap:
    """A layer whose output is used as features.

    Args:
        layer: A submodule's name, or `output`. For a submodule that runs more than once per image,
            append the call number: `layer1.0.relu#2`.
        pool: Average-pool the feature map to this many cells per side. `none` keeps the whole
            map, and `class` selects a transformer's class token.
        time: Whether the time steps of a spiking network are averaged or kept.
        band: Taps of one band are fitted together, and bands are mixed per target. By default
            each tap is a band.
        channels: Keep only this many leading channels, such as the queries of a `qkv` layer.
    """

    layer: str
    pool: int | Literal["none", "class"] = 3
    time: Literal["mean", "keep"] = "mean"
    band: str | None = None
    channels: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.pool, Integral):
            self.pool = int(self.pool)
        if not (
            isinstance(self.layer, str)
            and (isinstance(self.pool, int) or self.pool in ("none", "class"))
            and self.time in ("mean", "keep")
        ):
            raise InputError(
                f"Invalid {self}: layer must be a string, pool an integer, 'none' or 'class', and "
                "time 'mean' or 'keep'."
            )


@dataclass
class ModuleFingerprint:
    """Identifies a user's module in a checkpoint, independently of machine and library versions.

    Args:
        weights_sha256: The result of `hash_weights`.
        projections: Per tapped layer, fixed random projections of its output for a probe image.
    """

    weights_sha256: str
    projections: dict[str, list[float]]


@dataclass
class BackboneSpec:
    """A frozen network.

    In Python, `module=network` uses a copy of any `nn.Module` that takes (n, 3, size_px, size_px)
    normalized images; `name` is then a label. A tap may also be a dict or a layer name.

    Args:
        name: A timm model, `open_clip:MODEL/TAG`, `torchvision:MODEL[/WEIGHTS]`,
            `spikingjelly:MODEL`, `vmamba:VARIANT` or `pixels`.
        weights: `pretrained`, `untrained`, or the path of a weights file.
        size_px: Side length that images are resized to; by default the network's input size.
        taps: By default up to four layers, spread over the network's depth.
        seed: Seed of untrained weights.
        pad_px: How much of `size_px` is zero padding, below and to the right of the image.
        crop: Use only the central square of this fraction of the shorter side. `auto`
            crops as the network's published transform does. By default the whole image is
            stretched to a square.
        keep_aspect: Keep each image's aspect ratio, at an area of `size_px` squared. Dense
            meaning models set it.
        mean: Subtracted from the RGB values, which range from 0 to 1. By default the network's
            published values, or else ImageNet's.
        std: Divides the RGB values after that, with the same default.
        module_fingerprint: Written to the checkpoints of a backbone that is a Python module.
        interpolation: The filter that resizes images; by default the network's own.
        transform_input: The argument of torchvision's GoogLeNet and Inception v3, which rescales
            their input. By default true, as for the published weights, unless untrained.
    """

    name: str
    weights: str = PRETRAINED
    size_px: int | None = None
    taps: list[Tap] = field(default_factory=list)
    seed: int = 0
    pad_px: int = 0
    crop: float | Literal["auto"] | None = None
    keep_aspect: bool = False
    mean: list[float] | None = None
    std: list[float] | None = None
    module_fingerprint: ModuleFingerprint | None = None
    module: nn.Module | None = None
    interpolation: Interpolation | None = None
    transform_input: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.module, nn.Module | None):
            raise InputError(
                f"A backbone's name must be a string and its module an nn.Module instance, but "
                f"they are of type {type(self.name).__name__} and {type(self.module).__name__}."
            )
        if not isinstance(self.taps, list | tuple):
            raise InputError(f"taps of '{self.name}' must be a list, but is {self.taps!r}.")
        self.taps = [_convert(Tap, Tap(tap) if isinstance(tap, str) else tap) for tap in self.taps]
        if self.crop not in (None, "auto") and not (
            isinstance(self.crop, Real) and 0 < self.crop <= 1
        ):
            raise InputError(
                f"crop of '{self.name}' must be above 0 and at most 1, or auto, not {self.crop}."
            )
        if self.interpolation not in (None, *get_args(Interpolation)):
            raise InputError(
                f"interpolation of '{self.name}' must be bicubic or bilinear, not "
                f"{self.interpolation!r}."
            )
        self.weights = os.fspath(self.weights)
        self.mean = self._convert_channel_values("mean", -np.inf)
        self.std = self._convert_channel_values("std", 0)
        if isinstance(self.size_px, Integral):  # A checkpoint cannot hold NumPy integers.
            self.size_px = int(self.size_px)
        if self.module is not None and self.weights == PRETRAINED:
            self.weights = MODULE
        if self.module_fingerprint is not None:
            self.module_fingerprint = _convert(ModuleFingerprint, self.module_fingerprint)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BackboneSpec":
        """Copy everything except `module`."""
        return BackboneSpec(**copy.deepcopy(vars(self), {id(self.module): self.module}))

    def __repr__(self) -> str:
        """Identifies `module` by its address, since its own repr omits the weights."""
        module = "" if self.module is None else f", module={object.__repr__(self.module)}"
        settings = ", ".join(f"{key}={value!r}" for key, value in self.to_settings().items())
        return f"BackboneSpec({settings}{module})"

    @property
    def has_weights_file(self) -> bool:
        """Whether `weights` is a path."""
        return self.weights not in (PRETRAINED, UNTRAINED, MODULE)

    def to_settings(self) -> dict[str, Any]:
        """Return the fields as plain values, without `module`."""
        items = asdict(replace(self, module=None)).items()
        return {k: value for k, value in items if value is not None or k not in _OPTIONAL_FIELDS}

    def _convert_channel_values(self, key: str, lower_bound: float) -> list[float] | None:
        if (values := getattr(self, key)) is None:
            return None
        with suppress(TypeError, ValueError):
            array = np.broadcast_to(np.asarray(values, dtype=float), 3)
            if ((array > lower_bound) & np.isfinite(array)).all():
                return [float(value) for value in array]
        raise InputError(
            f"{key} of '{self.name}' must be 1 or 3 numbers above {lower_bound}, but is {values!r}."
        )


# jsonargparse imports the class path given for any nn.Module parameter. Hiding `module` from the
# signature ensures that no flag, config or checkpoint can set it.
_SIGNATURE = inspect.signature(BackboneSpec.__init__)
BackboneSpec.__init__.__signature__ = _SIGNATURE.replace(  # type: ignore[attr-defined]
    parameters=[parameter for name, parameter in _SIGNATURE.parameters.items() if name != "module"]
)


def as_backbone_spec(value: BackboneSpec | Mapping[str, Any] | str | nn.Module) -> BackboneSpec:
    """Convert a dict of settings, a network's name or a module, which is named after its class."""
    if isinstance(value, nn.Module):
        return BackboneSpec(type(value).__name__, module=value)
    return _convert(BackboneSpec, BackboneSpec(value) if isinstance(value, str) else value)


def _convert(settings_class: type[Settings], value: object) -> Settings:
    """Return `value` as an instance of the dataclass `settings_class`."""
    if isinstance(value, settings_class):
        return value
    keys, name = list(settings_class.__annotations__), settings_class.__name__
    if not isinstance(value, Mapping):
        raise InputError(f"Expected a {name}, a dict or a name, but got {value!r}.")
    if keys[0] not in value or not set(value) <= set(keys):
        raise InputError(
            f"The keys of a {name} are {keys[0]} (required), {', '.join(keys[1:])}, but the dict "
            f"has {list(value)}."
        )
    return settings_class(**value)
