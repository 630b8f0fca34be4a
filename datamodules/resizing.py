"""Resizing and cropping decoded pixels to a network's square input."""

from math import ceil, floor
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate

Interpolation = Literal["bicubic", "bilinear"]
CropMode = Literal["center", "squash"]


class PixelFormat(NamedTuple):
    """How an image becomes (size_px, size_px, 3) pixels.

    Attributes:
        size_px: Side length of the result.
        crop: Keep only the central square whose side is this fraction of the shorter side.
        interpolation: The resampling filter, which is antialiased like Pillow's.
        crop_mode: By default `crop` precedes resizing. The networks' libraries instead resize the
            shorter side (`center`) or both sides (`squash`) to `size_px / crop`, and then crop.
    """

    size_px: int
    crop: float | None = None
    interpolation: Interpolation = "bicubic"
    crop_mode: CropMode | None = None


def resize_image(pixels: NDArray[np.uint8], pixel_format: PixelFormat) -> NDArray[np.uint8]:
    """Convert (height, width, 3) `pixels` to `pixel_format`."""
    size_px, crop, interpolation, crop_mode = pixel_format
    sides, shape = pixels.shape[:2], [size_px, size_px]
    if crop is not None and crop_mode is not None:
        resized_px = floor(size_px / crop + 1e-6)
        shape = [resized_px * side // min(sides) for side in sides]
        shape = shape if crop_mode == "center" else [resized_px, resized_px]
    elif crop is not None:
        side_px = ceil(crop * min(sides))
        top, left = ((side - side_px) // 2 for side in sides)
        pixels = np.ascontiguousarray(pixels[top : top + side_px, left : left + side_px])
    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized = interpolate(batch, shape, mode=interpolation, antialias=True)[0].permute(1, 2, 0)
    top, left = (round((side - size_px) / 2) for side in shape)
    return np.ascontiguousarray(resized[top : top + size_px, left : left + size_px].numpy())
