"""The time bins of a response array: from a table, from the settings, or from the file."""

import re
from pathlib import Path

import numpy as np

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.tables import read_table
from datamodules.readers.array_files.axes import TIME, ResponseArray
from datamodules.readers.array_files.variables import NUMERIC, ArrayFile, Variable, select_nearest
from datamodules.readers.array_settings import ArraySettings
from datamodules.readers.spikes.options import Spans

_NAME_PATTERN = re.compile(
    r"(?:psth_?)?(?:t|tb|times?|(?:time_?)?bins?|time_?(?:base|axis|vec|vector|points|stamps))?"
    r"_?(?P<point>start|end|stop|center|centre|edge|bound|bnd)?s?(?:_(?P<unit>ms|s|sec))?"
)
_POINTS = {"stop": "end", "centre": "center", "bound": "edge", "bnd": "edge"}
# The fraction of a bin that precedes each point
_FRACTIONS = {"start": 0, "center": 0.5, "end": 1}
_MS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1e3),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1),
    **dict.fromkeys(("us", "microsecond", "microseconds"), 1e-3),
    **dict.fromkeys(("ns", "nanosecond", "nanoseconds"), 1e-6),
}
# Times without a unit that stay below this are seconds: no response to an image ends by 20 ms.
_MAX_SECONDS = 20


def read_bin_table(path: Path) -> Spans:
    """Read (n_bins, 2) ascending bins from a table with `start_ms` and `end_ms`."""
    table = read_table(path, "start_ms", ["end_ms"])
    if "end_ms" not in table:
        raise InputError(f"{path} needs a column called 'end_ms'.")
    bins = table.parse_numbers(["start_ms", "end_ms"])
    is_valid = (bins[:, 1] > bins[:, 0]) & np.append(True, bins[1:, 0] >= bins[:-1, 1] - 1e-6)
    if not is_valid.all():
        problem = "end_ms must exceed start_ms, and a bin must not overlap the previous one."
        raise table.create_error(table.index[is_valid.argmin()], problem)
    return bins


def find_time_variables(file: ArrayFile, name: str | None) -> list[Variable]:
    """Return the variable `name`, or else those whose names and shapes are those of times."""
    if name is not None:
        selected = file.get_variable(name, "time")
        if selected.kind != NUMERIC or not list_bin_counts(selected):
            raise file.create_error(f"`data.array.time` is {selected}, not a vector of times.")
        if _get_point(selected) != "start":
            return [selected]
        ends = (item for item in find_time_variables(file, None) if _get_point(item) == "end")
        return [selected, *select_nearest(ends, selected)]
    return [
        variable
        for variable in file.variables
        if variable.kind == NUMERIC and _NAME_PATTERN.fullmatch(variable.key)
    ]


