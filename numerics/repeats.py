"""Means, noise variance and noise ceilings of repeated trials."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numerics import pearson
from numerics.arrays import CHUNK_ELEMENTS, split_range

# Maps (n,) trial indices to (n, n_targets) responses, with NaN for missing values. The result may
# be a view of a file, and must not be modified.
TrialReader = Callable[[Tensor], Tensor]
# Assumed signal variance that a model leaves unexplained, relative to one trial's noise variance.
# It bounds the weight of images with many repeats.
_UNEXPLAINED_VARIANCE_RATIO = 0.5
# A block of this many float64 values stays in the L2 cache between passes.
_BLOCK_ELEMENTS = 2**16
# With more trials, a block would have too few targets for vectorized loops.
_MAX_CHUNK_TRIALS = 256


@dataclass(frozen=True)
class RepeatAverages:
    """Trials averaged by image.

    Attributes:
        means: (n_images, n_targets), NaN where no trial has a value.
        repeats: (n_images,) number of trials that have a value for any target.
        ncsnr: (n_targets,) signal SD divided by one trial's noise SD; NaN without repeats.
        noise_share: (n_targets,) mean of `1 / trial_count` over images: the fraction of
            `noise_variance` that remains in the means.
        noise_variance: (n_targets,) variance of one trial; NaN without repeats.
    """

    means: Tensor
    repeats: Tensor
    ncsnr: Tensor
    noise_share: Tensor
    noise_variance: Tensor


def average_repeats(
    read_trials: TrialReader,
    image_indices: Tensor,
    image_count: int,
    removed_noise: Tensor | None = None,
) -> RepeatAverages:
    """Average trials by image, reading them in chunks of bounded size.

    Args:
        read_trials: Returns the responses of the given trials.
        image_indices: (n_trials,) each trial's image, or -1 to skip the trial.
        image_count: Number of rows in the result.
        removed_noise: (2, n_targets) from `SessionMoments.compute_removed_noise`, if `read_trials`
            subtracts session offsets. Without it the signal variance would be underestimated.
    """
    means = _allocate_means(read_trials, image_indices, image_count)
    repeat_counts = np.zeros(image_count, np.int64)
    totals = np.zeros((4, means.shape[1]))
    moments = torch.zeros(pearson.MOMENT_COUNT, means.shape[1], dtype=torch.float64)
    # Without repeats there are no degrees of freedom, and both variances are NaN.
    has_repeats = image_indices[image_indices >= 0].bincount(minlength=1).max().item() > 1
    for images, positions, trials in _read_chunks(read_trials, image_indices, means.shape):
        if not has_repeats and trials.size and not np.isnan(trials.min()):
            for image, position in zip(images, positions[0], strict=True):
                # Like the sums below, this turns -0.0 into 0.0, which a fingerprint would notice.
                np.add(trials[position], 0, out=means[image])
            repeat_counts[images] = 1
            totals[1:] += len(images)
            continue
        has_value, chunk_moments = np.zeros(positions.shape, bool), []
        for targets in _split_targets(positions.size, means.shape[1]):
            block = _average_block(trials[positions, targets])
            means[images, targets] = block.means
            has_value |= ~block.is_missing.all(2)
            totals[1, targets] += block.counts.sum(0)
            totals[2, targets] += (block.counts > 0).sum(0)
            totals[3, targets] += ((block.counts > 0) / np.maximum(block.counts, 1)).sum(0)
            if has_repeats:
                totals[0, targets] += block.sum_squares()
                chunk_moments.append(_compute_block_moments(block.means))
        repeat_counts[images] = has_value.sum(0)
        if has_repeats:
            added = torch.from_numpy(np.hstack(chunk_moments))
            moments = pearson.pool_moments(torch.stack([moments, added]))

    within_squares, trial_counts, image_counts, inverse_sum = torch.from_numpy(totals)
    mean_inverse_repeats = inverse_sum / image_counts
    removed_within, removed_between = (0, 0) if removed_noise is None else removed_noise
    degrees_of_freedom = trial_counts - image_counts - removed_within
    noise_variance = (within_squares / degrees_of_freedom).where(degrees_of_freedom > 0, torch.nan)
    variance = (moments[3] / (image_counts - 1)).where(~pearson.is_constant(moments)[0], torch.nan)
    noise_fraction = mean_inverse_repeats - removed_between / (image_counts - 1)
    ncsnr = ((variance - noise_fraction * noise_variance).clamp(min=0) / noise_variance).sqrt()
    averages = torch.from_numpy(means), torch.from_numpy(repeat_counts)
    return RepeatAverages(*averages, ncsnr, mean_inverse_repeats, noise_variance)


def compute_means(read_trials: TrialReader, image_indices: Tensor, image_count: int) -> Tensor:
    """Return the `means` of `average_repeats`, without computing its variances."""
    means = _allocate_means(read_trials, image_indices, image_count)
    for images, positions, trials in _read_chunks(read_trials, image_indices, means.shape):
        for targets in _split_targets(positions.size, means.shape[1]):
            means[images, targets] = _average_block(trials[positions, targets]).means
    return torch.from_numpy(means)


def compute_moments(values: Tensor) -> Tensor:
    """Return `pearson.compute_paired_moments(values, values)` in fewer passes, on the CPU."""
    blocks = (values.numpy()[:, targets] for targets in _split_targets(*values.shape))
    return torch.from_numpy(np.hstack(list(map(_compute_block_moments, blocks))))


def get_chunk_size(target_count: int) -> int:
    """Return the number of trials to read at once."""
    return max(1, min(CHUNK_ELEMENTS // 2 // target_count, _MAX_CHUNK_TRIALS))


def compute_ceiling_r(ncsnr: Tensor, mean_inverse_repeats: Tensor) -> Tensor:
    """Return the expected r between the true signal and the measured means (Allen et al. 2022)."""
    return (1 + mean_inverse_repeats / ncsnr.square()).rsqrt()


def compute_repeat_indices(image_indices: Tensor) -> Tensor:
    """Return, for each trial, the number of earlier trials with the same image."""
    ordered, order = image_indices.sort(stable=True)
    return (torch.arange(len(order)) - torch.searchsorted(ordered, ordered))[order.argsort()]


def compute_split_half_ceiling(
    read_trials: TrialReader, image_indices: Tensor, image_count: int
) -> Tensor:
    """Return (n_targets,) ceilings of r, with the arguments of `average_repeats`.

    The ceiling is the square root of the Spearman-Brown reliability of odd versus even repeats.
    """
    is_odd = compute_repeat_indices(image_indices) % 2 == 1
    odd, even = (
        compute_means(read_trials, image_indices.where(mask, -1), image_count)
        for mask in (is_odd, ~is_odd)
    )
    r = pearson.compute_pearson_r(odd, even).clamp(min=0)
    return (2 * r / (1 + r)).sqrt()


def compute_repeat_weights(counts: Tensor) -> Tensor:
    """Return (n_images,) float64 loss weights of mean 1 from each image's number of trials."""
    weights = 1 / (_UNEXPLAINED_VARIANCE_RATIO + 1 / counts.double())
    return torch.ones_like(weights) if counts.min() == counts.max() else weights / weights.mean()


