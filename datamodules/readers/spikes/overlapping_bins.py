"""Windows from bins that overlap, as in Brain-Score's assemblies."""

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError, format_truncated_list
from datamodules.readers.spikes.counts import BinnedSpikes
from datamodules.readers.spikes.options import Spans

_DECIMALS = 3
# Suggested windows stay within the range of the default ones.
_MEAN_START_MS, _LAST_END_MS = 50, 250


class OverlappingBins(BinnedSpikes):
    """Forms each window from the fewest bins that cover it exactly, so that none counts twice."""

    def select_bins(self, spans: Spans) -> NDArray[np.bool_]:
        """Return the (n_bins, n_spans) mask of each span's bins."""
        mask = np.zeros((len(self.bins), len(spans)), bool)
        for index, (start, end) in enumerate(spans.round(_DECIMALS)):
            if not (indices := _list_covers(self.bins, start).get(end)):
                listed = format_truncated_list((f"{a:g} to {b:g}" for a, b in self.bins), 8)
                raise InputError(
                    f"The bins of {self.source} ({listed} ms) cannot form the window from "
                    f"{start:g} to {end:g} ms. They can form --data.windows "
                    f"'{_suggest_windows(self.bins)}'. Unit selection and baselines also need "
                    "bins for their windows."
                )
            mask[indices, index] = True
        return mask


def has_overlap(bins: Spans) -> bool:
    """Return whether one of (n, 2) `bins` starts before the previous one ends."""
    return bool((bins[1:, 0] < bins[:-1, 1] - 10.0**-_DECIMALS).any())


def _list_covers(bins: Spans, start: float) -> dict[float, list[int]]:
    """Map each end that adjacent bins reach from `start` to the indices of the fewest such bins."""
    covers: dict[float, list[int]] = {start: []}
    for index in bins[:, 0].argsort().tolist():
        bin_start, bin_end = bins[index].tolist()
        if bin_start in covers:
            cover = [*covers[bin_start], index]
            covers[bin_end] = min(covers.get(bin_end, cover), cover, key=len)
    return covers


def _suggest_windows(bins: Spans) -> str:
    """Format a `data.windows` that steps through the bins of the most common width."""
    is_inside = (bins[:, 0] >= 0) & (bins[:, 1] <= _LAST_END_MS)
    bins = bins[is_inside] if is_inside.any() else bins
    widths, counts = np.unique(np.diff(bins).round(_DECIMALS), return_counts=True)
    width = widths[counts.argmax()]
    ends = np.unique(bins[np.isclose(np.diff(bins)[:, 0], width), 1])
    step = ends[1] - ends[0] if len(ends) > 1 else width
    last_end = ends[np.isclose(ends, ends[0] + step * np.arange(len(ends))).cumprod() > 0][-1]
    mean_start = bins[abs(bins[:, 0] - _MEAN_START_MS).argmin(), 0]
    return (
        f"{{width_ms: {width:g}, first_end_ms: {ends[0]:g}, last_end_ms: {last_end:g}, step_ms: "
        f"{step:g}, mean_start_ms: {mean_start:g}, mean_end_ms: "
        f"{max(_list_covers(bins, mean_start)):g}}}"
    )
