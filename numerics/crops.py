"""Cropping and resizing a batch of images on its device."""

import torch
from torch import Tensor

# Of the cubic kernel: its radius in samples, and the parameter that Pillow and torch's antialiased
# `interpolate` use
_RADIUS, _SHARPNESS = 2, -0.5


def resize_crops(pixels: Tensor, windows: Tensor, size_px: int) -> Tensor:
    """Resize a window of each image, as antialiased bicubic `interpolate` resizes its slice.

    Args:
        pixels: (n, side, side, 3) uint8.
        windows: (n, 3) float32 top, left and side length as fractions of `side`, on that device.
        size_px: Side length of the (n, size_px, size_px, 3) uint8 result.
    """
    side_px = pixels.shape[1]
    lengths = (windows[:, 2] * side_px).ceil()
    values = pixels.float()
    with torch.autocast(pixels.device.type, enabled=False):
        for offsets in windows.T[:2]:  # Each pass resizes axis 1, then swaps the spatial axes.
            starts = (offsets * side_px).floor()
            weights = _compute_weights(starts, lengths.minimum(side_px - starts), side_px, size_px)
            values = (weights @ values.flatten(2)).unflatten(2, (-1, 3)).transpose(1, 2)
    return values.round_().clamp_(0, 255).to(torch.uint8, memory_format=torch.contiguous_format)


def _compute_weights(starts: Tensor, lengths: Tensor, side_px: int, size_px: int) -> Tensor:
    """Return (n, size_px, side_px) resampling matrices for (n,) ranges of pixels on one axis."""
    starts, lengths = starts[:, None, None], lengths[:, None, None]
    scales = lengths / size_px
    centers = scales * (torch.arange(size_px, device=starts.device)[:, None] + 0.5)
    radius_px = _RADIUS * -(-side_px // size_px)
    indices = centers.floor() + torch.arange(-radius_px, radius_px + 1, device=starts.device)
    x = (indices + 0.5 - centers).abs() / scales.clamp(min=1)
    inner = ((_SHARPNESS + 2) * x - (_SHARPNESS + 3)) * x * x + 1
    outer = _SHARPNESS * (((x - 5) * x + 8) * x - 4)
    weights = inner.where(x < 1, outer) * ((x < _RADIUS) & (indices >= 0) & (indices < lengths))
    weights /= weights.sum(2, keepdim=True)
    indices = (starts + indices).clamp(0, side_px - 1).long()
    return weights.new_zeros(len(weights), size_px, side_px).scatter_add_(2, indices, weights)
