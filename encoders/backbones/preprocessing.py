"""A backbone's resizing: its settings, completed with its network's published transform."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datamodules.errors import InputError
from datamodules.resizing import PixelFormat
from encoders.backbones.networks import Network
from encoders.backbones.spec import BackboneSpec


def resolve_size_px(spec: BackboneSpec, input_size: Sequence[int]) -> int:
    """Return the side of the input, for a network whose own is (..., height, width)."""
    *_, height, width = input_size
    if spec.size_px is None and height != width:
        raise InputError(
            f"The own input of '{spec.name}' is {height} px high and {width} px wide, but inputs "
            f"are square. Set size_px, such as {min(height, width)}, to run it on a square."
        )
    return spec.size_px or width


def resolve_preprocessing(spec: BackboneSpec, network: Network) -> tuple[BackboneSpec, PixelFormat]:
    """Return `spec` with the network's defaults filled in, and the format of its input pixels."""
    if spec.transform_input is not None and network.transform_input is None:
        raise InputError(
            f"'{spec.name}' takes no transform_input, which is a setting of torchvision's "
            "googlenet and inception_v3. Remove it."
        )
    interpolation = spec.interpolation or network.interpolation
    spec = replace(spec, interpolation=interpolation, transform_input=network.transform_input)
    image_px = network.size_px - spec.pad_px
    if spec.crop != "auto":
        return spec, PixelFormat(image_px, spec.crop, interpolation)
    if network.crop_mode not in ("center", "squash") or network.crop > 1:
        raise InputError(
            f"'{spec.name}' has no published transform that only resizes and crops, so crop cannot "
            "be auto. Set crop to a fraction, such as 0.875."
        )
    return spec, PixelFormat(image_px, network.crop, interpolation, network.crop_mode)


def fingerprint_preprocessing(spec: BackboneSpec, pixel_format: PixelFormat) -> dict[str, Any]:
    """Return the settings for a tap's fingerprint, without the defaults that format 1 lacks."""
    items = pixel_format._asdict().items()
    changed = {k: value for k, value in items if value != PixelFormat._field_defaults.get(k, value)}
    return changed | (
        {} if spec.transform_input is None else {"transform_input": spec.transform_input}
    )
