"""Optimizations of a frozen network that preserve its layers' names and outputs."""

from collections import OrderedDict
from collections.abc import Collection
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from encoders.backbones import winograd
from encoders.backbones.spec import Precision


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Resolve `precision`; `auto` is bfloat16 only if `device` has instructions for it."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def fold_batch_norms(module: nn.Module, tapped_layers: Collection[str]) -> None:
    """Fold each batch norm into the convolution registered before it, unless that is tapped.

    Registration order may differ from the data flow, so the caller must verify the result.
    """
    for prefix, parent in list(module.named_modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if (
                type(conv) is nn.Conv2d
                and isinstance(norm, nn.BatchNorm2d)
                and norm.track_running_stats
                and norm.num_features == conv.out_channels
                and f"{prefix}.{conv_name}".lstrip(".") not in tapped_layers
            ):
                parent.add_module(conv_name, fuse_conv_bn_eval(conv, norm))
                # timm's batch norms may include an activation.
                parent.add_module(norm_name, nn.Sequential(OrderedDict(norm.named_children())))


def use_winograd(module: nn.Module) -> None:
    """Replace each supported convolution by a `WinogradConv`."""
    for name, child in list(module.named_modules()):
        if isinstance(child, nn.Conv2d) and winograd.is_supported_conv(child):
            module.set_submodule(name, winograd.WinogradConv(child))


def use_channels_last(module: nn.Module) -> None:
    """Store each convolution's weights in the memory format of its inputs."""
    for child in module.modules():
        if isinstance(child, nn.Conv2d):
            child.weight.data = child.weight.contiguous(memory_format=torch.channels_last)


def move_module(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move `module`, and cast the weights that autocast would otherwise cast for every batch."""
    module.to(device)
    for child in module.modules():
        if type(child) in (nn.Linear, nn.Conv2d):
            child.to(dtype)
