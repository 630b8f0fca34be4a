"""Writers of simulated spikes. Every format stores identical spikes."""

import io
import shutil
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from scipy.io import savemat

from datamodules.extras import import_extra
from datamodules.readers.table import write_table_layout
from datamodules.simulators.spikes import FIRST_MS, LAST_MS, SimulatedSession, simulate_spikes
from datamodules.simulators.tuning import Simulation

_SAMPLES_PER_MS = 30
_TRIAL_MS = 800
_BIN_MS = 2
# Of the continuous signal, whose int16 values are called levels
_LEVELS_PER_SPIKE, _DRIFT_SD_LEVELS, _VOLTS_PER_LEVEL = 100, 3.0, 1e-7


def write_table(root: Path, sessions: list[SimulatedSession]) -> None:
    """Write one array for all sessions, in which a unit is NaN in the other sessions' trials."""
    trials = pd.concat(session.trials for session in sessions)
    units = pd.concat(session.units[["target", "roi"]] for session in sessions)
    start_ms = np.arange(FIRST_MS, LAST_MS, _BIN_MS)
    shape, row, column = (len(trials), len(units), len(start_ms)), 0, 0
    is_padded = len(sessions) > 1
    responses = np.full(shape, np.nan, np.float16) if is_padded else np.empty(shape, np.uint16)
    for session in sessions:
        counts = session.counts.reshape(*session.counts.shape[:2], -1, _BIN_MS)
        responses[row : row + len(counts), column : column + counts.shape[1]] = counts.sum(3, "u2")
        row, column = row + len(counts), column + counts.shape[1]
    write_table_layout(root, trials, responses, units)
    bins = pd.DataFrame({"start_ms": start_ms, "end_ms": start_ms + _BIN_MS})
    bins.to_csv(root / "bins.csv", index=False)


def simulate_nwb(
    root: Path, simulation: Simulation, stores_images: bool = False, is_continuous: bool = False
) -> None:
    """Write an NWB file per session. If pynwb is missing, `root` is not created.

    With `stores_images` the files hold the images, and there is no `images/`. With `is_continuous`
    they hold multi-unit activity on a drifting baseline, instead of sorted units.
    """
    pynwb, rng = import_extra("pynwb", "nwb"), np.random.default_rng([simulation.seed, 3])

    def write_sessions(root: Path, sessions: list[SimulatedSession]) -> None:
        for session in sessions:
            nwb = _create_nwb(pynwb, session)
            if is_continuous:
                _add_mua(pynwb, nwb, session, rng)
            else:
                _add_units(nwb, session)
            if stores_images:
                _add_images(pynwb, nwb, session, root / "images")
            with pynwb.NWBHDF5IO(root / f"{session.name}.nwb", "w") as file:
                file.write(nwb)

    simulate_spikes(root, simulation, write_sessions)
    if stores_images:
        shutil.rmtree(root / "images")


def _create_nwb(pynwb: ModuleType, session: SimulatedSession) -> Any:
    """Return an NWBFile with the trials, and an electrode per unit."""
    nwb = pynwb.NWBFile("SIMULATED spikes", session.name, datetime(2000, 1, 1, tzinfo=UTC))
    group = nwb.create_electrode_group("probe", "Simulated", "", nwb.create_device("none"))
    for area in session.units["roi"]:
        nwb.add_electrode(group=group, location=area)
    for name in session.trials:
        nwb.add_trial_column(name, name)
    onsets_s = _compute_onsets_ms(session) / 1000
    for onset_s, (image, category) in zip(onsets_s, session.trials.values, strict=True):
        nwb.add_trial(onset_s, onset_s + LAST_MS / 1000, image=image, category=category)
    return nwb


def _add_units(nwb: Any, session: SimulatedSession) -> None:
    for index in range(len(session.units)):
        nwb.add_unit(electrodes=[index])
    # As a column: `add_unit` would keep a list, whose elements hdmf converts one at a time.
    trains = (_compute_spike_samples(session, index) for index in range(len(session.units)))
    times_s = [samples / (1000 * _SAMPLES_PER_MS) for samples in trains]
    nwb.units.add_column("spike_times", "Spike times in seconds", times_s, index=True)


