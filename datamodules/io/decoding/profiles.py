"""Converts images from their embedded ICC profile to sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from datamodules.errors import format_exception

_MODE_BY_COLOR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# In 8-bit levels. Vendors' sRGB profiles differ by rounding, and some by a plain gamma of 2.2.
_SRGB_TOLERANCE, _NAMED_SRGB_TOLERANCE = 2, 10


def apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert `image` to sRGB. Returns the same object if `profile` does not change it."""
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    transform = build_transform(profile)
    # Viewers ignore a profile of another color space, which remains after a mode conversion.
    if transform is None or transform.input_mode != mode:
        return image
    if mode == "L":
        ramp = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
        return image.convert("L").point(ramp.getchannel("G").tobytes())
    return transform.apply(image.convert("RGBA" if image.mode == "P" else mode).convert(mode))


@lru_cache(maxsize=32)
def build_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Build the transform to sRGB. Returns None for sRGB, whose pixels must not change."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (mode := _MODE_BY_COLOR_SPACE.get(source.profile.xcolor_space.strip())) is None:
            return None
        # Threads share the transform. Optimizing a grayscale transform would cause banding.
        flags = ImageCms.Flags.NOCACHE | (ImageCms.Flags.NOOPTIMIZE if mode == "L" else 0)
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags(flags))
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError(
            f"its ICC profile is invalid: {format_exception(error)}; save it as sRGB or without "
            "a profile"
        ) from error
    if mode == "CMYK":
        return transform
    colors = np.array([list(product(range(0, 256, 15), repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    is_named_srgb = "srgb" in (source.profile.profile_description or "").lower()
    tolerance = _NAMED_SRGB_TOLERANCE if is_named_srgb else _SRGB_TOLERANCE
    return None if np.abs(difference).max() <= tolerance else transform
