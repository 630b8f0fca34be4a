"""Kilosort and Phy directories, with stimulus onsets in `onsets.csv`."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.io.table_files import TEXT_SUFFIXES, find_table
from datamodules.io.tables import Table, read_table
from datamodules.limits import MAX_SPIKE_COUNT, check_memory
from datamodules.readers.arrays import open_array
from datamodules.readers.spikes.options import SpikeOptions, TrialColumns
from datamodules.readers.spikes.sessions import RecordingSession, SessionReader
from datamodules.readers.spikes.spike_times import Seconds, build_spike_times

_SPIKE_TIMES_FILE = "spike_times.npy"
# Later files override earlier ones. Phy saved its curation as cluster_groups.csv before version 2.
_CURATION_FILES = [f"cluster_group{end}" for end in ("s.csv", "s.tsv", ".csv", ".tsv")]
_LABEL_FILES = ("cluster_KSLabel.tsv", "cluster_info.tsv", *_CURATION_FILES, "cluster_area.tsv")
_LABEL_COLUMNS = ("KSLabel", "group", "area")
# The cluster ids, their sort order and the times, at 8 bytes each
_BYTES_PER_SPIKE = 24


class PhyReader(SessionReader):
    """Reads each directory that has `spike_times.npy` as a session."""

    description = "images/ with Phy directories"

    def recognize_format(self) -> bool:
        """Return whether any directory has spike times."""
        return bool(self.find_files(_SPIKE_TIMES_FILE))

    def read_sessions(self, options: SpikeOptions) -> list[RecordingSession]:
        """Read each directory's clusters and onsets."""
        directories = [path.parent for path in self.find_files(_SPIKE_TIMES_FILE).values()]
        names = self.name_sessions(directories)
        return [self._read_session(path, name, options) for path, name in names.items()]

    def _read_session(self, directory: Path, name: str, options: SpikeOptions) -> RecordingSession:
        columns, rate_hz = options.columns, _read_sample_rate(directory / "params.py")
        cluster_ids, times = _read_clusters(directory, rate_hz)
        labels = _read_cluster_labels(directory, options.reads_unit_properties)
        # Kilosort's label also fills cluster_group.tsv, and never overrides a curated `group`.
        qualities = labels.get("KSLabel", {}) | labels.get("group", {})
        units = {
            "target": cluster_ids,
            "quality": [qualities.get(cluster, "") for cluster in cluster_ids],
            "roi": [labels.get("area", {}).get(cluster, "") for cluster in cluster_ids],
        }
        ticks_per_second = {"onset_s": 1, "onset_ms": 1000, "onset_sample": rate_hz}
        table = self._read_onset_table(directory, columns, list(ticks_per_second))
        if len(onset_columns := [column for column in ticks_per_second if column in table]) != 1:
            raise InputError(f"{table.path} needs one column of {', '.join(ticks_per_second)}.")
        onsets = table.parse_numbers(onset_columns)[:, 0] / ticks_per_second[onset_columns[0]]
        trials = {str(column): values.tolist() for column, values in table.cells.items()}
        for column in (columns.image, columns.category):
            if column and column.lower() in trials:
                trials[column] = trials[column.lower()]
        trials["onset_s"] = onsets.tolist()
        spikes = build_spike_times(table.path, times, onsets)
        properties = pd.DataFrame(labels, index=cluster_ids).assign(cluster_id=cluster_ids)
        return RecordingSession(table.path, pd.DataFrame(units), trials, spikes, name, properties)

    def _read_onset_table(self, directory: Path, columns: TrialColumns, labels: list[str]) -> Table:
        """Read the nearest `onsets.csv` in `directory` or in its parents up to `root`."""
        for parent in (directory, *directory.parents):
            if parent.is_relative_to(self.root) and (path := find_table(parent, "onsets")):
                key = (columns.image or self.image_column).lower()
                return read_table(path, key, [*labels, columns.category.lower()])
        raise InputError(f"{directory} needs onsets.csv with columns 'image' and 'onset_s'.")


def _read_clusters(directory: Path, rate_hz: float) -> tuple[list[int], Iterator[Seconds]]:
    """Return the cluster ids in ascending order, and the spike times of each."""
    times_path, clusters_path = directory / _SPIKE_TIMES_FILE, directory / "spike_clusters.npy"
    if not clusters_path.exists():
        clusters_path = directory / "spike_templates.npy"
    samples, clusters = (
        np.asarray(open_array(path, max_axis_length=MAX_SPIKE_COUNT)[:, 0])
        for path in (times_path, clusters_path)
    )
    if len(clusters) != len(samples):
        problem = f"has {len(clusters)} spikes but {times_path.name} has {len(samples)}"
        raise InputError(f"{clusters_path} {problem}.")
    byte_count = _BYTES_PER_SPIKE * len(samples)
    check_memory(byte_count, f"Reading the spikes of {directory}", "Request more memory.")
    if samples.dtype.kind == "f" and not np.array_equal(samples, samples.round()):
        raise InputError(f"{times_path} holds fractions, but must hold sample numbers.")
    if clusters.min() >= 0:
        # NumPy sorts integers of up to 16 bits in linear time.
        clusters = clusters.astype(np.min_scalar_type(int(clusters.max())))
    order = clusters.argsort(kind="stable")
    ordered = clusters[order]
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    times = (samples[indices] / rate_hz for indices in np.split(order, starts[1:]))
    return ordered[starts].astype(np.int64).tolist(), times


def _read_sample_rate(path: Path) -> float:
    """Parse `params.py` as text, without executing it."""
    text = path.read_text(encoding="latin-1") if path.is_file() else ""
    match = re.search(r"^\s*sample_rate\s*=\s*([1-9][\d_]*\.?\d*(e\+?\d+)?)\s*(#|$)", text, re.M)
    if match is None:
        raise InputError(f"{path} must exist and have a line such as 'sample_rate = 30000.'")
    return float(match[1])


def _read_cluster_labels(directory: Path, reads_all: bool) -> dict[str, dict[float, str]]:
    """Return the non-empty values by column and cluster id: the labels, or those of all files."""
    labels: dict[str, dict[float, str]] = {}
    paths = [directory / name for name in _LABEL_FILES]
    if reads_all:
        others = set(directory.glob("cluster_*")).difference(paths)
        paths += sorted(path for path in others if path.suffix in TEXT_SUFFIXES)
    for path in paths:
        # Phy writes only the header until a cluster is labeled.
        if not path.is_file() or len((content := path.read_bytes()).strip().splitlines()) < 2:
            continue
        # Early versions of cluster_info.tsv call the key column `id`.
        key = "id" if content.split(maxsplit=1)[0] == b"id" else "cluster_id"
        table = read_table(path, key, _LABEL_COLUMNS)
        columns = {str(name): table.cells[name] for name in table.cells if name != key}
        has_label = path.stem == "cluster_info" or columns.keys() & set(_LABEL_COLUMNS)
        if path.name in _LABEL_FILES and not has_label:
            label = path.stem.removeprefix("cluster_").removesuffix("s")
            columns[label] = table.cells[table.cells.columns[-1]]
        cluster_ids = table.parse_numbers([key])[:, 0]
        for name, values in columns.items():
            # Only the files of `_LABEL_FILES` set the labels, so that a filter changes none.
            if path.name in _LABEL_FILES or name not in _LABEL_COLUMNS:
                pairs = zip(cluster_ids, values, strict=True)
                labels.setdefault(name, {}).update(
                    (cluster, text) for cluster, text in pairs if text
                )
    return labels
