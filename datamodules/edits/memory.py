"""Full-size pixels for editing, and a feature cache that keeps edited images off the disk."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from datamodules.edits.base import Pixels
from datamodules.images import FULL_SIZE_PX, Stimulus
from datamodules.io.feature_cache import FeatureCache

_thread_state = threading.local()


def decode_full_size(stimulus: Stimulus) -> Pixels:
    """Decode an image at full size, read-only so that an edit cannot modify the original."""
    pixels = stimulus.decode(FULL_SIZE_PX)
    pixels.flags.writeable = False
    return pixels


@contextmanager
def open_transient_cache() -> Iterator[None]:
    """Provide this thread's storage for every `TransientFeatureCache`, until the block exits."""
    _thread_state.features = {}
    try:
        yield
    finally:
        del _thread_state.features


class TransientFeatureCache(FeatureCache):
    """A thread-local cache through which models share features, within `open_transient_cache`."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __contains__(self, digest: str) -> bool:
        return (self._key, digest) in _thread_state.features

    def refresh_index(self) -> None:
        """Do nothing, since no other process writes to this cache."""

    def write(self, digests: Sequence[str], features: Tensor) -> None:
        """Store (len(digests), width) features."""
        for digest, row in zip(digests, features, strict=True):
            _thread_state.features[self._key, digest] = row

    def read(self, digests: Sequence[str], width: int) -> Iterator[tuple[list[int], Tensor]]:
        """Yield all rows as one chunk. No row is ever missing."""
        if digests:
            rows = [_thread_state.features[self._key, digest] for digest in digests]
            yield list(range(len(digests))), torch.stack(rows)