class _Block(NamedTuple):
    """Values averaged over their first axis. Without NaN, all targets share one mask and count.

    Attributes:
        values: (n_repeats, ..., n_targets), 0 where missing; float64 if there are several repeats.
        is_missing: (n_repeats, ..., n_targets or 1).
        counts: (..., n_targets or 1) number of values in each mean.
        means: (..., n_targets), NaN where the count is 0.
    """

    values: NDArray[Any]
    is_missing: NDArray[np.bool_]
    counts: NDArray[Any]
    means: NDArray[Any]

    def sum_squares(self) -> NDArray[Any]:
        """Return the (n_targets,) sums of squared deviations. This overwrites `values`."""
        deviations = np.subtract(self.values, self.means, out=self.values)
        if self.is_missing.any():
            deviations[self.is_missing] = 0
        deviations = deviations.reshape(-1, deviations.shape[-1])
        return np.asarray(np.einsum("ij,ij->j", deviations, deviations))


def _allocate_means(
    read_trials: TrialReader, image_indices: Tensor, image_count: int
) -> NDArray[Any]:
    empty = read_trials(image_indices.new_zeros(0)).numpy()
    # Unlike torch, NumPy requests huge pages, which make the first write several times faster.
    return np.empty((image_count, empty.shape[1]), empty.dtype)


def _read_chunks(
    read_trials: TrialReader, image_indices: Tensor, shape: tuple[int, ...]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[Any]]]:
    """Read each trial once, in chunks of images with equally many trials.

    Args:
        read_trials: As in `average_repeats`.
        image_indices: As in `average_repeats`.
        shape: The numbers of images and targets.

    Yields:
        The (n,) images, the (n_repeats, n) rows of their trials in the chunk, and the chunk of
        (n_repeats * n, n_targets) responses.
    """
    indices, (image_count, target_count) = image_indices.numpy(), shape
    order = indices.argsort(kind="stable")
    edges = indices[order].searchsorted(np.arange(image_count + 1))
    trial_counts, chunk_size = np.diff(edges), get_chunk_size(target_count)
    for repeat_count in np.unique(trial_counts).tolist():
        images = np.flatnonzero(trial_counts == repeat_count)
        for rows in split_range(len(images), max(1, chunk_size // max(1, repeat_count))):
            trials = order[edges[images[rows]] + np.arange(repeat_count)[:, None]]
            ascending = np.sort(trials, None)
            responses = read_trials(torch.from_numpy(ascending)).numpy()
            yield images[rows], ascending.searchsorted(trials), responses


def _split_targets(row_count: int, target_count: int) -> list[slice]:
    return split_range(target_count, max(1, _BLOCK_ELEMENTS // max(1, row_count)))


def _average_block(values: NDArray[Any]) -> _Block:
    """Average (n_repeats, ..., n_targets) `values`, which may be overwritten."""
    # The mean of one value is exact in any dtype.
    values = values if len(values) == 1 else values.astype(np.float64, copy=False)
    sums = values.sum(0, initial=0)
    if np.isnan(sums).any():
        values[is_missing := np.isnan(values)] = 0
        sums = values.sum(0, initial=0)
    else:
        is_missing = np.zeros((*values.shape[:-1], 1), bool)
    counts = len(values) - is_missing.sum(0, dtype=np.int32)
    if (counts != 1).any():
        with np.errstate(invalid="ignore"):
            sums /= counts.astype(sums.dtype)
    return _Block(values, is_missing, counts, sums)


def _compute_block_moments(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return the (MOMENT_COUNT, n_targets) moments of (n, n_targets) `values` with themselves."""
    block = _average_block(values.astype(np.float64))
    moments = np.empty((pearson.MOMENT_COUNT, values.shape[1]))
    moments[0], moments[1:3] = block.counts, np.where(block.counts > 0, block.means, 0)
    moments[3:] = block.sum_squares()
    return moments
