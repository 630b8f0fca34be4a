"""The disk cache of what decoding a valid image file revealed, by the file's digest."""

import hashlib
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from datamodules.images import DECODER_VERSION
from datamodules.io.feature_cache import FeatureCache

# Increment it with any new check of image files: a file that has a record is not checked again.
_RECORD_VERSION = 1
_VERSIONS = f"image_record:{_RECORD_VERSION}:{DECODER_VERSION}"
IMAGE_RECORD_CACHE_KEY = hashlib.sha256(_VERSIONS.encode()).hexdigest()[:32]
_REFRESH_INTERVAL_S = 0.25
_ROW = struct.Struct("<32sII")


class ImageRecord(NamedTuple):
    """The result of decoding an image.

    Attributes:
        pixel_digest: See `Stimulus.pixel_digest`.
        is_high_bit_depth: Whether it has more than 8 bits per sample.
        ambiguous_peak: The maximum sample if the image may have an undeclared bit depth, else 0.
    """

    pixel_digest: str
    is_high_bit_depth: bool = False
    ambiguous_peak: int = 0


class ImageRecordCache:
    """Stores each record in the feature cache, as a row of bytes."""

    def __init__(self) -> None:
        self._cache = FeatureCache(IMAGE_RECORD_CACHE_KEY)
        self._refresh_time_s = time.monotonic()

    def __contains__(self, digest: object) -> bool:
        """Whether there is a record, also among those that other ranks have written meanwhile."""
        is_stale = time.monotonic() > self._refresh_time_s + _REFRESH_INTERVAL_S
        if is_stale and str(digest) not in self._cache:
            self._refresh_time_s = time.monotonic()
            self._cache.refresh_index()
        return str(digest) in self._cache

    def read_records(self, digests: Sequence[str]) -> dict[str, ImageRecord]:
        """Return the records of `digests`, without those that are missing or corrupt."""
        if not all(digest in self._cache for digest in digests):  # A worker has a newer index.
            self._cache.refresh_index()
        rows = torch.zeros(len(digests), _ROW.size, dtype=torch.uint8)
        missing_rows = set(self._cache.read_into(digests, rows))
        fields = enumerate(_ROW.iter_unpack(rows.numpy().tobytes()))
        return {
            digests[row]: ImageRecord(pixel_digest.hex(), bool(is_high_bit_depth), peak)
            for row, (pixel_digest, is_high_bit_depth, peak) in fields
            if row not in missing_rows
        }

    def write_records(self, records: Mapping[str, ImageRecord]) -> None:
        """Store `records` by file digest. A full or read-only cache only slows the next run."""
        rows = [_ROW.pack(bytes.fromhex(digest), *other) for digest, *other in records.values()]
        if rows:
            values = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8)
            with suppress(OSError):
                self._cache.write(list(records), values.view(len(rows), _ROW.size))
