"""Holds decoded images in host memory, so that a file is decoded once."""

import os
import threading
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from numerics import memory

# Allocations of this size return to the operating system when freed. Those of single images would
# stay in the heaps of the decoding threads.
_BLOCK_BYTES = 64 * 2**20
# It also limits the memory of the images in flight. One of 1920 x 1200 px has 6.9 MB.
MAX_STORED_IMAGE_BYTES = 2**23


class PixelStore:
    """Full-size pixels by file digest. It is thread-safe, and all stores share one budget."""

    _instances: ClassVar["WeakSet[PixelStore]"] = WeakSet()
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self) -> None:
        self._pixels: dict[str, NDArray[np.uint8]] = {}
        self._unused_block = np.empty(0, np.uint8)
        self._byte_count, self._budget = 0, memory.get_memory_budget(torch.device("cpu"))
        self._process_id = os.getpid()
        with self._lock:
            self._instances.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the pixels, so that Lightning sends a spawned process none."""
        return PixelStore, ()

    def add_pixels(self, digest: str, pixels: NDArray[np.uint8]) -> None:
        """Store a copy of `pixels`, unless they are too large or would exceed the budget."""
        if os.getpid() != self._process_id:  # A forked worker's pixels would never be read.
            return
        if pixels.size > MAX_STORED_IMAGE_BYTES:
            return
        with self._lock:
            byte_count = pixels.size + sum(store._byte_count for store in self._instances)
            if digest in self._pixels or byte_count > self._budget:
                return
            if pixels.size > self._unused_block.size:
                self._unused_block = np.empty(_BLOCK_BYTES, np.uint8)
            stored = self._unused_block[: pixels.size].reshape(pixels.shape)
            self._unused_block = self._unused_block[pixels.size :]
            self._byte_count += pixels.size
        stored[:] = pixels
        self._pixels[digest] = stored

    def get_pixels(self, digest: str) -> NDArray[np.uint8] | None:
        """Return the stored (height, width, 3) pixels, which must not be modified, or None."""
        return self._pixels.get(digest)

    def discard_pixels(self, digest: str) -> None:
        """Drop one image. A block is freed with its last image."""
        self._pixels.pop(digest, None)

    def clear(self) -> None:
        """Drop all images, and return their share of the budget."""
        with self._lock:
            self._pixels, self._unused_block, self._byte_count = {}, np.empty(0, np.uint8), 0
