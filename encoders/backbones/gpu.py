"""Running frozen networks on a GPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Result = TypeVar("Result")
# cuDNN plans each kernel again for every thread that calls it, so a single thread makes the calls.
_EXECUTOR = ThreadPoolExecutor(1, "gpu")


def run_on_gpu_thread(function: Callable[[], Result]) -> Result:
    """Call `function` on the shared GPU thread, with TF32 disabled."""
    return _EXECUTOR.submit(_run_without_tf32, function).result()


def _run_without_tf32(function: Callable[[], Result]) -> Result:
    # By default cuDNN rounds the inputs of float32 convolutions to 10 mantissa bits.
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        return function()
    finally:
        settings.fp32_precision = previous_precision
