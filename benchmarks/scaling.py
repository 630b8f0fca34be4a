"""How time and memory grow with targets and images, on simulated data.

python -m benchmarks.scaling
"""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

import ventralis
from benchmarks.processes import time_cli_call, time_cli_process
from benchmarks.timing import create_scratch_directory, print_header, print_row, write_config
from benchmarks.whole_job import IMAGE_COUNT, TARGET_COUNT, write_subject
from encoders import BackboneSpec, RidgeEncoder

# The pixel backbone excludes the network's time from the measurement.
PIXEL_BACKBONE = BackboneSpec("pixels", size_px=8)


def measure_target_scaling() -> None:
    for target_count in (10, TARGET_COUNT):
        with create_scratch_directory() as directory:
            write_subject(directory, target_count)
            config = write_config("fmri/ridge", directory)
            fit = "fit", "-c", config, "--data.root", directory, "--run_dir"
            label = f"`fmri/ridge`, {IMAGE_COUNT:,} images, {target_count:,} targets"
            print_row([f"{label}, cold cache", time_cli_process(*fit, directory / "run")])


def measure_image_scaling(directory: Path) -> None:
    root, run_dir, images, output = (directory / name for name in ("data", "run", "new", "output"))
    time_cli_call("simulate", "table", root, "--targets=2000", "--subjects=1")
    ventralis.fit(RidgeEncoder([PIXEL_BACKBONE]), root, run_dir, verbose=False)
    images.mkdir()
    rng = np.random.default_rng(0)
    for start, image_count in pairwise((0, 7300, 73_000)):
        for index in range(start, image_count):
            pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(images / f"{index}.png")
        flags = "--ckpt_path", run_dir, "--images", images, "--run_dir", output
        cost = time_cli_process("predict", *flags)
        print_row([f"`predict` from pixels, {image_count:,} images, 2,000 targets", cost])
        shutil.rmtree(output)


def main() -> None:
    print_header(["Work", "Time and peak memory"])
    measure_target_scaling()
    with create_scratch_directory() as directory:
        measure_image_scaling(directory)


if __name__ == "__main__":
    main()
