"""VMamba's four selective scans of a feature map, fused into one kernel on a CUDA device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pkgutil import resolve_name

import torch
from torch import Tensor
from torch.nn.functional import softplus

from numerics.scan import run_selective_scan

DIRECTION_COUNT = 4
_PROBE_TOLERANCE = 1e-2  # Allows for TF32 in the projection of `low_rank`


def run_cross_scan(
    inputs: Tensor,
    low_rank: Tensor,
    delta_weight: Tensor,
    delta_bias: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
) -> Tensor:
    """Sum `run_selective_scan` by rows, by columns, by rows reversed and by columns reversed.

    Each channel has one state, and `delta = softplus(delta_weight @ low_rank + delta_bias)`. The
    recurrence runs in float32 under autocast too.

    Args:
        inputs: (n, height, width, channels), which is also the shape of the float32 output.
        low_rank: (n, height, width, 4, rank).
        delta_weight: (4, channels, rank).
        delta_bias: (4, channels).
        a: (4, channels) negative decay rates.
        b: (n, height, width, 4) input projection.
        c: Output projection, with the shape of `b`.
    """
    scan = _select_cuda_scan(inputs.device) if inputs.is_cuda else run_unfused_cross_scan
    return scan(inputs, low_rank, delta_weight, delta_bias, a, b, c)


def run_unfused_cross_scan(*arguments: Tensor) -> Tensor:
    """Compute `run_cross_scan` in plain tensor operations, on any device."""
    inputs, low_rank, delta_weight, delta_bias, a, b, c = arguments
    _, height, width, _ = inputs.shape
    sequences = _arrange_sequences([inputs] * DIRECTION_COUNT)
    coefficients = torch.cat([low_rank, b[..., None], c[..., None]], 4)
    low_rank, b, c = _arrange_sequences(coefficients.unbind(3)).tensor_split([-2, -1], 3)
    delta = torch.einsum("lnkr,kcr->lnkc", low_rank, delta_weight)
    with torch.autocast(inputs.device.type, enabled=False):
        delta = softplus(delta.float() + delta_bias.float())
        scanned = run_selective_scan(sequences.float(), delta, a[:, None], b.float(), c.float())
    rows, columns, rows_back, columns_back = scanned.unbind(2)
    rows = (rows + rows_back.flip(0)).unflatten(0, (height, width))
    columns = (columns + columns_back.flip(0)).unflatten(0, (width, height))
    output: Tensor = (rows + columns.transpose(0, 1)).permute(2, 0, 1, 3)
    return output


def create_cross_scan_arguments(
    shape: tuple[int, int, int, int], rank: int, device: torch.device
) -> list[Tensor]:
    """Return seeded random arguments that require gradients, for `inputs` of this `shape`."""
    per_position, per_channel = (*shape[:3], DIRECTION_COUNT), (DIRECTION_COUNT, shape[3])
    shapes = shape, (*per_position, rank), (*per_channel, rank), per_channel, per_channel
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(s, generator=generator) for s in (*shapes, per_position, per_position)]
    arguments[4] = -0.1 * arguments[4].abs()
    return [argument.to(device).requires_grad_() for argument in arguments]


def _arrange_sequences(maps: Sequence[Tensor]) -> Tensor:
    """Stack each direction's (n, height, width, k) map as (length, n, 4, k) in scan order."""
    sequences = []
    for direction, values in enumerate(maps):
        values = values.permute((2, 1, 0, 3) if direction % 2 else (1, 2, 0, 3))
        sequences.append((values.flip(0, 1) if direction >= 2 else values).flatten(0, 1))
    return torch.stack(sequences, 2)


@cache
def _select_cuda_scan(device: torch.device) -> Callable[..., Tensor]:
    """Return the Triton scan if it runs on `device` and matches the unfused one on a probe.

    Triton needs Linux, a C compiler and a recent GPU, none of which torch itself requires.
    """
    try:
        fused: Callable[..., Tensor] = resolve_name("numerics.scan_kernels:run_fused_cross_scan")
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            arguments = create_cross_scan_arguments((2, 7, 10, 48), 2, device)
            outputs = [scan(*arguments) for scan in (fused, run_unfused_cross_scan)]
            results = [(y, *torch.autograd.grad(y.square().sum(), arguments)) for y in outputs]
        for actual, expected in zip(*results, strict=True):
            if not (actual - expected).norm() <= _PROBE_TOLERANCE * expected.norm():
                raise ValueError("its results differ from the unfused scan's")
    except Exception as error:  # The compiler and the driver have their own exception types.
        message = f"VMamba uses the slower unfused scan, since the Triton kernel failed: {error!r}"
        warnings.warn(message, stacklevel=1)
        return run_unfused_cross_scan
    return fused
