"""Reading each format of a lab's betas, compared with nilearn's maskers, on simulated data.

    python -m benchmarks.betas [FORMAT ...] [--trials N] [--voxels N] [--runs N ...]

`Reading` opens the files and extracts the masked betas into an empty cache. `Setup` is the
DataModule's whole `setup` with another empty cache, so it also reads the events and images, and
averages the trials. Each trial has its own image, so the means are as large as the betas. Each
measurement has its own process, and its memory is the peak RSS above that of the imports. The page
cache is warm on both sides. Writing one file of the default size takes up to 17 GB of memory.
"""

import argparse
import multiprocessing
import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas as pd
import psutil
import torch
from nilearn.maskers import NiftiMasker, SurfaceMasker
from nilearn.surface import InMemoryMesh, SurfaceImage
from PIL import Image

from benchmarks.processes import BYTES_PER_RSS_UNIT, Cost
from benchmarks.timing import create_scratch_directory, print_header, print_row
from datamodules import ResponseDataModule
from datamodules.grids import CiftiGrid, Grid, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.readers.betas.files import open_betas
from datamodules.readers.betas.store import load_betas
from datamodules.simulators.betas_files import write_betas

SUFFIXES = {
    "nifti": ".nii",
    "nifti-gzip": ".nii.gz",
    "gifti": ".func.gii",
    "cifti": ".dtseries.nii",
    "glmsingle-hdf5": ".hdf5",
    "glmsingle-npy": ".npy",
    "glmsingle-mat7.3": ".mat",
    "glmsingle-mat7": ".mat",
}
HEMISPHERES = {"lh": "hemi-L", "rh": "hemi-R"}
# The masks' fractions of a volume, and of a hemisphere with its medial wall
VOLUME_FRACTION, SURFACE_FRACTION = 0.5, 0.9
PRELOADED_MODULES = ["benchmarks.processes", "datamodules.responses", "nilearn.maskers"]
# For each part of a run: the BIDS entity in its file's name, its grid, and its selected locations
Parts = dict[str, tuple[Grid, np.ndarray]]


def write_masks(root: Path, name: str, voxel_count: int) -> Parts:
    """Choose the grids of the format `name`, and write the masks that it needs."""
    if name == "gifti":
        parts, selected_count = {}, voxel_count // 2
        for hemisphere, entity in HEMISPHERES.items():
            grid = SurfaceGrid(round(selected_count / SURFACE_FRACTION), hemisphere)
            mask = np.arange(grid.location_count) < selected_count
            write_betas(root / f"{entity}_mask.func.gii", mask[None], grid)
            parts[f"{entity}_"] = grid, np.flatnonzero(mask)
        return parts
    if name == "cifti":
        vertices = np.arange(voxel_count)
        axis = nibabel.cifti2.BrainModelAxis.from_surface(vertices, voxel_count, "CortexLeft")
        return {"": (CiftiGrid(axis), vertices)}
    shape = (ceil((voxel_count / VOLUME_FRACTION) ** (1 / 3)),) * 3
    distances = np.square(np.indices(shape) - shape[0] / 2).sum(0).ravel()
    mask = distances.argsort().argsort() < voxel_count
    write_betas(root / "mask.nii.gz", mask[None], grid := VolumeGrid(shape, np.eye(4)))
    if SUFFIXES[name] in (".npy", ".mat"):  # These hold only the mask's voxels.
        return {"": (VectorGrid(voxel_count), np.arange(voxel_count))}
    return {"": (grid, np.flatnonzero(mask))}


