"""Simulators of small data sets with a planted signal, in the supported file formats."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from datamodules.simulators import array_files, spike_files
from datamodules.simulators.algonauts import simulate_algonauts
from datamodules.simulators.bids import BETAS_FORMATS, simulate_bids
from datamodules.simulators.meaning import simulate_meaning
from datamodules.simulators.nsd import simulate_nsd
from datamodules.simulators.spikes import simulate_spikes
from datamodules.simulators.table import simulate_table
from datamodules.simulators.tuning import Simulation

SIMULATORS: dict[str, Callable[[Path, Simulation], object]] = {
    "table": simulate_table,
    **{name: partial(simulate_bids, file_format=name) for name in BETAS_FORMATS},
    "algonauts": simulate_algonauts,
    "algonauts-post": partial(simulate_algonauts, has_test_data=True),
    "nsd-fsaverage": partial(simulate_nsd, file_format="mgh"),
    "nsd-nifti": partial(simulate_nsd, file_format="nii.gz"),
    "nsd-hdf5": partial(simulate_nsd, file_format="hdf5"),
    "spikes-table": partial(simulate_spikes, write_sessions=spike_files.write_table),
    "spikes-nwb": spike_files.simulate_nwb,
    "spikes-nwb-images": partial(spike_files.simulate_nwb, stores_images=True),
    "spikes-mua": partial(spike_files.simulate_nwb, is_continuous=True),
    "spikes-rasters": partial(simulate_spikes, write_sessions=spike_files.write_rasters),
    "spikes-phy": partial(simulate_spikes, write_sessions=spike_files.write_phy),
    "spikes-mat": partial(array_files.simulate_array_file, write_file=array_files.write_mat),
    "spikes-hdf5": partial(array_files.simulate_array_file, write_file=array_files.write_hdf5),
    "spikes-netcdf": partial(array_files.simulate_array_file, write_file=array_files.write_netcdf),
    "spikes-brainscore": partial(
        array_files.simulate_array_file, write_file=array_files.write_brainscore
    ),
    "meaning": simulate_meaning,
}

__all__ = ["SIMULATORS", "Simulation"]
