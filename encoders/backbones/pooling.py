"""Pooling a layer's output into a tap's features."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from encoders.backbones.layout import Layout
from encoders.backbones.networks import Network
from encoders.backbones.spec import Tap


def pool_output(
    output: Tensor,
    tap: Tap,
    layout: Layout,
    network: Network,
    height_ratio: float = 1,
    keep_bfloat16: bool = False,
) -> Tensor:
    """Return (n, [steps,] channels[, height, width]) float32 features, or raise ValueError.

    The result is a copy, because later layers may overwrite `output` in place. `height_ratio` is
    the image's height divided by `size_px`. To save memory, unpooled spike counts are uint8, and
    with `keep_bfloat16` other unpooled outputs stay bfloat16.
    """
    if layout.has_steps:
        is_unpooled = (tap.pool, tap.time, tap.channels) == ("none", "keep", None)
        if is_unpooled and network.is_spiking and tap.layer in network.stages:
            return output.transpose(0, 1).to(torch.uint8, memory_format=torch.contiguous_format)
        layout = replace(layout, has_steps=False)
        steps = torch.stack([pool_output(x, tap, layout, network, height_ratio) for x in output], 1)
        return steps if tap.time == "keep" else steps.mean(1)
    if tap.pool == "class":
        output = output[:, layout.first_token]
    elif layout.row_count:
        output = layout.read_maps(output, height_ratio)
        if isinstance(tap.pool, int):
            if tap.pool < 1:
                raise ValueError(f"pool must be at least 1, but is {tap.pool}")
            grid_size = min(tap.pool, output.shape[2]), min(tap.pool, output.shape[3])
            output = adaptive_avg_pool2d(output.float(), grid_size)
    elif output.ndim > 2:  # With three axes, no readout takes it for a map.
        output = output.movedim(layout.channel_axis, 1).flatten(2)
    if tap.channels is not None:
        if not 1 <= tap.channels <= output.shape[1]:
            raise ValueError(f"channels must be 1 to {output.shape[1]}, but is {tap.channels}")
        output = output[:, : tap.channels]
    dtype = torch.bfloat16 if keep_bfloat16 and output.dtype == torch.bfloat16 else torch.float32
    return output.to(dtype, memory_format=torch.contiguous_format, copy=True)
