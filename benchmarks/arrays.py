"""Reading response arrays in each format, compared with loading them whole, on simulated data.

    python -m benchmarks.arrays [CASE ...] [--trials N] [--targets N]

Ventralis's time is the DataModule's whole `setup` with an empty cache: it also hashes the images,
checks the values and estimates the ceilings. The script loads the array with the format's library,
and averages each image's 4 trials with pandas. Memory is the peak RSS above that of the imports.
In all cases but `npy` and `hdf5`, trials are the fastest axis or the chunks span all trials.
"""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import scipy.io
import xarray as xr

from benchmarks.betas import measure_in_process, write_stimuli
from benchmarks.timing import create_scratch_directory, print_header, print_row
from datamodules import ResponseDataModule

REPEAT_COUNT = 4
FILE_NAMES = {
    "npy": "responses.npy",
    "npy-column-major": "responses.npy",
    "hdf5": "a.h5",
    "hdf5-transposed": "a.h5",
    "hdf5-chunked": "a.h5",
    "hdf5-gzip": "a.h5",
    "mat5": "a.mat",
    "netcdf3": "a.nc",
    "netcdf4": "a.nc",
}
TRANSPOSED_CASES = ("hdf5-transposed", "netcdf3", "netcdf4")


def write_array(path: Path, case: str, shape: tuple[int, int]) -> None:
    is_transposed = case in TRANSPOSED_CASES
    values = np.random.default_rng(0).random(shape[:: -1 if is_transposed else 1], np.float32)
    if path.suffix == ".npy":
        np.save(path, values if case == "npy" else values.reshape(shape[::-1]).T)
    elif path.suffix == ".mat":
        scipy.io.savemat(path, {"a": values})
    elif path.suffix == ".nc":
        array = xr.DataArray(values, dims=("neuroid", "presentation"), name="a")
        array.to_netcdf(path, engine="scipy" if case == "netcdf3" else "h5netcdf")
    else:
        chunks = (shape[0], 4) if case in ("hdf5-chunked", "hdf5-gzip") else None
        with h5py.File(path, "w") as file:
            file.create_dataset(
                "a", data=values, chunks=chunks, compression=("gzip" in case) or None
            )


def read_with_ventralis(path: Path, case: str) -> np.ndarray:
    """Return the first image's means, like `read_with_script`."""
    axes = ["unit", "trial"] if case in TRANSPOSED_CASES else ["trial", "unit"]
    data = ResponseDataModule(path.parent, array=None if "npy" in case else {"axes": axes})
    data.load("fit")
    return data.recording.subjects[0].responses[0].numpy().copy()


def read_with_script(path: Path, case: str) -> np.ndarray:
    loaders: dict[str, Callable[[], np.ndarray]] = {
        ".npy": lambda: np.load(path),
        ".mat": lambda: scipy.io.loadmat(path)["a"],
        ".nc": lambda: xr.load_dataarray(path).to_numpy(),
        ".h5": lambda: h5py.File(path)["a"][()],
    }
    values = loaders[path.suffix]()
    frame = pd.DataFrame(values.T if case in TRANSPOSED_CASES else values, copy=False)
    images = pd.read_csv(path.parent / "trials.csv")["image"]
    return frame.groupby(images).mean().iloc[0].to_numpy()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.arrays")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(FILE_NAMES))
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--targets", type=int, default=100_000)
    options = parser.parse_args()
    shape = options.trials, options.targets
    array_gb = 4 * options.trials * options.targets / 1e9
    print(f"{shape[0]:,} trials x {shape[1]:,} targets: {array_gb:.2f} GB as float32\n")
    print_header(["Case", "Ventralis", "Memory / array", "Script"])
    images = np.random.default_rng(0).permutation(options.trials) // REPEAT_COUNT
    with create_scratch_directory() as directory:
        write_stimuli(directory / "images", images.max() + 1)
        for case in options.cases or FILE_NAMES:
            if case in ("mat5", "netcdf3") and array_gb > 2:
                print_row([case, "over the format's limit of 2 GB", "", ""])
                continue
            (root := directory / "data").mkdir()
            (root / "images").symlink_to(directory / "images")
            trials = pd.DataFrame({"image": [f"{index}.png" for index in images]})
            trials.to_csv(root / "trials.csv", index=False)
            measure_in_process(write_array, path := root / FILE_NAMES[case], case, shape)
            cost, actual = measure_in_process(read_with_ventralis, path, case)
            script_cost, expected = measure_in_process(read_with_script, path, case)
            np.testing.assert_allclose(actual, expected, rtol=1e-5)
            print_row([case, cost, f"{cost.peak_gb / array_gb:.2f}", script_cost])
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
