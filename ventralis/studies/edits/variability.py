"""Table 1 of Piskovskyi et al. 2024, accumulated batch by batch."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from datamodules.regions import Regions
from encoders.distributed import DistributedContext
from ventralis.studies.edits.encoder_collection import EncoderCollection, count_members
from ventralis.studies.running_variance import RunningVariance

ORIGINAL = "original"


@dataclass(frozen=True)
class _EditStatistics:
    """One model's statistics for one edit. Absolute changes are those of the members' mean."""

    signal: RunningVariance
    change: RunningVariance
    absolute_sum: Tensor  # (n_targets,) sum over images
    peak_sum: Tensor  # (n_hemispheres,) sum over images of the maximum over targets
    peak_max: Tensor  # (n_hemispheres,) maximum over images and targets

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.signal + other.signal,
            self.change + other.change,
            self.absolute_sum + other.absolute_sum,
            self.peak_sum + other.peak_sum,
            self.peak_max.maximum(other.peak_max),
        )


class VariabilityAccumulator:
    """Accumulates the SDs of predictions and of their changes. Thread-safe, in constant memory."""

    def __init__(self, encoders: EncoderCollection, labels: Sequence[str]) -> None:
        self._encoders, self._labels, self._lock = encoders, [ORIGINAL, *labels], threading.Lock()
        self._hemispheres = [Regions.from_labels(table.assign(roi="")) for table in encoders.labels]
        self._masks = [torch.tensor(rows.membership.toarray() > 0) for rows in self._hemispheres]
        self._statistics: dict[tuple[int, str], _EditStatistics] = {}

    def update(self, rows: pd.DataFrame, before: list[Tensor], after: list[Tensor]) -> None:
        """Add a batch: each model's (n_members, len(rows), n_targets) predictions."""
        first_rows = rows.drop_duplicates("image").index.tolist()
        for model_index, (old, new) in enumerate(zip(before, after, strict=True)):
            self._add_edit(model_index, ORIGINAL, old[:, first_rows], old[:, first_rows])
            for label, edit_rows in rows.groupby("edit"):
                indices = edit_rows.index.tolist()
                self._add_edit(model_index, str(label), old[:, indices], new[:, indices])

    def build_table(self, distributed: DistributedContext) -> pd.DataFrame:
        """Gather all ranks' statistics into a row per model, edit and hemisphere, on rank 0."""
        gathered, tables = distributed.gather(self._statistics), []
        for model_index, hemispheres in enumerate(self._hemispheres if gathered else ()):
            for label in self._labels:
                key = model_index, label
                total = reduce(add, (shard[key] for shard in gathered if key in shard))
                image_count = total.signal.image_count
                by_target = total.signal.compute_sds("signal_")
                by_target |= total.change.compute_sds("change_")
                by_target["mean_abs_change"] = total.absolute_sum / image_count
                columns = {
                    "model": self._encoders.names[model_index],
                    "edit": label,
                    **hemispheres.table[["subject", "hemisphere"]],
                    **{name: hemispheres.mean(by_target[name]).numpy() for name in by_target},
                    "mean_max_abs_change": total.peak_sum.numpy() / image_count,
                    "max_abs_change": total.peak_max.numpy(),
                    "n_images": image_count,
                    "n_members": count_members(self._encoders.models[model_index]),
                }
                tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()

    def _add_edit(self, model_index: int, label: str, before: Tensor, after: Tensor) -> None:
        change = after - before
        absolute = change.nanmean(0).abs()
        peaks = torch.stack([(absolute * mask).amax(1) for mask in self._masks[model_index]], 1)
        signal, variance = RunningVariance.from_values(after), RunningVariance.from_values(change)
        batch = _EditStatistics(signal, variance, absolute.sum(0), peaks.sum(0), peaks.amax(0))
        with self._lock:
            total = self._statistics.get((model_index, label))
            self._statistics[model_index, label] = batch if total is None else total + batch
