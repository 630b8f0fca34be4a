"""The Neural Decoding Toolbox's raster files, one per unit, from MATLAB v5 to v7.3."""

import io
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
import pandas as pd
import scipy

from datamodules.errors import InputError, format_truncated_list, translate_errors
from datamodules.extras import import_extra
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.spikes.counts import BinnedSpikes
from datamodules.readers.spikes.options import Signal, SpikeOptions
from datamodules.readers.spikes.pooling import format_label
from datamodules.readers.spikes.sessions import RecordingSession, SessionReader

_VARIABLES = ["raster_data", "raster_labels", "raster_site_info"]
# A v5 header starts with free text, such as the time of saving, and the offset of object data.
_HEADER_TEXT_BYTES = 124
# The major versions in a header: v5 to v7, and v7.3, which SciPy cannot read
_V5_VERSION, _HDF5_VERSION = 1, 2


class RasterReader(SessionReader):
    """Reads each raster file as a session of one unit."""

    description = "images/ with rasters (.mat)"
    image_column = "stimulus_ID"
    reported_patterns = ("*.nwb", "*.mat")

    def recognize_format(self) -> bool:
        """Return whether any MATLAB file has a raster variable."""
        return any(map(_read_variables, self.find_files("*.mat").values()))

    def describe_mismatch(self) -> str:
        """Name the NWB and MATLAB files, none of which has spikes."""
        names = format_truncated_list(self.find_files(*self.reported_patterns))
        return names and f"There are no sorted spikes in {names}."

    def read_sessions(self, options: SpikeOptions) -> list[RecordingSession]:
        """Read the MATLAB files that are rasters."""
        sessions = (read_raster(path, options.signal) for path in self.find_files("*.mat").values())
        return [session for session in sessions if session is not None]


def read_raster(path: Path, signal: Signal | None = None) -> RecordingSession | None:
    """Read one unit's trials in bins of 1 ms; return None for a MATLAB file of other data."""
    if not (variables := _read_variables(path)):
        return None
    raster = np.asarray(variables.get("raster_data"))
    labels, site = variables.get("raster_labels"), variables.get("raster_site_info")
    if not (isinstance(labels, dict) and isinstance(site, dict) and raster.ndim == 2):
        raise InputError(f"{path} needs a matrix and two structs: {', '.join(_VARIABLES)}.")
    if "alignment_event_time" not in site:
        raise InputError(
            f"{path} has no raster_site_info.alignment_event_time. Set it to the 1-based column of "
            "raster_data at stimulus onset."
        )
    labels |= {name: np.ravel(labels[name]) for name in labels}
    for name, values in labels.items():
        if len(values) != len(raster):
            raise InputError(
                f"{path} has {len(raster)} trials but {len(values)} labels '{name}'. Give each "
                "trial one, in a numeric vector or a cell array of character vectors."
            )
    # MATLAB stores spikes as doubles, which take eight times the memory.
    if raster.itemsize > 1 and ((raster == 0) | (raster == 1)).all():
        raster = raster.astype(np.uint8)
    stored = StoredTrials((np.ascontiguousarray(raster)[:, None],), has_bins=True)
    bins = np.arange(raster.shape[1])[:, None] + np.array([1.0, 2.0]) - site["alignment_event_time"]
    areas = [format_label(site[key]) for key in ("area", "region", "brain_area") if key in site]
    unit = {"target": path.stem.removesuffix("_raster_data"), "roi": next(iter(areas), "")}
    if "quality" in site:
        unit["quality"] = format_label(site["quality"])
    spikes = BinnedSpikes(stored, bins, path, signal)
    scalars = {key: format_label(value) for key, value in site.items() if np.isscalar(value)}
    properties = pd.DataFrame([scalars])
    return RecordingSession(path, pd.DataFrame([unit]), labels, spikes, properties=properties)


def _read_variables(path: Path) -> dict[str, Any]:
    """Read those of the raster variables that a file has, with each struct as a dict."""
    # SciPy and h5py raise unrelated exception types.
    with (
        translate_errors(f"Cannot read {path}", "Copy it again.", Exception),
        path.open("rb") as file,
    ):
        if (version := scipy.io.matlab.matfile_version(file)[0]) == _HDF5_VERSION:
            with h5py.File(path) as hdf5_file:  # Other MATLAB files do not need the extra.
                if hdf5_file.keys().isdisjoint(_VARIABLES):
                    return {}
            pymatreader = import_extra("pymatreader", "matlab")
            content = pymatreader.read_mat(path, variable_names=_VARIABLES)
            return {name: content[name] for name in _VARIABLES if name in content}
        variables = _load_variables(file, ["raster_data", "raster_site_info"])
        if variables and version == _V5_VERSION:
            streams = dict(scipy.io.matlab.varmats_from_mat(file))
            if "raster_labels" in streams:
                variables |= _load_labels(streams["raster_labels"].getvalue()[_HEADER_TEXT_BYTES:])
        return variables


def _load_variables(file: BinaryIO, names: list[str]) -> dict[str, Any]:
    """Load those of `names` that a file before v7.3 has, with each struct as a dict."""
    content = scipy.io.loadmat(file, squeeze_me=True, variable_names=names)
    variables = {name: content[name] for name in names if name in content}
    for name, value in variables.items():
        if isinstance(value, np.ndarray) and value.dtype.names:
            variables[name] = {field: value[field][()] for field in value.dtype.names}
    return variables


@lru_cache(maxsize=1)
def _load_labels(content: bytes) -> dict[str, Any]:
    """Load `raster_labels` from a v5 file without its header text.

    Parsing cell arrays takes most of the time, and the units of a session have identical labels.
    """
    file = io.BytesIO(b"MATLAB".ljust(_HEADER_TEXT_BYTES) + content)
    return _load_variables(file, ["raster_labels"])
