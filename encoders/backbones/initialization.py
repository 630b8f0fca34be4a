"""Building a network without drawing the random weights that a checkpoint will overwrite."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Module = TypeVar("Module", bound=nn.Module)

# `erfinv_` is the slow step of timm's truncated normal distribution.
_RANDOM_FILLS = frozenset({"erfinv_", "kaiming_uniform_", "normal_", "uniform_"})


class _NanInitialization(TorchFunctionMode):
    """Fills parameters with NaN instead of random numbers, in this thread only."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                tensor.detach().fill_(torch.nan)
                return tensor
        return func(*args, **kwargs)


def build_pretrained(build: Callable[[], Module]) -> Module:
    """Return `build()`, which constructs a network and loads its weights, without random fills.

    Some libraries accept incomplete checkpoints. If a NaN remains, the network is therefore built
    again with its random initialization.
    """
    with torch.random.fork_rng(devices=[]), _NanInitialization():
        module = build()
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    return build() if any(tensor.detach().sum().isnan() for tensor in tensors) else module
