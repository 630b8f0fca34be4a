"""Continuous signals in NWB files, such as the envelope of multi-unit activity."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.errors import InputError, format_truncated_list, translate_errors
from datamodules.limits import check_memory
from datamodules.readers.spikes.counts import Nanoseconds, TrialClock, convert_to_nanoseconds
from datamodules.readers.spikes.options import Spans
from datamodules.readers.spikes.pooling import format_label
from datamodules.readers.spikes.spike_times import InvalidTimes, Seconds, build_trial_clock

_MUA_NAME = re.compile(r"(?i)(?<![a-z])e?mua|multi.?unit|(?-i:MUA)")
_PLACEHOLDER_UNITS = ("n.a.", "n/a", "na", "none", "unknown", "no unit")
_BLOCK_VALUE_COUNT, _CHUNK_CACHE_BYTES = 2**23, 2**26
# Absorbs the rounding of times to nanoseconds, so that a sample on an edge is in the later window.
_EDGE_TOLERANCE_NS = 2


@dataclass(frozen=True)
class SampledSignal:
    """A `SpikeSource` of one series. It stays on disk, and is read in blocks of trials.

    Attributes:
        path: The NWB file.
        dataset: The HDF5 path of the (n_samples[, n_channels]) values.
        sample_count: n_samples.
        start_ns: The time of the first sample.
        period_ns: The time between samples; their median with `timestamps`.
        timestamps: (n_samples,) ascending; None if the series has a constant rate.
        scale: (n_channels,) factors that convert the stored values to `unit`.
        offset: Added after `scale`.
        unit: Empty if the file names none.
        clock: The trials' onsets.
    """

    path: Path
    dataset: str
    sample_count: int
    start_ns: int
    period_ns: float
    timestamps: Nanoseconds | None
    scale: NDArray[np.float64]
    offset: float
    unit: str
    clock: TrialClock

    def count_spikes(self, trials: Tensor, spans: Spans) -> Tensor:
        """Return each span's mean times its duration in seconds, which `RateReader` divides by."""
        offsets, edge_indices = np.unique(convert_to_nanoseconds(spans / 1000), return_inverse=True)
        first, last = edge_indices.reshape(-1, 2).T
        durations_ns = offsets[last] - offsets[first]
        if durations_ns.min() < 0.999 * self.period_ns:
            raise InputError(
                f"{self.dataset} in {self.path} has a sample every {self.period_ns / 1e6:g} ms, so "
                f"a window of {durations_ns.min() / 1e6:g} ms may have none. Change `data.windows`."
            )
        times = self.clock.onsets[trials.numpy(), None] + offsets
        edges = self._find_samples(times - _EDGE_TOLERANCE_NS)
        counts = edges[:, last] - edges[:, first]
        # A window that reaches a gap or an end of the recording lacks samples.
        is_complete = counts > np.maximum(0.99 * durations_ns / self.period_ns - 1, 0)
        weights = np.where(is_complete, 1 / counts.clip(1), np.nan)
        values = np.empty((len(trials), len(self.scale), len(spans)), np.float32)
        with (
            translate_errors(f"Cannot read {self.path}", "Copy it again.", OSError),
            h5py.File(self.path, rdcc_nbytes=_CHUNK_CACHE_BYTES) as file,
        ):
            for rows in self._group_trials(edges):
                sums = self._sum_segments(file[self.dataset], edges[rows])
                for span, (start, stop) in enumerate(zip(first, last, strict=True)):
                    means = sums[:, start:stop].sum(1) * weights[rows, span, None]
                    values[rows, :, span] = (
                        (means * self.scale + self.offset) * durations_ns[span] / 1e9
                    )
        self.clock.mask_invalid_times(values, times[:, first], times[:, last])
        return torch.from_numpy(values)

    def _find_samples(self, times: Nanoseconds) -> NDArray[np.int64]:
        """Return the index of the first sample at or after each time."""
        if self.timestamps is not None:
            return self.timestamps.searchsorted(times)
        indices = np.ceil((times - self.start_ns) / self.period_ns)
        return np.asarray(indices.clip(0, self.sample_count), np.int64)

    def _group_trials(self, edges: NDArray[np.int64]) -> list[NDArray[np.intp]]:
        """Group the rows of (n, n_edges) sample indices by the block in which they start."""
        order = edges[:, 0].argsort()
        blocks = edges[order, 0] // max(1, _BLOCK_VALUE_COUNT // len(self.scale))
        return np.split(order, np.flatnonzero(np.diff(blocks)) + 1) if len(order) else []

    def _sum_segments(self, dataset: h5py.Dataset, edges: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the (n, n_edges - 1, n_channels) sums between successive `edges`."""
        first_sample = edges.min()
        block = dataset[first_sample : edges.max()].reshape(-1, len(self.scale))
        sums = np.zeros((len(edges), edges.shape[1] - 1, len(self.scale)))
        for row, indices in enumerate(edges - first_sample):
            has_samples = np.diff(indices) > 0
            starts, samples = (
                indices[:-1][has_samples] - indices[0],
                block[indices[0] : indices[-1]],
            )
            sums[row, has_samples] = np.add.reduceat(samples, starts, dtype=np.float64)
        if np.isinf(sums).any():
            problem = f"{self.dataset} in {self.path} has infinite values"
            raise InputError(f"{problem}. Mark missing values with NaN.")
        return sums


def list_series(file: h5py.File) -> list[str]:
    """Return the HDF5 paths of the acquired or processed series that may be neural signals."""

    def find_series(group: h5py.Group) -> list[str]:
        if "starting_time" in group or "timestamps" in group:
            has_channels = getattr(group.get("data"), "ndim", 0) in (1, 2)
            is_events = group.attrs.get("neurodata_type") == "SpikeEventSeries"
            return [group.name] * (has_channels and not is_events)
        children = (node for node in group.values() if isinstance(node, h5py.Group))
        return [name for child in children for name in find_series(child)]

    parents = (file[name] for name in ("acquisition", "processing") if name in file)
    return [name for parent in parents for name in find_series(parent)]


def select_series(
    available: dict[Path, list[str]], pattern: str | None, accepts_any: bool
) -> dict[Path, list[str]]:
    """Return by file the series that match `pattern`, or else the one named as MUA.

    With `accepts_any`, the only series needs no such name.
    """

    def is_selected(name: str) -> bool:
        if pattern is None:
            return bool(_MUA_NAME.search(name))
        return fnmatchcase(name, f"*/{pattern.lstrip('/')}")

    selected = {path: list(filter(is_selected, names)) for path, names in available.items()}
    distinct = sorted({name for names in available.values() for name in names})
    if pattern is None and accepts_any and len(distinct) == 1:
        selected = available
    counts = set(map(len, selected.values())) - {0}
    if not counts or (pattern is None and counts != {1}):
        problem = f"no series '{pattern}'" if pattern else "no single series of multi-unit activity"
        raise InputError(
            f"{format_truncated_list(available)} has {problem}. It has "
            f"{format_truncated_list(distinct, 20) or 'none'}. Set `data.nwb.series` to the name "
            "of the signal to read; a pattern such as 'MUAe*' reads several."
        )
    return {path: names for path, names in selected.items() if names}


def open_signal(
    series: Any, path: Path, name: str, onsets: Seconds, invalid: InvalidTimes, is_counts: bool
) -> SampledSignal:
    """Read the timing and scaling of pynwb's TimeSeries `series`, whose HDF5 path is `name`."""
    sample_count, channel_count = (*series.data.shape, 1)[:2]
    gains = getattr(series, "channel_conversion", None)
    gains = np.ones(channel_count) if gains is None else np.asarray(gains[:], np.float64)
    lengths = {"channel_conversion": (len(gains), channel_count)}
    for key, expected in {"electrodes": channel_count, "timestamps": sample_count}.items():
        if (values := getattr(series, key, None)) is not None:
            lengths[key] = len(values), expected
    for key, (actual, expected) in lengths.items():
        if actual != expected:
            raise InputError(
                f"{name} in {path} has the shape {series.data.shape}, but {actual} values in "
                f"'{key}'. Its axes must be samples and channels."
            )
    if series.timestamps is None:
        timestamps, period_ns = None, 1e9 / float(series.rate or np.nan)
        start_ns = round(1e9 * float(series.starting_time))
        end_ns, is_ascending = start_ns + period_ns * sample_count, period_ns > 0
    else:
        check_memory(32 * sample_count, f"Reading the timestamps of {path}", "Request more memory.")
        seconds = np.asarray(series.timestamps[:], np.float64)
        is_ascending = sample_count > 1 and bool((np.diff(seconds) > 0).all())
        timestamps = convert_to_nanoseconds(seconds if is_ascending else np.arange(2.0))
        period_ns, start_ns, end_ns = np.median(np.diff(timestamps)), *timestamps[[0, -1]]
    if not is_ascending:
        raise InputError(f"{name} in {path} needs a positive rate or ascending timestamps.")
    clock = build_trial_clock(path, onsets, np.array([start_ns, end_ns]) / 1e9, invalid, "samples")
    # Counts per sample become spikes/s.
    factor, unit = 1e9 / period_ns if is_counts else 1, format_label(series.unit)
    return SampledSignal(
        *(path, f"{name}/data", sample_count, start_ns, period_ns, timestamps),
        scale=factor * float(series.conversion) * gains,
        offset=factor * float(series.offset),
        unit="" if unit.lower() in _PLACEHOLDER_UNITS else unit,
        clock=clock,
    )