def _add_mua(
    pynwb: ModuleType, nwb: Any, session: SimulatedSession, rng: np.random.Generator
) -> None:
    """Add the spike counts, scaled and on a baseline that steps between trials, as `MUAe`."""
    trial_count, channel_count, _ = session.counts.shape
    counts = session.counts.reshape(trial_count, channel_count, -1, _BIN_MS).sum(3, np.int16)
    drift = _DRIFT_SD_LEVELS * rng.standard_normal((trial_count + 2, 1, channel_count)).cumsum(0)
    levels = (drift - drift.min(0)).astype(np.int16).repeat(_TRIAL_MS // _BIN_MS, 1)
    levels[1:-1, : counts.shape[2]] += _LEVELS_PER_SPIKE * counts.swapaxes(1, 2)
    series = pynwb.ecephys.ElectricalSeries(
        name="MUAe",
        data=levels.reshape(-1, channel_count),
        electrodes=nwb.create_electrode_table_region(list(range(channel_count)), "All channels"),
        starting_time=FIRST_MS / 1000,
        rate=1000 / _BIN_MS,
        conversion=_VOLTS_PER_LEVEL,
    )
    nwb.create_processing_module("ecephys", "Simulated").add(series)


def _add_images(pynwb: ModuleType, nwb: Any, session: SimulatedSession, directory: Path) -> None:
    """Add the images as a stimulus template, and an IndexSeries of their presentations."""
    indices, names = pd.factorize(session.trials["image"], sort=True)
    images = [pynwb.image.RGBImage(name, np.array(Image.open(directory / name))) for name in names]
    order = pynwb.base.ImageReferences("order_of_images", images)
    nwb.add_stimulus_template(
        template := pynwb.base.Images("scenes", images, order_of_images=order)
    )
    series = pynwb.image.IndexSeries(
        name="presentations",
        data=indices.astype(np.uint32),
        unit="N/A",
        indexed_images=template,
        timestamps=_compute_onsets_ms(session) / 1000,
    )
    nwb.add_stimulus(series)


def write_rasters(root: Path, sessions: list[SimulatedSession]) -> None:
    """Write a MATLAB v5 file per unit, whose labels name the images without their suffix."""
    for session in sessions:
        labels = {
            "stimulus_ID": session.trials["image"].str.removesuffix(".png").to_numpy(object),
            "category": session.trials["category"].to_numpy(object),
        }
        # Cell arrays are slow to encode, so each file appends its variables to the same labels.
        savemat(start := io.BytesIO(), {"raster_labels": labels}, do_compression=True)
        for unit_index, area in enumerate(session.units["roi"]):
            variables = {
                "raster_data": session.counts[:, unit_index],
                "raster_site_info": {"alignment_event_time": 1 - FIRST_MS, "area": area},
            }
            with (root / f"{session.name}_{unit_index:04d}_raster_data.mat").open("wb") as file:
                file.write(start.getvalue())
                savemat(file, variables, do_compression=True)


def write_phy(root: Path, sessions: list[SimulatedSession]) -> None:
    """Write a Phy directory per session, with one additional cluster that is labeled as noise."""
    for session in sessions:
        (directory := root / session.name).mkdir()
        areas = list(session.units["roi"])
        trains = [_compute_spike_samples(session, index) for index in (*range(len(areas)), 0)]
        clusters = np.repeat(np.arange(len(trains), dtype=np.int32), list(map(len, trains)))
        samples = np.concatenate(trains).astype(np.uint64)
        order = samples.argsort(kind="stable")
        np.save(directory / "spike_times.npy", samples[order, None])
        np.save(directory / "spike_clusters.npy", clusters[order])
        parameters = f"dtype = 'int16'\nsample_rate = {_SAMPLES_PER_MS}000.\n"
        (directory / "params.py").write_text(parameters)
        for name, values in {"group": ["good"] * len(areas) + ["noise"], "area": areas}.items():
            column = pd.Series(values, name=name).rename_axis("cluster_id")
            column.to_csv(directory / f"cluster_{name}.tsv", sep="\t")
        trials = session.trials.assign(onset_s=_compute_onsets_ms(session) / 1000)
        trials.to_csv(directory / "onsets.csv", index=False)


def _compute_onsets_ms(session: SimulatedSession) -> NDArray[np.int64]:
    return _TRIAL_MS * np.arange(1, len(session.trials) + 1, dtype=np.int64)


def _compute_spike_samples(session: SimulatedSession, unit_index: int) -> NDArray[np.int64]:
    """Return a unit's spike times as sample indices, each at the start of its 1 ms bin."""
    trial_indices, bin_indices = session.counts[:, unit_index].nonzero()
    times_ms = _compute_onsets_ms(session)[trial_indices] + FIRST_MS + bin_indices
    counts = session.counts[trial_indices, unit_index, bin_indices]
    return np.repeat(_SAMPLES_PER_MS * times_ms, counts)
