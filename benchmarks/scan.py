"""The selective scan, forward and backward, compared with a sequential loop under autograd.

On a GPU, VMamba's fused cross scan is also compared with the unfused one.

python -m benchmarks.scan
"""

from collections.abc import Callable
from functools import partial
from math import isqrt

import torch
from torch import Tensor

from benchmarks.timing import DEVICE, measure_best_time, print_header, print_row
from numerics.cross_scan import create_cross_scan_arguments, run_cross_scan, run_unfused_cross_scan
from numerics.scan import run_selective_scan

# Length, batch and channels: VMamba-Tiny's four stages at 224 px, and a single image.
CASES = [(3136, 8, 192), (784, 8, 384), (196, 8, 768), (49, 8, 1536), (3136, 1, 192)]
# That of `fmri/vmamba`
CROSS_SCAN_BATCH_SIZE = 64


def scan_sequentially(
    inputs: Tensor, step: Tensor, rate: Tensor, write: Tensor, read: Tensor
) -> Tensor:
    """Evaluate the recurrence directly, with the state-independent terms precomputed."""
    decays = (step.unsqueeze(3) * rate).exp()
    drives = (step * inputs).unsqueeze(3) * write.unsqueeze(4)
    states = [torch.zeros_like(drives[0])]
    for decay, drive in zip(decays.unbind(), drives.unbind(), strict=True):
        states.append(torch.addcmul(drive, decay, states[-1]))
    return (torch.stack(states[1:]) * read.unsqueeze(4)).sum(3)


def create_scan_inputs(
    length: int, batch: int, channels: int, state_size: int, dtype: torch.dtype
) -> list[Tensor]:
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=dtype)
    inputs, step = draw(2, length, batch, 4, channels)
    write, read = draw(2, length, batch, 4, state_size)
    tensors = inputs, 0.1 * step.abs(), -draw(4, state_size, channels).exp(), write, read
    return [tensor.to(DEVICE, copy=True).requires_grad_() for tensor in tensors]


def run_forward_and_backward(scan: Callable[..., Tensor], tensors: list[Tensor]) -> Tensor:
    return torch.autograd.grad(scan(*tensors), tensors, tensors[0].detach())[1]


def print_comparison(label: str, scans: list[Callable[..., Tensor]], tensors: list[Tensor]) -> None:
    (ventralis_s, actual), (baseline_s, expected) = (
        measure_best_time(partial(run_forward_and_backward, scan, tensors)) for scan in scans
    )
    times = [f"{1000 * time_s:.1f} ms" for time_s in (ventralis_s, baseline_s)]
    error = (actual - expected).norm() / expected.norm()
    print_row([label, *times, f"{baseline_s / ventralis_s:.1f}x", f"{error:.0e}"])


def main() -> None:
    print_header(["Length x batch x channels", "Ventralis", "Loop", "Ratio", "Gradient differs by"])
    for case in CASES:
        tensors = create_scan_inputs(*case, state_size=1, dtype=torch.float32)
        label = " x ".join(map(str, case))
        print_comparison(label, [run_selective_scan, scan_sequentially], tensors)
    if DEVICE.type == "cuda":
        print()
        print_header(["Cross scan of a map", "Fused", "Unfused", "Ratio", "Gradient differs by"])
        for length, _, channels in CASES[:4]:
            shape = CROSS_SCAN_BATCH_SIZE, isqrt(length), isqrt(length), channels
            tensors = create_cross_scan_arguments(shape, channels // 32, DEVICE)
            label = " x ".join(map(str, shape))
            print_comparison(label, [run_cross_scan, run_unfused_cross_scan], tensors)


if __name__ == "__main__":
    main()
