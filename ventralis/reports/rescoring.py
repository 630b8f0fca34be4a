"""Rescoring runs of format 1, whose stored scores pool the folds, within each fold."""

from collections.abc import Collection
from pathlib import Path

import h5py
import pandas as pd
import torch

from datamodules.io.response_files import read_index, read_responses, read_time_axis
from encoders.meaning.summary import summarize_scene_scores
from encoders.spikes.scores import RSA_FILE, WINDOW_SCORES_FILE, average_windows, compute_rsa_table
from encoders.summary import summarize_scores
from numerics.arrays import iterate_target_blocks
from numerics.fold_scores import correlate_within_folds
from ventralis.run import RunDirectory, files

_RESCORED_NOTICE = (
    "This run has format 1: its scores.csv and metrics.json pool the folds, which biases r. This "
    "page, figures/ and brain/ are scored anew from heldout.h5, within each fold."
)
_PATCHES_NOTICE = (
    "This run has format 1: patch_r in its metrics.json pools the scenes, which biases it. This "
    "page has the mean of the r within each scene."
)
_OUTDATED_NOTICE = (
    "This run has format 1: its held-out r pools the folds, which biases it, and the predictions "
    "that could be scored anew were not kept. Run the command again before you use these numbers."
)
# The predictions of the preceding rates alone are not stored.
_UNRECOVERABLE_SCORE = "preceding_only_r"


class RescoredRun(RunDirectory):
    """A finished run with the scores that its report shows. Its stored results are not changed.

    Attributes:
        notice: Says how its numbers differ from the stored ones, or that they are biased.
    """

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.check_finished()
        self.notice = ""
        self._tables: dict[str, pd.DataFrame] = {}
        metrics = self.metrics
        if metrics.get("format_version") != 1:
            return
        has_pooled_layers = metrics.get("study") == "layers" and metrics["n_folds"] > 1
        if metrics.get("pools_folds") or has_pooled_layers:
            self.notice = _OUTDATED_NOTICE
        elif metrics["command"] != "study" and metrics["task"] == "meaning":
            # The scores per scene are correct, but `patch_r` pooled them.
            self.metrics |= summarize_scene_scores(self.read_table(files.SCORES))
            self.notice = _PATCHES_NOTICE
        elif metrics["command"] == "fit":
            self._rescore_targets()

    def read_table(self, name: str, text_columns: Collection[str] = ()) -> pd.DataFrame:
        """Read a CSV file, with the recomputed scores."""
        table = self._tables.get(name)
        return super().read_table(name, text_columns) if table is None else table.copy()

    def _rescore_targets(self) -> None:
        path, scores = self.path / files.HELDOUT, self.read_table(files.SCORES)
        with h5py.File(path) as file:
            fold, axis = torch.from_numpy(file["fold"][:]), read_time_axis(file)
        if len(fold.unique()) == 1:
            return
        targets, digests = read_index(self.path, files.HELDOUT)
        self.check_target_names(scores, targets)
        is_spikes, r_blocks, mean_rates = self.metrics["task"] == "spikes", [], []
        for block in iterate_target_blocks(len(fold), len(scores) * axis.stride, axis.stride):
            pair = torch.stack(read_responses(path, digests, block))
            r_blocks.append(correlate_within_folds(pair[0], pair[1], fold))
            if is_spikes:
                mean_rates.append(axis.get_target_values(pair).clone())
        r = torch.cat(r_blocks)
        scores = scores.drop(columns=_UNRECOVERABLE_SCORE, errors="ignore")
        scores["r"] = average_windows(axis, r, r)
        if axis:
            scores["mean_rate_r"] = axis.get_target_values(r).numpy()
            window_r = axis.get_trajectories(r).flatten().numpy()
            self._tables[WINDOW_SCORES_FILE] = self.read_table(WINDOW_SCORES_FILE).assign(
                r=window_r
            )
        if is_spikes:
            self._tables[RSA_FILE] = compute_rsa_table(torch.cat(mean_rates, 2), fold, scores)
        self._tables[files.SCORES] = scores
        self.metrics.pop(_UNRECOVERABLE_SCORE, None)
        self.metrics |= summarize_scores(scores)
        self.notice = _RESCORED_NOTICE
