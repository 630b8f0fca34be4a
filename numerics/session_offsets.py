"""Estimates of the constant offset that each recording session adds to a target's responses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from numerics.pearson import MOMENT_COUNT, pool_moments
from numerics.repeats import TrialReader, compute_moments, get_chunk_size


@dataclass(frozen=True)
class SessionMoments:
    """Moments of the non-missing trials, as (n_sessions, n_targets) tensors.

    Attributes:
        counts: Number of trials.
        means: Their mean, or 0 without trials.
        squares: Their sum of squared deviations from that mean.
    """

    counts: Tensor
    means: Tensor
    squares: Tensor

    def get_offsets(self) -> Tensor:
        """Return each session's mean minus the grand mean; 0 for a session without trials."""
        # Relative to one session, so that equal means give offsets of exactly 0.
        means = self.means - self.means.gather(0, self.counts.argmax(0, keepdim=True))
        grand_mean = (self.counts * means).sum(0) / self.counts.sum(0)
        return (means - grand_mean).where(self.counts > 0, 0)

    def get_shrinkage(self) -> Tensor:
        """Return the shrinkage factors of a one-way random-effects model, in [0, 1].

        Differences between sessions that sampling noise explains are kept, because subtracting
        them would add that noise to the responses.
        """
        offsets, trial_count = self.get_offsets(), self.counts.sum(0)
        session_count = self.counts.count_nonzero(0)
        within = self.squares.sum(0) / (trial_count - session_count)
        excess = (self.counts * offsets.square()).sum(0) - (session_count - 1) * within
        between = excess.clamp(min=0) / (trial_count - self.counts.square().sum(0) / trial_count)
        return (between / (between + within / self.counts)).nan_to_num(0)

    def get_shrunk_offsets(self) -> Tensor:
        """Return the best linear unbiased predictions of the offsets."""
        return self.get_offsets() * self.get_shrinkage()

    def compute_removed_noise(self, session_indices: Tensor, image_indices: Tensor) -> Tensor:
        """Compute the noise that subtracting the shrunk offsets removes from the given trials.

        Both arguments are (n_trials,) and 0-based.

        Returns:
            (2, n_targets) expected sums of squares, within images and between image means, in
            units of one trial's noise variance.
        """
        counts = self.counts.new_zeros(int(image_indices.max()) + 1, len(self.counts))
        counts.index_put_((image_indices, session_indices), counts.new_ones(()), accumulate=True)
        fractions = counts / counts.sum(1, keepdim=True)  # (n_images, n_sessions)
        within = (counts * (1 - fractions)).sum(0)
        between = (fractions - fractions.mean(0)).square().sum(0)
        return torch.stack([within, between]) @ (self.get_shrinkage() / self.counts.clamp(min=1))


def compute_session_moments(
    read_trials: TrialReader, session_indices: Tensor, session_count: int
) -> SessionMoments:
    """Compute the moments in chunks of bounded size. A session index of -1 skips the trial."""
    target_count = read_trials(session_indices.new_zeros(0)).shape[1]
    moments = torch.zeros(MOMENT_COUNT, session_count, target_count, dtype=torch.float64)
    for session in (session_indices + 1).bincount()[1:].nonzero()[:, 0].tolist():
        trials = (session_indices == session).nonzero()[:, 0]
        for values in map(read_trials, trials.split(get_chunk_size(target_count))):
            chunk_moments = compute_moments(values)
            moments[:, session] = pool_moments(torch.stack([moments[:, session], chunk_moments]))
    return SessionMoments(moments[0], moments[1], moments[3])
