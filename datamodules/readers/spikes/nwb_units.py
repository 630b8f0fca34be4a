"""The labels of an NWB file's units or channels, and the times at which they are invalid."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.readers.spikes.pooling import format_label
from datamodules.readers.spikes.spike_times import InvalidTimes

# The `quality` of a unit whose electrode has `valid_data` false
INVALID_ELECTRODE = "invalid_electrode"
_AREA_COLUMNS = ("area", "location", "brain_area", "ecephys_structure_acronym")
_PROBE_NAME = re.compile(r"probe[ _-]?([a-z]|\d+)")


def read_scalar_columns(table: Any, required: Collection[str] = ()) -> dict[str, Any]:
    """Read a DynamicTable's columns of one value per row, and the `required` ones that it has."""
    names = (name for name in table.colnames if name in required or _is_scalar_column(table[name]))
    return {name: table[name][:] for name in names}


def get_electrode_groups(nwb: Any, electrodes: NDArray[np.intp], units: Any = None) -> list[Any]:
    """Return the electrode group of each of the `units` or else `electrodes`; None for none."""
    if units is not None and "electrode_group" in units.colnames:
        return list(units["electrode_group"][:])
    return _get_electrode_values(nwb, "group", electrodes)


def build_targets(
    nwb: Any, names: Any, electrodes: NDArray[np.intp], groups: list[Any], units: Any = None
) -> pd.DataFrame:
    """Tabulate `target`, `roi` and any `quality`. `units` is None for the channels of a series."""
    keys = () if units is None else {*_AREA_COLUMNS, "quality"}.intersection(units.colnames)
    columns = {key: units[key][:] for key in keys}
    targets = pd.DataFrame({"target": names, "roi": _get_areas(nwb, columns, electrodes, groups)})
    if any(qualities := _get_qualities(nwb, columns, electrodes)):
        targets["quality"] = qualities
    return targets


def read_properties(
    nwb: Any, electrodes: NDArray[np.intp], groups: list[Any], units: Any = None
) -> pd.DataFrame:
    """Read the columns of `units` and of their electrodes as text.

    An electrode's column has the prefix `electrode_`, and also its plain name if that is free.
    """
    columns: dict[str, Any] = {"electrode_group": [getattr(item, "name", "") for item in groups]}
    if nwb.electrodes is not None:
        by_name = {"id": nwb.electrodes.id[:]} | read_scalar_columns(nwb.electrodes)
        for name, values in by_name.items():
            columns[name] = ["" if row < 0 else values[row] for row in electrodes]
            columns[f"electrode_{name}"] = columns[name]
    if units is not None:
        columns |= {"id": units.id[:]} | read_scalar_columns(units)
    return pd.DataFrame({name: list(map(format_label, columns[name])) for name in columns})


def _is_scalar_column(column: Any) -> bool:
    """Return False for ragged columns such as `tags`, and for matrices and references."""
    return not hasattr(column, "target") and len(column.data) > 0 and np.isscalar(column.data[0])


def find_electrode_rows(nwb: Any) -> NDArray[np.intp]:
    """Return the (n_units,) row of each unit's peak or else first electrode; -1 if it has none."""
    units = nwb.units
    rows = np.full(len(units), -1, np.intp)
    if "peak_channel_id" in units.colnames and nwb.electrodes is not None:
        row_by_id = {channel: row for row, channel in enumerate(nwb.electrodes.id[:])}
        rows[:] = [row_by_id.get(channel, -1) for channel in units["peak_channel_id"][:]]
    if "electrodes" in units.colnames:
        electrodes = units["electrodes"].get(slice(None), index=True)
        for unit in np.flatnonzero(rows < 0):
            rows[unit] = next(iter(np.ravel(electrodes[unit])), -1)
    return rows


def _get_electrode_values(nwb: Any, column: str, rows: NDArray[np.intp]) -> list[Any]:
    """Return each unit's value in a column of the electrodes table; None if it has none."""
    if nwb.electrodes is None or column not in nwb.electrodes.colnames:
        return [None] * len(rows)
    values = nwb.electrodes[column][:]
    return [None if row < 0 else values[row] for row in rows]


def _get_areas(
    nwb: Any, columns: dict[str, Any], electrodes: NDArray[np.intp], groups: list[Any]
) -> list[str]:
    """Return each unit's area from its own `columns`, its electrode or its electrode group."""
    if name := next((name for name in _AREA_COLUMNS if name in columns), None):
        areas = columns[name]
    else:
        pairs = zip(_get_electrode_values(nwb, "location", electrodes), groups, strict=True)
        areas = [getattr(group, "location", "") if area is None else area for area, group in pairs]
    # The Allen Institute writes "None" for an electrode without a structure.
    return ["" if area == "None" else area for area in map(format_label, areas)]


def _get_qualities(nwb: Any, columns: dict[str, Any], electrodes: NDArray[np.intp]) -> list[str]:
    labels = columns.get("quality", [""] * len(electrodes))
    validities = _get_electrode_values(nwb, "valid_data", electrodes)
    return [
        format_label(label) if is_valid is None or is_valid else INVALID_ELECTRODE
        for label, is_valid in zip(labels, validities, strict=True)
    ]


def read_invalid_times(nwb: Any, groups: list[Any]) -> InvalidTimes:
    """Yield each (2,) invalid interval with an (n_units,) mask of the units that it applies to.

    An interval whose tags name a probe applies to that probe's units and to units whose probe is
    unknown. The Allen Institute's tags are a type, an id and a label such as `probeB`,
    `all_probes` or `stimulus`.
    """
    if (table := nwb.invalid_times) is None:
        return
    probes = set().union(*map(_get_probe_names, nwb.electrode_groups.values()))
    has_named_probes = any(map(_PROBE_NAME.fullmatch, probes))
    for row, interval in enumerate(np.stack([table["start_time"][:], table["stop_time"][:]], 1)):
        raw_tags = table["tags"][row] if "tags" in table else ()
        tags = {format_label(tag).lower() for tag in raw_tags}
        # A tag may name a failed probe, which the file does not contain.
        has_probe = tags & probes or (has_named_probes and any(map(_PROBE_NAME.fullmatch, tags)))
        is_global = not has_probe or "all_probes" in tags
        mask = [is_global or group is None or tags & _get_probe_names(group) for group in groups]
        yield interval, np.fromiter(map(bool, mask), bool)


def _get_probe_names(group: Any) -> set[str]:
    """Return the lower-case tags that can refer to an electrode group."""
    names = group.name, getattr(group.device, "name", None), getattr(group, "probe_id", None)
    return {format_label(name).lower() for name in names if name is not None}
