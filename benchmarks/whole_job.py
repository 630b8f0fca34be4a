"""From 1,000 image files to held-out scores and a saved model, compared with timm and himalaya.

    python -m benchmarks.whole_job [IMAGE_COUNT [TARGET_COUNT]]

Both use ResNet-18's four stages on a 3 x 3 grid and the same 5 folds, and fit all images last.
Ventralis starts with an empty cache and writes the report. Both are timed as processes, from the
start of the interpreter to its exit, and also without their imports.
"""

import json
import sys
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import whole_job_peer
from benchmarks.processes import save_photos, time_cli_call, time_cli_process, time_process
from benchmarks.timing import WEIGHTS, create_scratch_directory, print_header, print_row
from benchmarks.whole_job_peer import NETWORK, POOL_SIZE
from datamodules.simulators import tuning

IMAGE_COUNT, TARGET_COUNT = 1000, 39_548


def write_subject(
    root: Path, target_count: int, image_count: int = IMAGE_COUNT, suffix: str = ".jpg"
) -> None:
    names = [path.name for path in save_photos(root / "images", range(image_count), suffix)]
    rng = np.random.default_rng(0)
    scenes = (tuning.draw_scene(index, seed=0) for index in range(image_count))
    signal = tuning.compute_planted_signal(scenes, target_count, rng)
    np.save(root / "responses.npy", tuning.add_noise(signal, 1.5, rng))
    pd.DataFrame({"image": names}).to_csv(root / "trials.csv", index=False)
    tuning.mark_simulated(root)


def main(image_count: int = IMAGE_COUNT, target_count: int = TARGET_COUNT) -> None:
    warnings.simplefilter("ignore")
    taps = [{"layer": f"layer{stage}", "pool": POOL_SIZE, "band": "all"} for stage in (1, 2, 3, 4)]
    backbone = {"name": NETWORK, "weights": WEIGHTS, "taps": taps, "interpolation": "bicubic"}
    backbones = json.dumps([backbone])
    with create_scratch_directory() as directory:
        write_subject(root := directory / "data", target_count, image_count)
        fit = "fit", "-c", "fmri/ridge", "--model.backbones", backbones, "--data.root", root
        process = time_cli_process(*fit, "--run_dir", directory / "run")
        peer_process = time_process(
            "-m", whole_job_peer.__name__, root, directory / "run/heldout.h5", directory / "peer"
        )
        import_module("ventralis.commands.lightning")  # Outside the timed call
        with create_scratch_directory() as second_directory:
            python_s = time_cli_call(*fit, "--run_dir", second_directory / "run")
        metrics, peer = (
            json.loads((directory / name / "metrics.json").read_text()) for name in ("run", "peer")
        )
    print_header(["Method", "As a process", "Ratio", "Without imports", "Ratio", "Mean r"])
    peer_times = f"{peer['total_s']:.1f} s, {peer['features_s']:.1f} s of them for features"
    print_row(["timm + himalaya", peer_process, "", peer_times, "", f"{peer['mean_r']:.4f}"])
    process_cells = process, f"{peer_process.time_s / process.time_s:.1f}x"
    python_cells = f"{python_s:.1f} s", f"{peer['total_s'] / python_s:.1f}x"
    print_row(["Ventralis", *process_cells, *python_cells, f"{metrics['mean_r']:.4f}"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
