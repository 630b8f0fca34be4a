"""Features that stay in the memory of a device during a fit."""

import threading
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from encoders.features.source import Feature
from numerics import memory
from numerics.arrays import split_range
from numerics.rows import assign_rows, create_row_index

# Limits the temporary copy that gathering rows makes.
_GATHER_ELEMENTS = 2**24


class ResidentFeatures:
    """An array per feature, filled in the order of arrival. It is thread-safe.

    An array is allocated whole for its first rows, and in their dtype. Unlike the memory of many
    small tensors, the operating system gets it back when it is freed.

    Args:
        image_count: The rows per array; fewer once the memory budget is exhausted.
        device: Where the arrays are.
    """

    def __init__(self, image_count: int, device: torch.device) -> None:
        self._image_count, self._device = image_count, device
        # Per feature, the (capacity, width) array and its row for each image digest
        self._arrays: dict[Feature, tuple[Tensor, dict[str, int]]] = {}
        self._lock = threading.Lock()

    def has_row(self, feature: Feature, digest: str) -> bool:
        """Return whether the image's row of `feature` is resident."""
        entry = self._arrays.get(feature)
        return entry is not None and digest in entry[1]

    def add_rows(self, feature: Feature, digests: Sequence[str], values: Tensor) -> None:
        """Copy those of the (len(digests), width) `values` that are new, as far as they fit."""
        with self._lock:
            if feature not in self._arrays:
                self._arrays[feature] = self._allocate_array(values.shape[1], values.dtype), {}
            array, row_by_digest = self._arrays[feature]
            indices = {digest: i for i, digest in enumerate(digests) if digest not in row_by_digest}
            rows = range(len(row_by_digest), len(array))[: len(indices)]
            if rows:
                index = create_row_index(list(indices.values())[: len(rows)], values.device)
                assign_rows(array, rows, values[index])
                row_by_digest.update(zip(indices, rows, strict=False))

    def read(self, feature: Feature, digests: Sequence[str]) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the resident rows in chunks: indices into `digests`, and (n, width) values."""
        if (entry := self._arrays.get(feature)) is None:
            return
        array, row_by_digest = entry
        indices = [index for index, digest in enumerate(digests) if digest in row_by_digest]
        for chunk in split_range(len(indices), max(1, _GATHER_ELEMENTS // feature.width)):
            rows = [row_by_digest[digests[index]] for index in indices[chunk]]
            yield indices[chunk], array[create_row_index(rows, array.device)]

    def release_arrays(self, features: Iterable[Feature]) -> None:
        """Free the rows of `features`."""
        with self._lock:
            for feature in features:
                self._arrays.pop(feature, None)

    def _allocate_array(self, width: int, dtype: torch.dtype) -> Tensor:
        used_bytes = sum(array.nbytes for array, _ in self._arrays.values())
        free_bytes = max(0, memory.get_memory_budget(self._device) - used_bytes)
        capacity = min(self._image_count, free_bytes // (width * dtype.itemsize))
        with torch.inference_mode(False):  # Other threads could not fill an inference tensor.
            return torch.empty(capacity, width, dtype=dtype, device=self._device)