def write_runs(root: Path, name: str, parts: Parts, trial_count: int, run_count: int) -> None:
    """Write each run's events and betas, which are noise in the mask. All runs are copies."""
    rng = np.random.default_rng(0)
    for run, trials in enumerate(np.arange(trial_count).reshape(run_count, -1), 1):
        events = pd.DataFrame({"onset": 4 * trials, "stim_file": [f"{n}.png" for n in trials]})
        events.to_csv(root / f"run-{run:03d}_events.tsv", sep="\t", index=False)
    for entity, (grid, locations) in parts.items():
        values = np.zeros((trial_count // run_count, grid.location_count), np.float32)
        for trial in values:
            trial[locations] = rng.standard_normal(len(locations), np.float32)
        paths = [
            root / f"run-{run + 1:03d}_{entity}betas{SUFFIXES[name]}" for run in range(run_count)
        ]
        write_betas(paths[0], values, grid, name.partition("-mat")[2])
        for path in paths[1:]:
            shutil.copyfile(paths[0], path)


def write_stimuli(directory: Path, image_count: int) -> None:
    directory.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(image_count, 16, 16, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(directory / f"{index}.png")


def list_runs(root: Path, parts: Parts) -> list[tuple[Path, ...]]:
    return list(zip(*(sorted(root.glob(f"*{entity}betas.*")) for entity in parts), strict=True))


def read_with_ventralis(root: Path, parts: Parts) -> np.ndarray:
    """Return the last trial, like `read_with_nilearn`."""
    blocks = [list(map(open_betas, paths)) for paths in list_runs(root, parts)]
    stored = load_betas(blocks, [locations for _, locations in parts.values()])
    return stored(torch.tensor([sum(block[0].trial_count for block in blocks) - 1]))[0].numpy()


def set_up_datamodule(root: Path) -> None:
    masks = [path.name for path in root.glob("*mask*")] or None
    ResponseDataModule(root, betas="*_betas.*", mask=masks).load("fit")


def read_with_nilearn(root: Path, parts: Parts) -> np.ndarray:
    """Mask all runs. They are not concatenated, which would double the memory."""
    runs = list_runs(root, parts)
    if len(parts) == 1:
        masker = NiftiMasker(root / "mask.nii.gz", standardize=None, reports=False).fit()
        return [masker.transform(path) for (path,) in runs][-1][-1]
    vertex_count = next(iter(parts.values()))[0].location_count
    mesh = InMemoryMesh(np.zeros((vertex_count, 3)), np.array([[0, 1, 2]]))

    def load_surface(left_path: Path, right_path: Path) -> SurfaceImage:
        return SurfaceImage({"left": mesh, "right": mesh}, {"left": left_path, "right": right_path})

    mask = load_surface(*sorted(root.glob("*mask*")))
    masker = SurfaceMasker(mask, standardize=None, reports=False).fit()
    return [masker.transform(load_surface(*paths)) for paths in runs][-1][-1]


def measure_call(function: Callable[..., Any], *args: Any) -> tuple[Cost, Any]:
    with create_scratch_directory():
        initial_bytes, start = psutil.Process().memory_info().rss, time.perf_counter()
        result = function(*args)
        time_s = time.perf_counter() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_PER_RSS_UNIT
    return Cost(time_s, (peak_bytes - initial_bytes) / 1e9), result


def measure_in_process(function: Callable[..., Any], *args: Any) -> tuple[Cost, Any]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure_call, function, *args).result()


def measure_format(root: Path, name: str, parts: Parts, betas_gb: float) -> list[str]:
    """Return the table's cells for the files in `root`."""
    reading, actual = measure_in_process(read_with_ventralis, root, parts)
    setup, _ = measure_in_process(set_up_datamodule, root)
    cells = [str(reading), str(setup), f"{setup.peak_gb / betas_gb:.2f}"]
    if name not in ("nifti", "nifti-gzip", "gifti"):
        return [*cells, "", ""]
    try:
        peer, expected = measure_in_process(read_with_nilearn, root, parts)
    except (BrokenProcessPool, MemoryError):
        return [*cells, "out of memory", ""]
    np.testing.assert_array_equal(actual, expected)
    speedups = (f"{peer.time_s / cost.time_s:.1f}x" for cost in (reading, setup))
    return [*cells, str(peer), ", ".join(speedups)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.betas")
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(SUFFIXES))
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--voxels", type=int, default=100_000, help="in the mask")
    parser.add_argument("--runs", type=int, nargs="+", default=[1, 40], help="divisors of --trials")
    options = parser.parse_args()
    betas_gb = 4 * options.trials * options.voxels / 1e9
    print(f"{options.trials:,} trials x {options.voxels:,} voxels: {betas_gb:.2f} GB as float32\n")
    titles = ["Reading", "Setup", "Setup's memory / betas", "nilearn", "Speedup: reading, setup"]
    print_header(["Format", "Runs", *titles])
    with create_scratch_directory() as directory:
        write_stimuli(directory / "stimuli", options.trials)
        for name, run_count in product(options.formats or SUFFIXES, options.runs):
            (root := directory / "study").mkdir()
            (root / "stimuli").symlink_to(directory / "stimuli")
            parts = write_masks(root, name, options.voxels)
            measure_in_process(write_runs, root, name, parts, options.trials, run_count)
            print_row([name, run_count, *measure_format(root, name, parts, betas_gb)])
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
