"""Hashes, validates and decodes one image file, from a single read."""

import hashlib
import io
import os
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from datamodules.images import hash_pixels, is_jpeg_downscaled
from datamodules.io.decoding import bit_depth, convert_to_srgb, decode_8bit_image
from datamodules.io.decoding.profiles import build_transform
from datamodules.io.image_records import ImageRecord
from datamodules.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, format_byte_count
from datamodules.pixel_store import MAX_STORED_IMAGE_BYTES

# Files with these suffixes are also listed, so that they are read or rejected, never ignored.
RARE_SUFFIXES = (".jfif", ".jpe", ".pbm", ".pnm", ".heic", ".heif", ".avif", ".jp2", ".jxl")
_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE_BYTES = 8
# The input size of most networks
_COMMON_SIZE_PX = 224


class InspectedFile(NamedTuple):
    """A valid image file.

    Attributes:
        digest: SHA-256 of its bytes.
        is_jpeg: Whether it can be decoded at a smaller size.
        is_cached: Whether the cache has its record, so that it was only hashed.
        record: None unless it was decoded.
        pixels: (height, width, 3) if it was decoded and is small enough to store.
    """

    digest: str
    is_jpeg: bool
    is_cached: bool = False
    record: ImageRecord | None = None
    pixels: NDArray[np.uint8] | None = None


def inspect_file(
    path: Path, cached_digests: Container[str] = (), needs_pixels: bool = True
) -> InspectedFile:
    """Hash a file. Unless its digest is cached, validate it, by decoding it if `needs_pixels`."""
    content = _read_file(path)
    digest, is_jpeg = hashlib.sha256(content).hexdigest(), content.startswith(_JPEG_SIGNATURE)
    if digest in cached_digests:
        return InspectedFile(digest, is_jpeg, is_cached=True)
    try:
        image = bit_depth.open_image(content)
    except UnidentifiedImageError as error:
        # Pillow does not support every TIFF variant, such as 16-bit gray with alpha.
        is_rare = path.suffix.lower() in RARE_SUFFIXES or content.startswith((b"II*", b"MM\0*"))
        raise ValueError("convert it to PNG" if is_rare else "not an image") from error
    check_header(image)
    is_high_bit_depth, peak = bit_depth.is_high_bit_depth(image), None
    if is_high_bit_depth:
        samples = bit_depth.read_high_bit_depth_image(content)
        peak = samples.find_ambiguous_peak()
        decoded = convert_to_srgb(samples.to_image(), image.info.get("icc_profile"))
    else:
        if image.format == "PNG":
            _verify_png_checksums(content)
        # Networks get a large JPEG from a downscaled decode, and only a fit needs its pixel digest.
        if not needs_pixels or (is_jpeg and is_jpeg_downscaled(image.size, _COMMON_SIZE_PX)):
            if image.format != "PNG":
                image.draft("L", (1, 1))
                image.load()
            return InspectedFile(digest, is_jpeg)
        decoded = decode_8bit_image(image)
    pixels = np.asarray(decoded)
    record = ImageRecord(hash_pixels(pixels), is_high_bit_depth, peak or 0)
    is_returned = pixels.size <= MAX_STORED_IMAGE_BYTES
    return InspectedFile(digest, is_jpeg, record=record, pixels=pixels if is_returned else None)


def check_header(image: Image.Image) -> None:
    """Raise `ValueError` for an unsupported size, frame count or ICC profile."""
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
        raise ValueError(f"empty, or over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    # A camera's JPEG (format MPO) may contain a preview as a second frame.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ValueError("it has several frames; extract the frame that was presented")
    if profile := image.info.get("icc_profile"):
        build_transform(profile)


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("no such file, or a broken link")
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > MAX_IMAGE_BYTES:
            raise ValueError(f"over the limit of {format_byte_count(MAX_IMAGE_BYTES)}")
        return file.readall()


def _verify_png_checksums(content: bytes) -> None:
    """Check every chunk, which decoding does not. `Image.verify` would invalidate the image."""
    stream = io.BytesIO(content)
    stream.seek(_PNG_SIGNATURE_BYTES)
    PngImagePlugin.ChunkStream(stream).verify()
