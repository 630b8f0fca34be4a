"""Diffeomorphic scrambling of a disc in an image (Stojanoski and Cusack 2014)."""

from math import tau

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from numerics.maps import get_disc_bounds

# The published flow field has 1 to 6 cycles per axis on a canvas of 500 px, and the discs that
# Hayes and Henderson warped had a radius of 102 px.
_FREQUENCY_COUNT = 6
_CANVAS_RADII = 500 / 102
# RMS displacement per step as a fraction of the radius, small enough to keep the warp invertible.
_STEP_RADII = 2 / 102
# The flow tapers to 0 over this outer fraction of the radius.
_TAPER_RADII = 0.2


def warp_disc(
    pixels: Tensor, x: float, y: float, radius_px: float, step_count: int, seed: int
) -> Tensor:
    """Return a copy of (height, width, 3) uint8 `pixels` in which a disc is mapped onto itself.

    The steps are composed and the image is sampled once, which avoids blur. The flow is 0 at the
    disc's boundary, so there is no discontinuity and no pixel enters or leaves the disc.
    """
    rows, columns = get_disc_bounds(x, y, radius_px)
    crop = pixels[rows, columns].permute(2, 0, 1)[None].float()
    height, width = crop.shape[2:]
    y_offsets = (torch.arange(height) + (rows.start - y)) / radius_px
    x_offsets = (torch.arange(width) + (columns.start - x)) / radius_px
    flow = _sample_flow_field(y_offsets, x_offsets, seed) * (_STEP_RADII * radius_px)
    flow *= (2 / torch.tensor([width - 1, height - 1]))[:, None, None]
    axes = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), 2)[None]
    for _ in range(step_count):
        grid += grid_sample(flow[None], grid, "bilinear", "border", True).permute(0, 2, 3, 1)
    warped_crop = grid_sample(crop, grid, "bicubic", "reflection", True)[0].permute(1, 2, 0)
    warped = pixels.clone()
    warped[rows, columns] = warped_crop.round().clamp(0, 255)
    return warped


def _sample_flow_field(y_offsets: Tensor, x_offsets: Tensor, seed: int) -> Tensor:
    """Return (2, height, width) random x and y displacements, at offsets given in radii."""
    generator = torch.Generator().manual_seed(seed)
    samples = tau * torch.rand(5, _FREQUENCY_COUNT, _FREQUENCY_COUNT, 1, generator=generator)
    amplitudes, phases = samples[0], samples[1:].unflatten(0, (2, 2))
    frequencies = tau * torch.arange(1, _FREQUENCY_COUNT + 1) / _CANVAS_RADII
    rows = torch.cos(frequencies[:, None, None] * y_offsets + phases[0]) * amplitudes
    columns = torch.cos(frequencies[:, None] * x_offsets + phases[1])
    # A product of two cosines has a mean square of 1/4 over the canvas.
    field: Tensor = rows.flatten(1, 2).mT @ columns.flatten(1, 2) / (amplitudes.norm() / 2)
    taper = ((1 - torch.hypot(y_offsets[:, None], x_offsets)) / _TAPER_RADII).clamp(0, 1)
    return field.mul(taper.square() * (3 - 2 * taper))