def list_bin_counts(variable: Variable) -> set[int]:
    """Return the numbers of bins that a vector of times or edges, or (n, 2) bounds, can have."""
    if variable.is_vector:
        point = _get_point(variable)
        counts = {variable.size - (point == "edge"), variable.size - (point in ("edge", ""))}
        return counts - {0}
    return {variable.size // 2} if len(variable.shape) == 2 and 2 in variable.shape else set()


def read_bins(file: ArrayFile, array: ResponseArray, settings: ArraySettings) -> Spans | None:
    """Return the (n_bins, 2) bins in ms from `settings` or the file; None if neither has any."""
    bin_count = array.get_length(TIME)
    if settings.start_ms is not None or settings.bin_ms is not None:
        if settings.start_ms is None or not (settings.bin_ms or 0) > 0:
            raise InputError("Set both `data.array.start_ms` and a positive `data.array.bin_ms`.")
        return _pair_edges(settings.start_ms + (settings.bin_ms or 0) * np.arange(bin_count + 1.0))
    variables = find_time_variables(file, settings.time)
    # A vector along another dimension, such as the trials' times, may have the same length.
    others = set(array.variable.dimensions) - {array.get_dimension(TIME), ""}
    variables = [
        variable
        for variable in variables
        if bin_count in list_bin_counts(variable) and not others.intersection(variable.dimensions)
    ]
    variables = select_nearest(variables, array.variable)
    by_point: dict[str, list[Variable]] = {
        point: [] for point in ("edge", "start", "end", "center", "")
    }
    for variable in variables:
        by_point[_get_point(variable) if variable.size == bin_count else "edge"].append(variable)
    if len(by_point["start"]) == len(by_point["end"]) == 1:
        used = by_point["start"] + by_point["end"]
    elif len(used := next(filter(None, by_point.values()), [])) > 1:
        problem = f"{format_truncated_list(used)} could each give the bins' times."
        raise file.create_error(f"{problem} Set `data.array.time`.")
    if not used or (bin_count == used[0].size == len(used) == 1):
        return None
    values = [file.read_values(item).astype(float) for item in used]
    times = np.hstack([v.reshape(-1, 1) if used[0].is_vector else v for v in values])
    if bin_count == 1 and np.isnan(times).any():  # As in some fMRI assemblies
        return None
    times *= _get_ms_per_unit(file, used[0], float(abs(times).max()))
    if times.size == 2 * bin_count:
        bins = times if times.shape[1] == 2 else times.T
    elif times.size > bin_count:
        bins = _pair_edges(times[:, 0])
    else:
        bins = _expand_times(file, used[0], times[:, 0], settings.time_alignment)
    # Rounding removes the error of float32 seconds.
    bins, names = bins.round(3), " and ".join(f"'{variable.name}'" for variable in used)
    if not (bins[:, 1] > bins[:, 0]).all():
        raise InputError(f"{file.path}: each bin of {names} must end after it starts.")
    file.used_names.update(variable.name for variable in used)
    file.notes.append(
        f"The bins are from {names}; the first is {bins[0, 0]:g} to {bins[0, 1]:g} ms"
    )
    return bins


def _get_point(variable: Variable) -> str:
    """Return the point of a bin that the variable's name gives, or ""."""
    point = ((match := _NAME_PATTERN.fullmatch(variable.key)) and match["point"]) or ""
    return _POINTS.get(point, point)


def _get_ms_per_unit(file: ArrayFile, variable: Variable, largest_time: float) -> float:
    match = _NAME_PATTERN.fullmatch(variable.key)
    unit = variable.get_text_attribute("units").lower() or (match and match["unit"])
    if not unit:
        return 1000 if largest_time < _MAX_SECONDS else 1
    if (factor := _MS_PER_UNIT.get(unit)) is None:
        raise InputError(
            f"{file.path}: {variable} has the unit '{unit}', not s or ms from stimulus onset. Set "
            "`data.array.start_ms` and `data.array.bin_ms`."
        )
    return factor


def _pair_edges(edges: Spans) -> Spans:
    return np.column_stack([edges[:-1], edges[1:]])


def _expand_times(
    file: ArrayFile, variable: Variable, times: Spans, alignment: str | None
) -> Spans:
    """Convert (n_bins,) evenly spaced `times` in ms to adjacent bins."""
    step = (times[-1] - times[0]) / (len(times) - 1)
    if not (step > 0 and np.allclose(np.diff(times), step, rtol=0.01)):
        raise InputError(
            f"{file.path}: {variable} does not increase in equal steps, so the bins' widths are "
            "unknown. List the bins in bins.csv."
        )
    # Only if these times are centers does a bin start at stimulus onset.
    is_centered = abs(times[0] / step % 1 - 0.5) < 0.01
    alignment = alignment or _get_point(variable) or ("center" if is_centered else "")
    if alignment not in _FRACTIONS:
        raise InputError(
            f"{file.path}: {variable} has times from {times[0]:g} ms in steps of {step:g} ms. Set "
            "`data.array.time_alignment` to the point of each bin that they give: 'start', "
            "'center' or 'end'."
        )
    return _pair_edges(times[0] + step * (np.arange(len(times) + 1) - _FRACTIONS[alignment]))
