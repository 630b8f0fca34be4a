from math import ceil

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from numerics.crops import resize_crops


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 1000))
def test_batched_crops_equal_antialiased_interpolation_of_each_slice(side_px, size_px, seed):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (3, side_px, side_px, 3), dtype=torch.uint8, generator=generator)
    # Multiples of 1/64 have exact products with `side_px`.
    sides = torch.randint(1, 65, (3, 1), generator=generator)
    offsets = (torch.rand(3, 2, generator=generator) * (65 - sides)).floor()
    windows = torch.cat([offsets, sides], 1) / 64
    with torch.autocast("cpu", torch.bfloat16):
        actual = resize_crops(pixels, windows, size_px)
    assert (actual.dtype, actual.is_contiguous()) == (torch.uint8, True)
    for image, (top, left, side), crop in zip(pixels, windows.tolist(), actual, strict=True):
        length = ceil(side * side_px)
        image = image[int(top * side_px) :, int(left * side_px) :][:length, :length]
        batch = image.permute(2, 0, 1)[None].double()
        expected = interpolate(batch, (size_px, size_px), mode="bicubic", antialias=True)
        assert (crop - expected[0].permute(1, 2, 0).clamp(0, 255)).abs().max() < 0.501
