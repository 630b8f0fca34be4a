"""VMamba (Liu et al. 2024) with the parameter names of its published checkpoints.

Maps are (n, height, width, channels) throughout.
"""

import argparse
import math
import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.nn.functional import linear, silu
from torchvision.ops import Permute

from datamodules.errors import InputError, format_exception, format_truncated_list
from encoders.backbones.networks import IMAGENET_SIZE_PX, Network, hash_weights
from encoders.backbones.spec import PRETRAINED, BackboneSpec
from numerics.cross_scan import DIRECTION_COUNT, run_cross_scan

# Widths, depths and the deepest block's drop-path rate.
VARIANTS: dict[str, tuple[Sequence[int], Sequence[int], float]] = {
    "tiny": ((96, 192, 384, 768), (2, 2, 4, 2), 0.2),
    "tiny_0230": ((96, 192, 384, 768), (2, 2, 5, 2), 0.2),
    "nano": ((16, 32, 64), (1, 1, 1), 0.1),
}
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_DOWNLOAD_HINT = (
    "Get vssm_tiny_0230_ckpt_epoch_262.pth from the row VMamba-T[s2l5] of assets/performance.md in "
    "github.com/MzeroMiko/VMamba, and give its path as `model.backbone.weights`."
)


class CrossScan(nn.Module):
    """SS2D: selective scans by rows and by columns, each in both directions, summed."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner, self._rank = 2 * width, math.ceil(width / 16)
        self.in_proj = nn.Linear(width, inner, bias=False)
        self.conv2d = nn.Conv2d(inner, inner, 3, padding=1, groups=inner, bias=False)
        self.x_proj_weight = _create_projections(inner, self._rank + 2)
        self.dt_projs_weight = _create_projections(self._rank, inner)
        steps = torch.empty(DIRECTION_COUNT, inner).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.dt_projs_bias = nn.Parameter(steps.expm1().log())  # The inverse of the softplus
        self.A_logs = nn.Parameter(torch.zeros(DIRECTION_COUNT * inner, 1))
        self.Ds = nn.Parameter(torch.ones(DIRECTION_COUNT * inner))
        self.out_norm = nn.LayerNorm(inner)
        self.out_proj = nn.Linear(inner, width, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        """Return maps of the same shape."""
        inner = silu(self.conv2d(self.in_proj(maps).permute(_TO_CHANNELS_FIRST)))
        inner = inner.permute(_TO_CHANNELS_LAST)
        projected = linear(inner, self.x_proj_weight.flatten(0, 1))
        projected = projected.unflatten(3, (DIRECTION_COUNT, -1))
        low_rank, write, read = projected.split([self._rank, 1, 1], 4)
        rate = -self.A_logs.float().exp().view(DIRECTION_COUNT, -1)
        delta_parameters = self.dt_projs_weight, self.dt_projs_bias
        scanned = run_cross_scan(
            inner, low_rank, *delta_parameters, rate, write.squeeze(4), read.squeeze(4)
        )
        merged = scanned + inner * self.Ds.view(DIRECTION_COUNT, -1).sum(0)
        output: Tensor = self.out_proj(self.out_norm(merged.to(maps.dtype)))
        return output


class Block(nn.Module):
    """A residual cross scan, then a residual MLP."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm, self.op = nn.LayerNorm(width), CrossScan(width)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, 4 * width)
        self.drop_path = DropPath(drop_path)

    def forward(self, maps: Tensor) -> Tensor:
        """Return maps of the same shape."""
        maps = maps + self.drop_path(self.op(self.norm(maps)))
        output: Tensor = maps + self.drop_path(self.mlp(self.norm2(maps)))
        return output


def load_vmamba(spec: BackboneSpec) -> Network:
    """Load `vmamba:VARIANT`."""
    variant = spec.name.partition(":")[2]
    if variant not in VARIANTS:
        variants = format_truncated_list(VARIANTS)
        raise InputError(f"Unknown backbone '{spec.name}'. VMamba has {variants}.")
    if spec.weights == PRETRAINED:
        raise InputError(f"VMamba's weights do not download automatically. {_DOWNLOAD_HINT}")
    trunk = _build_trunk(variant)
    if spec.has_weights_file:
        _load_published_weights(trunk, spec.weights)
    stages = [name for name, _ in trunk.named_modules() if name.endswith(".blocks")]
    size_px = spec.size_px or IMAGENET_SIZE_PX
    return Network(trunk, hash_weights(trunk), size_px, stages=stages, channels_last=True)


def _build_trunk(variant: str) -> nn.Sequential:
    """Build an untrained trunk from (n, 3, height, width) images to the last stage's map."""
    widths, depths, drop_path = VARIANTS[variant]
    drop_rates = iter(torch.linspace(0, drop_path, sum(depths)).tolist())
    stages = []
    for width, depth, next_width in zip(widths, depths, [*widths[1:], None], strict=True):
        stage = nn.Sequential()
        stage.blocks = nn.Sequential(*(Block(width, next(drop_rates)) for _ in range(depth)))
        if next_width:
            layers = _build_downsampler(width, next_width)
            stage.downsample = nn.Sequential(Permute(_TO_CHANNELS_FIRST), *layers)
        stages.append(stage)
    half = widths[0] // 2
    stem = [
        *_build_downsampler(3, half),
        Permute(_TO_CHANNELS_FIRST),
        nn.GELU(),
        *_build_downsampler(half, widths[0]),
    ]
    trunk = nn.Sequential()
    trunk.patch_embed, trunk.layers = nn.Sequential(*stem), nn.Sequential(*stages)
    for module in trunk.modules():
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return trunk


def _load_published_weights(trunk: nn.Module, path: str) -> None:
    """Load an ImageNet checkpoint, without running code from it. No parameter may be missing.

    Its classifier is not used, and neither are blocks beyond a stage's depth: the fMRI encoder
    takes four of the five blocks in the third stage of `vssm_tiny_0230`.
    """
    # Training checkpoints also hold their settings, which can be read as plain containers.
    with torch.serialization.safe_globals(
        [argparse.Namespace, (OrderedDict, "yacs.config.CfgNode")]
    ):
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    state = {k.removeprefix("module."): value for k, value in content.get("model", content).items()}
    layers = dict(trunk.named_modules())

    def is_used(key: str) -> bool:
        block = re.match(r"layers\.\d+\.blocks\.\d+", key)
        return block[0] in layers if block else not key.startswith("classifier.")

    try:
        trunk.load_state_dict({key: value for key, value in state.items() if is_used(key)})
    except RuntimeError as error:  # The authors publish several architectures as VMamba-T.
        raise InputError(
            f"Cannot load the weights in {path}: {format_exception(error)} {_DOWNLOAD_HINT}"
        ) from error


def _build_downsampler(width: int, next_width: int) -> list[nn.Module]:
    """Build layers that halve the resolution, from channels first to channels last."""
    conv = nn.Conv2d(width, next_width, 3, stride=2, padding=1)
    return [conv, Permute(_TO_CHANNELS_LAST), nn.LayerNorm(next_width)]


def _create_projections(in_width: int, out_width: int) -> nn.Parameter:
    bound = in_width**-0.5
    return nn.Parameter(torch.empty(DIRECTION_COUNT, out_width, in_width).uniform_(-bound, bound))
