"""Shared by all benchmarks: the device, the weights, timing, an empty cache and table output."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TypeVar
from unittest.mock import patch

import torch
import yaml

# As on the command line. An empty CUDA_VISIBLE_DEVICES keeps everything on the CPU.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# `python -m benchmarks --random-weights` sets this variable for each benchmark's process.
RANDOM_WEIGHTS_VARIABLE = "VENTRALIS_BENCH_RANDOM_WEIGHTS"
USE_RANDOM_WEIGHTS = bool(os.environ.get(RANDOM_WEIGHTS_VARIABLE))
# For `BackboneSpec.weights`
WEIGHTS = "untrained" if USE_RANDOM_WEIGHTS else "pretrained"
_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
Result = TypeVar("Result")


@dataclass
class GpuUtilization:
    """Samples of the percentage of time in which any process ran a kernel on `DEVICE`."""

    samples_percent: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{fmean(self.samples_percent):.0f}%" if self.samples_percent else "not measured"


@contextmanager
def record_gpu_utilization() -> Iterator[GpuUtilization]:
    """Sample the GPU every 0.1 s. The result is filled on exit, and stays empty on the CPU.

    The driver averages over up to 1 s, so the block should last several seconds.
    """
    utilization = GpuUtilization()
    if DEVICE.type != "cuda":
        yield utilization
        return
    # A sampling thread would miss the intervals in which the measured code holds the GIL.
    command = [
        *("nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(DEVICE).uuid}"),
        *("--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            sampler.stdout.readline()  # The first sample covers the time before the block.
            yield utilization
            torch.cuda.synchronize()
        finally:
            sampler.terminate()
        utilization.samples_percent += map(int, filter(str.isdigit, sampler.stdout.read().split()))


def write_config(name: str, directory: Path) -> Path:
    """Copy the shipped config `name`, such as `fmri/ridge`, with random weights if requested."""
    config = yaml.safe_load((_CONFIG_DIRECTORY / f"{name}.yaml").read_text())
    settings = config["model"]["init_args"]
    for backbone in settings.get("backbones") or [settings["backbone"]]:
        if USE_RANDOM_WEIGHTS:
            backbone["weights"] = WEIGHTS
    path = directory / f"{name.replace('/', '_')}.yaml"
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    return path


def measure_best_time(
    function: Callable[[], Result], budget_s: float = 8.0
) -> tuple[float, Result]:
    """Return the seconds of the fastest of up to five calls within `budget_s`, and a result."""
    times_s: list[float] = []
    while not times_s or (len(times_s) < 5 and sum(times_s) < budget_s):
        start = time.perf_counter()
        result = function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start)
    return min(times_s), result


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Yield a temporary directory, and use a new, empty feature cache while it exists."""
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.dict(os.environ, VENTRALIS_CACHE=str(Path(directory, ".cache"))),
    ):
        yield Path(directory)


def print_row(cells: Sequence[object]) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_header(titles: Sequence[str]) -> None:
    """Start a Markdown table."""
    print_row(titles)
    print("|" + "---|" * len(titles))
