"""Groups targets by their missing rows, in batches that need no padding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class PatternBatch:
    """Patterns with equal numbers of targets and equal numbers of missing rows.

    Attributes:
        targets: (n_patterns, n_targets) target indices.
        missing_rows: (n_patterns, n_missing) row indices.
        is_missing: (n_patterns, n_rows) bool.
    """

    targets: Tensor
    missing_rows: Tensor
    is_missing: Tensor


class MissingPatterns:
    """The distinct columns of an (n_rows, n_targets) mask of missing values.

    Attributes:
        first_targets: (n_patterns,) index of each pattern's first target.
        target_counts: (n_patterns,).
        masks: (n_patterns, n_rows) bool, True in missing rows.
        missing_counts: (n_patterns,).
    """

    def __init__(self, is_missing: Tensor) -> None:
        self._device, masks = is_missing.device, is_missing.T.contiguous().cpu().numpy()
        packed = np.packbits(masks, axis=1)
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, self.first_targets, self._pattern_indices, self.target_counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        self.masks = masks[self.first_targets]
        self.missing_counts = self.masks.sum(1)

    def get_targets(self, pattern: int) -> Tensor:
        """Return the indices of the targets of one pattern."""
        return torch.from_numpy(np.flatnonzero(self._pattern_indices == pattern)).to(self._device)

    def split_into_batches(
        self,
        patterns: NDArray[np.intp],
        get_batch_size: Callable[[int, int], int],
        max_targets: int | None = None,
    ) -> list[PatternBatch]:
        """Batch the patterns with the given indices.

        Args:
            patterns: (n,) distinct indices.
            get_batch_size: Maps a pattern's numbers of missing rows and of targets to the maximum
                number of patterns in its batch. A batch has at least one.
            max_targets: The targets of a pattern that has more are split over several batches.
        """
        shapes = np.stack([self.missing_counts[patterns], self.target_counts[patterns]], 1)
        patterns = patterns[np.lexsort(shapes.T[::-1])]
        positions = np.full(len(self.masks), len(patterns))
        positions[patterns] = np.arange(len(patterns))
        order = positions[self._pattern_indices].argsort(kind="stable")
        masks = self.masks[patterns]
        # Each transfer synchronizes with the GPU, so the batches are views of three tensors.
        targets, rows, is_missing = (
            torch.from_numpy(array).to(self._device)
            for array in (order, np.flatnonzero(masks) % masks.shape[1], masks)
        )
        batches = []
        distinct_shapes, counts = np.unique(shapes, axis=0, return_counts=True)
        for (missing_count, target_count), count in zip(
            distinct_shapes.tolist(), counts.tolist(), strict=True
        ):
            tensors = (
                targets[: count * target_count].view(count, target_count),
                rows[: count * missing_count].view(count, missing_count),
                is_missing[:count],
            )
            targets, rows = targets[count * target_count :], rows[count * missing_count :]
            is_missing, size = is_missing[count:], get_batch_size(missing_count, target_count)
            for batch_targets, *pattern_tensors in zip(
                *(tensor.split(max(1, size)) for tensor in tensors), strict=True
            ):
                parts = batch_targets.split(max_targets or target_count, 1)
                batches += [PatternBatch(part, *pattern_tensors) for part in parts]
        return batches
