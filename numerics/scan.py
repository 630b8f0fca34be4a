"""Mamba's selective scan, parallel over the sequence, in plain tensor operations."""

from typing import Any

import torch
from torch import Tensor

from numerics.arrays import split_range

_CPU_SPAN_ELEMENTS = 2**20
_MIN_SPAN = 8


def run_selective_scan(inputs: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Run a linear recurrence with time-varying coefficients, named as in the Mamba paper.

        state[t] = exp(delta[t] * a) * state[t - 1] + delta[t] * b[t] * inputs[t]
        output[t] = sum over states of c[t] * state[t]

    Args:
        inputs: (length, batch, groups, channels), which is also the shape of the output.
        delta: Step sizes after the softplus, with the shape of `inputs`.
        a: (groups, n_states, channels) negative decay rates.
        b: (length, batch, groups, n_states) input projection.
        c: Output projection, with the shape of `b`.
    """
    output: Tensor = _SelectiveScan.apply(inputs, delta, a, b, c)
    return output


class _SelectiveScan(torch.autograd.Function):
    """The backward pass is the same recurrence in reverse, so only the states are saved."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        inputs, delta, a, b, c = tensors
        states = inputs.new_empty(*b.shape, inputs.shape[-1])
        output = torch.empty_like(inputs, memory_format=torch.contiguous_format)
        for span in _get_spans(states):
            decay, chunk = (delta[span].unsqueeze(3) * a).exp_(), states[span]
            torch.mul((delta[span] * inputs[span]).unsqueeze(3), b[span, ..., None], out=chunk)
            if span.start:
                chunk[0].addcmul_(decay[0], states[span.start - 1])
            _scan_in_place(decay, chunk, reverse=False)
            output[span] = _sum_states(chunk * c[span, ..., None])
        ctx.save_for_backward(*tensors, states)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        (grad_output,), (inputs, delta, a, b, c, states) = gradients, ctx.saved_tensors
        grad_inputs, grad_delta, grad_b, grad_c = map(torch.empty_like, (inputs, delta, b, c))
        grad_a, grad_carry = torch.zeros_like(a), torch.zeros_like(states[0])
        for span in reversed(_get_spans(states)):
            span_delta, span_inputs = delta[span].unsqueeze(3), inputs[span].unsqueeze(3)
            grad_c[span] = torch.linalg.vecdot(states[span], grad_output[span].unsqueeze(3))
            grad_states = grad_output[span].unsqueeze(3) * c[span, ..., None]
            grad_states[-1] += grad_carry
            decay = (span_delta * a).exp_()
            _scan_in_place(decay.roll(-1, 0), grad_states, reverse=True)
            grad_previous_states = decay.mul_(grad_states)
            grad_carry = grad_previous_states[0].clone()

            grad_exponent = grad_previous_states
            grad_exponent[1:] *= states[span][:-1]
            grad_exponent[0] *= states[span.start - 1] if span.start else 0
            grad_a += (grad_exponent * span_delta).sum((0, 1))
            grad_b[span] = torch.linalg.vecdot(grad_states, span_delta * span_inputs)
            grad_product = _sum_states(grad_states.mul_(b[span, ..., None]))  # Of delta * inputs
            torch.mul(grad_product, delta[span], out=grad_inputs[span])
            grad_via_decay = _sum_states(grad_exponent.mul_(a))
            torch.addcmul(grad_via_decay, grad_product, inputs[span], out=grad_delta[span])
        return grad_inputs, grad_delta, grad_a, grad_b, grad_c


def _get_spans(states: Tensor) -> list[slice]:
    """Return the whole sequence on a GPU, and spans that fit in the cache on a CPU."""
    cpu_length = max(_MIN_SPAN, _CPU_SPAN_ELEMENTS // states[0].numel())
    return split_range(len(states), cpu_length if states.is_cpu else len(states))


def _sum_states(values: Tensor) -> Tensor:
    return values.squeeze(3) if values.shape[3] == 1 else values.sum(3)


def _scan_in_place(decay: Tensor, values: Tensor, reverse: bool) -> None:
    """Compute `values[t] += decay[t] * values[t - 1]` in place, with `t + 1` if `reverse`.

    This is the Brent-Kung scan: linear work in 2 log2(length) steps. It only multiplies decays,
    so it cannot overflow. `decay` is overwritten.
    """
    length = len(values)

    def get_index_pairs(first: int, distance: int) -> tuple[slice, slice]:
        """Return the destinations, every `2 * distance` indices from `first`, and their sources."""
        last = first + (length - 1 - first) // (2 * distance) * 2 * distance
        start, stop, offset = first, last + 1, -distance
        if reverse:
            start, stop, offset = length - 1 - last, length - first, distance
        return slice(start, stop, 2 * distance), slice(start + offset, stop + offset, 2 * distance)

    distances = [2**level for level in range(length.bit_length() - 1)]
    for distance in distances:
        destination, source = get_index_pairs(2 * distance - 1, distance)
        values[destination].addcmul_(decay[destination], values[source])
        decay[destination].mul_(decay[source])
    for distance in reversed(distances):
        if 3 * distance <= length:
            destination, source = get_index_pairs(3 * distance - 1, distance)
            values[destination].addcmul_(decay[destination], values[source])
