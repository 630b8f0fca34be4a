"""The Triton cross scan against the unfused one, which `test_vmamba.py` compares with a loop."""

import os
import subprocess
import sys

import pytest
import torch

from numerics import cross_scan
from numerics.cross_scan import create_cross_scan_arguments, run_unfused_cross_scan
from tests.helpers import REPOSITORY


def assert_equals_unfused_scan(scan, arguments, tolerance):
    """Compare the output and every gradient by their norms."""
    outputs = scan(*arguments), run_unfused_cross_scan(*arguments)
    weights = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1))
    results = [(y, *torch.autograd.grad(y, arguments, weights.to(y.device))) for y in outputs]
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


def check_interpreted_kernels():
    from numerics.scan_kernels import run_fused_cross_scan

    # Two tiles of steps; two tiles of channels; and steps as small as VMamba's initial ones
    for shape, bias in [((2, 3, 7, 3), 0), ((1, 2, 1, 66), -7)]:
        arguments = create_cross_scan_arguments(shape, 2, torch.device("cpu"))
        arguments[3].data += bias
        assert_equals_unfused_scan(run_fused_cross_scan, arguments, 1e-5)


@pytest.mark.subprocess
def test_the_kernels_equal_the_unfused_scan_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = f"import {__name__} as module; module.check_interpreted_kernels()"
    # Triton reads the variable when it is imported.
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=REPOSITORY, check=True)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda *arguments: 1.1 * run_unfused_cross_scan(*arguments), "results differ"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_failing_kernel_is_reported_and_not_used(monkeypatch, kernel, message):
    monkeypatch.setattr(cross_scan, "resolve_name", lambda _: kernel)
    with pytest.warns(UserWarning, match=message), torch.inference_mode():
        scan = cross_scan._select_cuda_scan.__wrapped__(torch.device("cpu"))
    assert scan is run_unfused_cross_scan


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --cuda")
@pytest.mark.parametrize("shape", [(3, 56, 56, 192), (2, 7, 5, 1536), (1, 1, 1, 7)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_the_cuda_kernels_equal_the_unfused_scan(shape, dtype, tolerance):
    arguments = create_cross_scan_arguments(shape, 6, torch.device("cuda"))
    for index in (0, 1, 2, 5, 6):  # Those that autocast rounds
        arguments[index] = arguments[index].to(dtype)
    assert cross_scan._select_cuda_scan(arguments[0].device) is not run_unfused_cross_scan
    assert_equals_unfused_scan(cross_scan.run_cross_scan, arguments, tolerance)
