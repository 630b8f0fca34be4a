"""Simulated spikes in MATLAB, HDF5 and netCDF files, with the values of the table layout."""

import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from datamodules.simulators.spike_files import write_table
from datamodules.simulators.spikes import simulate_spikes
from datamodules.simulators.tuning import Simulation

_FILL_VALUE = -1


class BinnedCounts(NamedTuple):
    """The table layout's contents. `counts` is (n_trials, n_units, n_bins), NaN where missing."""

    counts: NDArray[np.float32]
    trials: pd.DataFrame
    targets: pd.DataFrame
    bins: pd.DataFrame


def simulate_array_file(
    root: Path, simulation: Simulation, write_file: Callable[[Path, BinnedCounts], None]
) -> None:
    """Simulate the table layout, and replace its array and tables by the output of `write_file`."""
    simulate_spikes(root, simulation, write_table)
    paths = [root / name for name in ("responses.npy", "trials.csv", "targets.csv", "bins.csv")]
    content = BinnedCounts(np.load(paths[0]).astype(np.float32), *map(pd.read_csv, paths[1:]))
    for path in paths:
        path.unlink()
    write_file(root, content)


def write_mat(root: Path, content: BinnedCounts) -> None:
    """Write a struct with (units, trials, bins) counts, cell arrays of names, and bin edges."""
    counts, trials, targets, bins = content
    data = {
        "counts": counts.swapaxes(0, 1),
        "bin_edges": np.union1d(bins["start_ms"], bins["end_ms"]) / 1000,
        "unit_names": targets["target"].to_numpy(object),
        "area": targets["roi"].to_numpy(object),
        **{name: column.to_numpy(object) for name, column in trials.items()},
    }
    scipy.io.savemat(root / "recording.mat", {"data": data}, do_compression=True)


def write_hdf5(root: Path, content: BinnedCounts) -> None:
    """Write (trials, bins, units) counts in a group, beside the table layout's tables."""
    with h5py.File(root / "recording.h5", "w") as file:
        file.create_dataset("spikes/counts", data=content.counts.swapaxes(1, 2), compression="gzip")
        for axis, name in zip(file["spikes/counts"].dims, ("trial", "time", "unit"), strict=True):
            axis.label = name
    for name in ("trials", "targets", "bins"):
        getattr(content, name).to_csv(root / f"{name}.csv", index=False)


def write_netcdf(root: Path, content: BinnedCounts) -> None:
    """Write (bins, trials, units) integers with a fill value, and their coordinates."""
    counts, trials, targets, bins = content
    values = np.nan_to_num(counts, nan=_FILL_VALUE).astype(np.int16).transpose(2, 0, 1)
    tables = {"time": bins.add_prefix("time_"), "trial": trials, "unit": targets}
    _write_data_array(root / "recording.nc", values, tables, _FillValue=np.int16(_FILL_VALUE))


def write_brainscore(root: Path, content: BinnedCounts) -> None:
    """Write an assembly and a stimulus set, under the names that BrainIO gives them."""
    counts, trials, targets, bins = content
    stimuli = trials.drop_duplicates("image").rename(columns={"image": "filename"})
    stimuli.insert(0, "stimulus_id", [f"id{index}" for index in range(len(stimuli))])
    stimuli.to_csv(root / "stimulus_simulated.csv", index=False)
    with zipfile.ZipFile(root / "stimulus_simulated.zip", "w") as archive:
        for name in stimuli["filename"]:
            archive.write(root / "images" / name, name)
    shutil.rmtree(root / "images")
    ids = trials["image"].map(stimuli.set_index("filename")["stimulus_id"])
    tables = {
        "neuroid": targets.rename(columns={"target": "neuroid_id", "roi": "region"}),
        "presentation": pd.DataFrame(
            {"stimulus_id": ids, "repetition": ids.groupby(ids).cumcount()}
        ),
        "time_bin": bins.set_axis(["time_bin_start", "time_bin_end"], axis=1),
    }
    path = root / "assy_simulated.nc"
    _write_data_array(path, counts.swapaxes(0, 1), tables, stimulus_set_identifier="simulated")


def _write_data_array(
    path: Path, values: NDArray[Any], tables: dict[str, pd.DataFrame], **attributes: Any
) -> None:
    """Write a netCDF-3 file. `tables` has the name and the coordinates of each axis of `values`."""
    with scipy.io.netcdf_file(path, "w", version=2) as file:
        for dimension, table in tables.items():
            file.createDimension(dimension, len(table))
            for name, column in table.items():
                if pd.api.types.is_integer_dtype(column):
                    file.createVariable(name, "i", [dimension])[:] = column
                    continue
                strings = np.char.encode(column.to_numpy(str), "utf-8")
                file.createDimension(f"{name}_length", strings.itemsize)
                variable = file.createVariable(name, "c", [dimension, f"{name}_length"])
                variable[:], variable._Encoding = strings[:, None].view("S1"), "utf-8"
        variable = file.createVariable("data", values.dtype, list(tables))
        variable[:] = values
        attributes["coordinates"] = " ".join(
            str(name) for table in tables.values() for name in table
        )
        for name, value in attributes.items():
            setattr(variable, name, value)
