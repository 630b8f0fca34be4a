"""NWB 2 files with sorted units or a continuous signal."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from datamodules.errors import translate_errors
from datamodules.extras import import_extra
from datamodules.limits import check_memory
from datamodules.readers.spikes import nwb_signals, nwb_units
from datamodules.readers.spikes.nwb_trials import read_presentations
from datamodules.readers.spikes.options import SpikeOptions
from datamodules.readers.spikes.phy import PhyReader
from datamodules.readers.spikes.rasters import RasterReader
from datamodules.readers.spikes.sessions import RecordingSession, SessionReader
from datamodules.readers.spikes.spike_times import build_spike_times


class NwbReader(SessionReader):
    """Reads each NWB file that has spike times, or else the selected series, as a session."""

    description = "NWB files"

    def recognize_format(self) -> bool:
        """Return whether any NWB file has spike times, or a series while no other format has."""
        self._spike_paths: list[Path] = []
        self._series_names: dict[Path, list[str]] = {}
        for path in self.find_files("*.nwb").values():
            with _translate_nwb_errors(path), h5py.File(path) as file:
                self._spike_paths += [path] * ("units/spike_times" in file)
                self._series_names[path] = nwb_signals.list_series(file)
        if self._spike_paths or not any(self._series_names.values()):
            return bool(self._spike_paths)
        return not any(other(self.root).recognize_format() for other in (PhyReader, RasterReader))

    def read_sessions(self, options: SpikeOptions) -> list[RecordingSession]:
        """Read the sorted units, unless there are none or `options` selects a continuous signal."""
        selected: dict[Path, list[str]] = {path: [] for path in self._spike_paths}
        is_continuous = options.signal == "continuous" and any(self._series_names.values())
        if options.nwb.series or is_continuous or not selected:
            # Beside sorted units, a file's only series may be behavior, such as running speed.
            accepts_any = options.signal is not None and not selected
            selected = nwb_signals.select_series(
                self._series_names, options.nwb.series, accepts_any
            )
        pynwb, sessions = import_extra("pynwb", "nwb"), []
        has_image_files = (self.root / "images").exists()
        for path, name in self.name_sessions(list(selected)).items():
            with (
                _translate_nwb_errors(path),
                pynwb.NWBHDF5IO(path, "r") as io,
                h5py.File(path) as file,
            ):
                trials = read_presentations(nwb := io.read(), file, options, has_image_files)
                if selected[path]:
                    parts = list(_read_signals(nwb, file, selected[path], trials.labels, options))
                else:
                    parts = [_read_units(nwb, path, trials.labels, options)]
            for part in parts:
                notes = [*trials.notes, *part.notes]
                sessions.append(replace(part, name=name, stimuli=trials.stimuli, notes=notes))
        return sessions


def _translate_nwb_errors(path: Path) -> AbstractContextManager[None]:
    # pynwb, hdmf and h5py raise unrelated exception types.
    return translate_errors(f"Cannot read {path} as NWB", "Copy it again.", Exception)


def _read_units(
    nwb: Any, path: Path, labels: dict[str, Any], options: SpikeOptions
) -> RecordingSession:
    units, electrodes = nwb.units, nwb_units.find_electrode_rows(nwb)
    groups = nwb_units.get_electrode_groups(nwb, electrodes, units)
    flat_times, ends = units["spike_times"].target.data, units["spike_times"].data[:].tolist()
    check_memory(8 * len(flat_times), f"Reading the spikes of {path}", "Request more memory.")
    times = (flat_times[start:stop] for start, stop in pairwise([0, *ends]))
    observed = units["obs_intervals"][:] if "obs_intervals" in units.colnames else None
    invalid = nwb_units.read_invalid_times(nwb, groups)
    spikes = build_spike_times(path, times, labels["onset_s"], observed, invalid)
    targets = nwb_units.build_targets(nwb, units.id[:], electrodes, groups, units)
    properties = None
    if options.reads_unit_properties:
        properties = nwb_units.read_properties(nwb, electrodes, groups, units)
    return RecordingSession(path, targets, labels, spikes, properties=properties)


def _read_signals(
    nwb: Any, file: h5py.File, names: list[str], labels: dict[str, Any], options: SpikeOptions
) -> Iterator[RecordingSession]:
    """Yield the channels of each series, named by their electrodes' ids or else their indices."""
    path = Path(file.filename)
    for name in names:
        series = nwb.objects[file[name].attrs["object_id"]]
        ids = np.arange((*series.data.shape, 1)[1])
        electrodes = np.full(len(ids), -1)
        if (region := getattr(series, "electrodes", None)) is not None:
            electrodes = np.asarray(region.data[:], np.intp)
            ids = np.asarray(nwb.electrodes.id[:])[electrodes]
        groups = nwb_units.get_electrode_groups(nwb, electrodes)
        invalid, is_counts = nwb_units.read_invalid_times(nwb, groups), options.signal == "counts"
        signal = nwb_signals.open_signal(series, path, name, labels["onset_s"], invalid, is_counts)
        prefix = f"{series.name}:" * (len(names) > 1)
        targets = nwb_units.build_targets(nwb, [f"{prefix}{id}" for id in ids], electrodes, groups)
        yield RecordingSession(
            *(path, targets, labels, signal),
            properties=nwb_units.read_properties(nwb, electrodes, groups),
            value_unit=signal.unit,
            notes=[f"Responses are from {name}, sampled at {1e9 / signal.period_ns:,.6g} Hz"],
        )
