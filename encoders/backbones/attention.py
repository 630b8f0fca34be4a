"""Attention as two matrix products, where that is faster than torch's fused kernel."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

# With more tokens the scores exceed the CPU cache, and the fused kernel is as fast.
_MAX_TOKENS = 1024


def select_attention_kernel(
    device: torch.device, dtype: torch.dtype
) -> AbstractContextManager[Any]:
    """Return a thread-local context. The fused CPU kernel is fast in bfloat16 only with AMX."""
    is_slow = (device.type, dtype) == ("cpu", torch.bfloat16)
    return (
        _UnfusedAttention() if is_slow and not torch.cpu._is_amx_tile_supported() else nullcontext()
    )


class _UnfusedAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3:
            has_default_options = not any(
                isinstance(value, Tensor) or value for value in kwargs.values()
            )
            query, key, value = args
            if has_default_options and key.shape[-2] <= _MAX_TOKENS:
                return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        return func(*args, **kwargs)
