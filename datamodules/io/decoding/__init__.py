"""Decodes images to the 8-bit sRGB pixels that a color-managed viewer displays."""

import io

from PIL import Image, ImageFile, ImageOps

from datamodules.io.decoding import bit_depth
from datamodules.io.decoding.profiles import apply_profile

# Stimuli with transparency are usually presented on mid-gray.
_BACKGROUND_RGBA = (128, 128, 128, 255)


def decode_image(content: bytes, min_side_px: int, use_profile: bool = True) -> Image.Image:
    """Decode a file's bytes to an upright, opaque RGB image.

    A JPEG may be downscaled to `min_side_px`, which is much faster. `use_profile` is False for
    files whose values are data and not colors.
    """
    file = bit_depth.open_image(content)
    if not bit_depth.is_high_bit_depth(file):
        file.draft(None, (min_side_px, min_side_px))
        return decode_8bit_image(file, use_profile)
    profile = file.info.get("icc_profile") if use_profile else None
    return convert_to_srgb(bit_depth.read_high_bit_depth_image(content).to_image(), profile)


def decode_8bit_image(file: ImageFile.ImageFile, use_profile: bool = True) -> Image.Image:
    """Decode an opened file for which `is_high_bit_depth` is false, like `decode_image`."""
    profile = file.info.get("icc_profile") if use_profile else None
    ImageOps.exif_transpose(file, in_place=True)
    return convert_to_srgb(file, profile)


def convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply the ICC `profile` to an 8-bit image, and composite it on mid-gray."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile:
        image = apply_profile(image, profile)
    if alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, _BACKGROUND_RGBA), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def encode_high_bit_depth(image: Image.Image) -> bytes | None:
    """Return file bytes for `decode_image` if `image` has over 8 bits per sample, else None."""
    # Loading truncates 16-bit color to 8 bits, so read the file while it is still open.
    if (
        isinstance(image, ImageFile.ImageFile)
        and image.format in bit_depth.FORMATS
        and image.tile
        and image.fp
        and bit_depth.is_high_bit_depth(image)
    ):
        image.fp.seek(0)
        return image.fp.read()
    if not image.mode.startswith(("I", "F")):
        return None
    buffer = io.BytesIO()
    file_format = "PNG" if image.mode in ("I;16", "I;16B") else "TIFF"
    ImageOps.exif_transpose(image).save(buffer, file_format)
    return buffer.getvalue()
