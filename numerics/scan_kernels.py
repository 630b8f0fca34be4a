"""Triton kernels of `numerics.cross_scan.run_cross_scan`.

A program scans one image, one direction and one block of channels. It addresses the map in that
direction's order, so nothing is flipped or transposed in memory. All tensors are contiguous.
"""

# Triton interprets a kernel's annotations, so the kernels have only those that it needs.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped, import-not-found"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

# The tile that a program scans in parallel before it carries the state on
_TILE_STEPS, _TILE_CHANNELS = 16, 64


def run_fused_cross_scan(*arguments: Tensor) -> Tensor:
    """Compute `run_cross_scan` with one kernel for the forward pass and one for the backward."""
    inputs, low_rank, delta_weight, *rest = arguments
    # Unlike a batched product, a single one splits the long sum of the weight's gradient.
    raw_delta = linear(low_rank.flatten(3), torch.block_diag(*delta_weight))
    raw_delta = raw_delta.unflatten(3, (len(delta_weight), -1))
    output: Tensor = _FusedCrossScan.apply(*(x.contiguous() for x in (inputs, raw_delta, *rest)))
    return output


class _FusedCrossScan(torch.autograd.Function):
    """Takes (inputs, raw_delta, delta_bias, a, b, c); `raw_delta` is (n, height, width, 4, C)."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        states, outputs = (torch.empty_like(tensors[1], dtype=torch.float32) for _ in range(2))
        _launch_kernel(_scan_forward, *tensors, states, outputs)
        ctx.save_for_backward(*tensors, states)
        return outputs.sum(3)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (grad_output,), (*tensors, states) = gradients, ctx.saved_tensors
        _, raw_delta, _, a, b, _ = tensors
        grad_inputs, grad_raw_delta = torch.empty_like(states), torch.empty_like(raw_delta)
        # Partial sums per program, since atomic additions would not be deterministic.
        per_image = [states.new_empty(len(states), *a.shape) for _ in range(2)]
        block_count = triton.cdiv(a.shape[1], _TILE_CHANNELS)
        per_block = [states.new_empty(block_count, *b.shape) for _ in range(2)]
        outputs = grad_inputs, grad_raw_delta, *per_image, *per_block
        _launch_kernel(_scan_backward, *tensors, states, grad_output.contiguous(), *outputs)
        return grad_inputs.sum(3), grad_raw_delta, *(x.sum(0) for x in (*per_image, *per_block))


def _launch_kernel(kernel: Any, inputs: Tensor, *tensors: Tensor) -> None:
    image_count, height, width, channel_count = inputs.shape
    grid = image_count, 4, triton.cdiv(channel_count, _TILE_CHANNELS)
    with torch.cuda.device_of(inputs):  # Triton launches on the current device.
        kernel[grid](inputs, *tensors, height, width, channel_count, _TILE_STEPS, _TILE_CHANNELS)


@triton.jit
def _compose_steps(first_decay, first_value, second_decay, second_value):
    return first_decay * second_decay, first_value * second_decay + second_value


@triton.jit
def _scan_tile(decay, values, carry, tile_steps: tl.constexpr):
    """Return `x[t] = decay[t] * x[t - 1] + values[t]` from `x[-1] = carry`, and its last row."""
    decay, values = tl.associative_scan((decay, values), 0, _compose_steps)
    values += decay * carry
    is_last = tl.arange(0, tile_steps)[:, None] == tile_steps - 1
    return values, tl.sum(tl.where(is_last, values, 0.0), 0)[None, :]


@triton.jit
def _get_positions(steps, height, width):
    """Return the indices into (n, height, width) of this program's `steps`, and their validity."""
    length, direction = height * width, tl.program_id(1)
    is_valid = (steps >= 0) & (steps < length)
    steps = tl.where(direction >= 2, length - 1 - steps, steps)
    steps = tl.where(direction % 2 == 1, steps % height * width + steps // height, steps)
    return tl.program_id(0).to(tl.int64) * length + steps, is_valid


@triton.jit
def _load_float32(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _compute_softplus(x):
    # The series keeps the relative precision of log(1 + y) for small y.
    y = tl.exp(-tl.abs(x))
    series = y * (1.0 - y * (0.5 - y * (1.0 / 3.0 - 0.25 * y)))
    return tl.maximum(x, 0.0) + tl.where(y < 0.03, series, tl.log(1.0 + y))


@triton.jit(do_not_specialize=["height", "width"])
def _scan_forward(
    inputs_ptr,
    raw_delta_ptr,
    bias_ptr,
    a_ptr,
    b_ptr,
    c_ptr,
    states_ptr,
    outputs_ptr,
    height,
    width,
    channel_count,
    tile_steps: tl.constexpr,
    tile_channels: tl.constexpr,
):
    direction = tl.program_id(1)
    channels = tl.program_id(2) * tile_channels + tl.arange(0, tile_channels)[None, :]
    is_channel = channels < channel_count
    bias = _load_float32(bias_ptr + direction * channel_count + channels, is_channel)
    a = _load_float32(a_ptr + direction * channel_count + channels, is_channel)
    carry = tl.zeros((1, tile_channels), tl.float32)
    for start in range(0, height * width, tile_steps):
        steps = start + tl.arange(0, tile_steps)[:, None]
        positions, is_step = _get_positions(steps, height, width)
        rows, mask = 4 * positions + direction, is_step & is_channel
        offsets = rows * channel_count + channels
        inputs = _load_float32(inputs_ptr + positions * channel_count + channels, mask)
        delta = _compute_softplus(_load_float32(raw_delta_ptr + offsets, mask) + bias)
        drive = delta * inputs * _load_float32(b_ptr + rows, is_step)
        states, carry = _scan_tile(tl.exp(delta * a), drive, carry, tile_steps)
        tl.store(states_ptr + offsets, states, mask)
        tl.store(outputs_ptr + offsets, states * _load_float32(c_ptr + rows, is_step), mask)


@triton.jit(do_not_specialize=["height", "width"])
def _scan_backward(
    inputs_ptr,
    raw_delta_ptr,
    bias_ptr,
    a_ptr,
    b_ptr,
    c_ptr,
    states_ptr,
    grad_output_ptr,
    grad_inputs_ptr,
    grad_raw_delta_ptr,
    grad_bias_ptr,
    grad_a_ptr,
    grad_b_ptr,
    grad_c_ptr,
    height,
    width,
    channel_count,
    tile_steps: tl.constexpr,
    tile_channels: tl.constexpr,
):
    direction, block, length = tl.program_id(1), tl.program_id(2), height * width
    channels = block * tile_channels + tl.arange(0, tile_channels)[None, :]
    is_channel = channels < channel_count
    bias = _load_float32(bias_ptr + direction * channel_count + channels, is_channel)
    a = _load_float32(a_ptr + direction * channel_count + channels, is_channel)
    block_offset = block.to(tl.int64) * tl.num_programs(0) * length * 4
    carry = tl.zeros((1, tile_channels), tl.float32)
    grad_bias = tl.zeros((tile_steps, tile_channels), tl.float32)
    grad_a = tl.zeros((tile_steps, tile_channels), tl.float32)
    for start in range(0, length, tile_steps):
        steps = length - 1 - start - tl.arange(0, tile_steps)[:, None]
        positions, is_step = _get_positions(steps, height, width)
        rows, mask = 4 * positions + direction, is_step & is_channel
        offsets, map_offsets = rows * channel_count + channels, positions * channel_count + channels

        # grad_states[t] = decay[t + 1] * grad_states[t + 1] + c[t] * grad_output[t]
        following, has_following = _get_positions(steps + 1, height, width)
        following = (4 * following + direction) * channel_count + channels
        following_raw = _load_float32(raw_delta_ptr + following, has_following & is_channel)
        following_decay = tl.exp(_compute_softplus(following_raw + bias) * a)
        grad_output = _load_float32(grad_output_ptr + map_offsets, mask)
        drive = grad_output * _load_float32(c_ptr + rows, is_step)
        grad_states, carry = _scan_tile(following_decay, drive, carry, tile_steps)

        # Masked inputs and states are 0, which removes masked steps from the sums.
        previous, has_previous = _get_positions(steps - 1, height, width)
        previous = (4 * previous + direction) * channel_count + channels
        previous_states = _load_float32(states_ptr + previous, has_previous & is_channel)
        inputs = _load_float32(inputs_ptr + map_offsets, mask)
        b = _load_float32(b_ptr + rows, is_step)
        raw_delta = _load_float32(raw_delta_ptr + offsets, mask) + bias
        delta = _compute_softplus(raw_delta)
        decayed_states = tl.exp(delta * a) * previous_states
        grad_exponent = grad_states * decayed_states
        grad_raw_delta = (grad_exponent * a + grad_states * b * inputs) * tl.sigmoid(raw_delta)
        grad_bias += grad_raw_delta
        grad_a += grad_exponent * delta
        tl.store(grad_inputs_ptr + offsets, grad_states * delta * b, mask)
        tl.store(grad_raw_delta_ptr + offsets, grad_raw_delta, mask)
        grad_b = tl.sum(grad_states * delta * inputs, 1)
        grad_c = tl.sum(grad_output * (decayed_states + delta * inputs * b), 1)
        tl.store(grad_b_ptr + block_offset + rows, grad_b[:, None], is_step)
        tl.store(grad_c_ptr + block_offset + rows, grad_c[:, None], is_step)
    parameter_offsets = (4 * tl.program_id(0) + direction) * channel_count + channels
    tl.store(grad_bias_ptr + parameter_offsets, tl.sum(grad_bias, 0)[None, :], is_channel)
    tl.store(grad_a_ptr + parameter_offsets, tl.sum(grad_a, 0)[None, :], is_channel)
