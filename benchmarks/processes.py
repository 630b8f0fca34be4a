"""Timing the command line, in a subprocess and in this process."""

import io
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import cli
from datamodules.simulators.tuning import draw_scene

# On Linux a child inherits its parent's peak memory, so a small launcher starts the command.
_LAUNCHER = (
    "import resource, subprocess, sys; "
    "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    time_s: float
    peak_gb: float

    def __str__(self) -> str:
        return f"{self.time_s:.1f} s, {self.peak_gb:.1f} GB"


def time_cli_process(*args: object) -> Cost:
    """Measure a command of Ventralis from the start of the interpreter to its exit."""
    return time_process(cli.__file__, *args)


def time_process(*python_args: object) -> Cost:
    """Measure a Python process. The peak memory is that of its largest process, not their sum."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, python_args)]
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)
    return Cost(time.perf_counter() - start, int(process.stdout) * BYTES_PER_RSS_UNIT / 1e9)


def time_cli_call(*args: object) -> float:
    """Return the seconds that `cli.main` takes in a process that has imported the package."""
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        cli.main([str(arg) for arg in args])
    return time.perf_counter() - start


def save_photos(directory: Path, indices: range, suffix: str = ".jpg") -> list[Path]:
    """Save simulated scenes as `.jpg` or `.png` files of NSD's size."""
    directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(_save_photo, directory, suffix), indices, chunksize=16))


def _save_photo(directory: Path, suffix: str, index: int) -> Path:
    path = directory / f"{index:05d}{suffix}"
    photo = Image.fromarray(draw_scene(index, seed=0)).resize((425, 425))
    if suffix == ".png":  # Noise gives the file the size and decoding time of a photograph.
        noise = np.random.default_rng(index).integers(8, size=(425, 425, 3), dtype=np.uint8)
        photo = Image.fromarray(np.asarray(photo) ^ noise)
    photo.save(path, quality=90, compress_level=1)
    return path
