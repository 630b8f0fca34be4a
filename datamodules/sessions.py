"""Removes session offsets from one subject's trials, for scoring and for training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.errors import InputError
from numerics.pearson import MIN_PAIRS
from numerics.session_offsets import SessionMoments, compute_session_moments

SESSION_COLUMN = "session"
# (n,) ascending trial indices -> (n, n_targets) responses, NaN where missing; not to be modified
ResponseReader = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SessionCorrection:
    """A `ResponseReader` that subtracts each trial's session offset.

    Attributes:
        read_raw_responses: Reads the responses as they were recorded.
        session_indices: (n_trials,) each trial's session index, or -1 if the trial is not used.
        offsets: (n_sessions, n_targets) float64, in the responses' units.
    """

    read_raw_responses: ResponseReader
    session_indices: Tensor
    offsets: Tensor

    def __call__(self, trial_indices: Tensor) -> Tensor:
        """Read the responses of some trials, minus their offsets."""
        values = self.read_raw_responses(trial_indices)
        return values - self.offsets[self.session_indices[trial_indices]].to(values.dtype)

    def read_offsets(self, trial_indices: Tensor) -> Tensor:
        """Return the offsets of some trials, with NaN where the response is missing."""
        values = self.read_raw_responses(trial_indices)
        offsets = self.offsets[self.session_indices[trial_indices]].to(values.dtype)
        return offsets.where(~values.isnan(), torch.nan)

    def replace_responses(self, read_responses: ResponseReader) -> Self:
        """Estimate the correction for other values of the same trials, such as other windows."""
        moments = compute_session_moments(read_responses, self.session_indices, len(self.offsets))
        offsets = moments.get_shrunk_offsets()
        return replace(self, read_raw_responses=read_responses, offsets=offsets)

    def center_trials(self, trial_mask: Tensor) -> Self:
        """Estimate the offsets from the (n_trials,) `trial_mask` of training trials alone.

        These offsets are not shrunk: the model would learn any remainder of a session mean, and
        it would correlate with the same remainder in the held-out trials.
        """
        indices = self.session_indices.where(trial_mask, -1)
        moments = compute_session_moments(self.read_raw_responses, indices, len(self.offsets))
        return replace(self, offsets=moments.get_offsets())


def estimate_session_correction(
    read_responses: ResponseReader, labels: pd.DataFrame, image_indices: Tensor, subject_name: str
) -> tuple[SessionCorrection, SessionMoments] | None:
    """Estimate a subject's session offsets. Returns None unless a target has two sessions.

    `labels` and `image_indices` have a row per trial. An image index of -1 excludes the trial.
    """
    is_used = image_indices >= 0
    if SESSION_COLUMN not in labels:
        return None
    names = labels[SESSION_COLUMN].array[is_used.numpy()]
    codes, distinct_names = pd.factorize(names)
    codes = codes.astype(np.min_scalar_type(len(distinct_names)))
    if len(distinct_names) < 2:
        return None
    of_subject = subject_name and f" of {subject_name}"
    fix = "Correct the column, or set `data.remove_session_offsets` to false."
    if empty_count := int((names == "").sum()):
        raise InputError(
            f"'{SESSION_COLUMN}' is empty in {empty_count} of {len(names)} trials{of_subject}, so "
            f"their offsets cannot be removed. {fix}"
        )
    indices = torch.full_like(image_indices, -1)
    indices.numpy()[is_used.numpy()] = codes
    moments = compute_session_moments(read_responses, indices, len(distinct_names))
    if moments.counts.count_nonzero(0).max() < 2:
        return None
    is_shown = np.zeros((len(distinct_names), int(image_indices.max()) + 1), bool)
    is_shown[codes, image_indices.numpy()[is_used.numpy()]] = True
    if np.median(is_shown.sum(1, np.int32)[codes], overwrite_input=True) < MIN_PAIRS:
        raise InputError(
            f"Most trials{of_subject} are in a '{SESSION_COLUMN}' with fewer than {MIN_PAIRS} "
            f"images, so its offset cannot be separated from their responses. {fix}"
        )
    return SessionCorrection(read_responses, indices, moments.get_shrunk_offsets()), moments
