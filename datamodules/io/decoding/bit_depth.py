"""Reads images with more than 8 bits per sample, which Pillow would truncate or clip."""

import io
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

# Pillow supports more formats, but decodes some of them by running external programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_UINT16_MAX = 65535
# Bit depths of camera sensors, whose values are often saved in 16 bits without scaling.
_SENSOR_BITS = (10, 12, 14)
_MAX_SAMPLE_VALUE_TAG = 281
_SWAPPED_NATIVE_MODE = ";16B" if sys.byteorder == "little" else ";16L"
# Maps a Pillow raw mode that reads each sample's high byte to the one that reads its low byte.
_LOW_BYTE_RAW_MODES = {";16B": ";16L", ";16L": ";16B", ";16N": _SWAPPED_NATIVE_MODE}


@dataclass(frozen=True)
class HighBitDepthImage:
    """An upright image at its file's bit depth.

    Attributes:
        values: (height, width, n_channels).
        mode: Pillow's 8-bit mode with these channels.
        white_level: The sample value of white, if the file declares it. None means 65,535.
    """

    values: NDArray[Any]
    mode: str
    white_level: float | None

    @property
    def has_alpha(self) -> bool:
        """Whether the last channel is alpha."""
        return self.mode[-1] in "Aa"

    @property
    def colors(self) -> NDArray[Any]:
        """The channels other than alpha."""
        return self.values[..., :-1] if self.has_alpha else self.values

    def to_image(self) -> Image.Image:
        """Round the samples to 8 bits."""
        white = np.full(self.values.shape[-1], self.white_level or _UINT16_MAX)
        if self.has_alpha and self.values[..., -1].max() > white[-1]:
            white[-1] = _UINT16_MAX
        levels = (self.values * (255 / white)).round().astype(np.uint8)
        image = Image.frombytes(self.mode, levels.shape[1::-1], levels.tobytes())
        return image.convert("RGBA") if self.mode == "RGBa" else image

    def find_ambiguous_peak(self) -> int | None:
        """Return the maximum sample if the image may have an undeclared bit depth below 16."""
        peak = int(self.colors.max())
        if self.white_level is not None or (peak >= 2**12 and not is_sensor_limit(peak)):
            return None
        # Multiples of 257 or 256 were scaled up from 8 bits.
        return peak if (self.colors % 257).any() and (self.colors % 256).any() else None


def is_sensor_limit(peak: int) -> bool:
    """Whether `peak` is the white level of a 10-, 12- or 14-bit sensor, to 8-bit precision."""
    return any(255 * 2 ** (bits - 8) <= peak < 2**bits for bits in _SENSOR_BITS)


def open_image(content: bytes) -> ImageFile.ImageFile:
    """Parse a file's header without decoding its pixels."""
    return Image.open(io.BytesIO(content), formats=FORMATS)


def is_high_bit_depth(image: ImageFile.ImageFile) -> bool:
    """Whether an image that is not yet loaded has more than 8 bits per sample."""
    if image.mode.startswith(("I", "F")) or _get_ppm_maxval(image) > 255:
        return True
    raw_mode = repr(image.tile[0].args) if image.tile else ""
    return any(suffix in raw_mode for suffix in _LOW_BYTE_RAW_MODES)


def read_high_bit_depth_image(content: bytes) -> HighBitDepthImage:
    """Decode a file for which `is_high_bit_depth` is true."""
    image, white = open_image(content), None
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    mode, ppm_maxval = image.mode, _get_ppm_maxval(image)
    if mode.startswith(("I", "F")):
        mode, values = "L", _read_upright(image)[..., None]
        if image.mode == "F":
            white = 1.0
        elif tags.get(TiffImagePlugin.BITSPERSAMPLE) == (12,):
            white = 4095
    elif ppm_maxval:
        raster, count = content[image.tile[0].offset :], 3 * image.width * image.height
        if image.tile[0].codec_name == "ppm_plain":
            values = np.array(re.sub(rb"#.*", b"", raster).split()[:count], np.int64)
        else:
            values = np.frombuffer(raster, ">u2", count)
        values = values.reshape(image.height, image.width, 3)
        white = ppm_maxval if ppm_maxval < _UINT16_MAX else None
    elif image.tile[0].args == "LA;16B":
        mode, values = "LA", _read_bytes(content, {"LA;16B": "RGBA"}).view(">u2")
    elif tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and image.tile[0][0] == "libtiff":
        # libtiff returns only the high bytes here, so set the low byte to its midpoint.
        return HighBitDepthImage(_read_upright(image).astype(np.uint16) << 8 | 128, mode, None)
    else:
        mode = "RGBa" if "RGBa" in repr(image.tile[0].args) else mode
        high = _read_bytes(content, {"RGBa": "RGBA"}).astype(np.uint16)
        values = high << 8 | _read_bytes(content, {"RGBa": "RGBA"} | _LOW_BYTE_RAW_MODES)
    if not 0 <= values.min() <= values.max() <= (white or _UINT16_MAX):
        raise ValueError(f"its pixel values are not between 0 and {white or _UINT16_MAX}")
    if (transparent := image.info.get("transparency")) is not None:
        alpha = np.where((values == transparent).all(2), 0, _UINT16_MAX).astype(np.uint16)
        mode, values = f"{mode}A", np.dstack([values, alpha])
    colors = HighBitDepthImage(values, mode, None).colors
    if image.format == "PNG":
        white = _find_png_white_level(content, colors)
    elif white is None:
        limit = int(np.max(tags.get(_MAX_SAMPLE_VALUE_TAG, 0)))
        if limit + 1 in (2**bits for bits in _SENSOR_BITS) and colors.max() <= limit:
            white = limit
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # White is zero
        values = (white or _UINT16_MAX) - values
    return HighBitDepthImage(values, mode, white)


def _get_ppm_maxval(image: ImageFile.ImageFile) -> int:
    """Return the maxval of a PPM file that Pillow would rescale, or 0 for any other image."""
    if image.format != "PPM" or image.mode != "RGB" or image.tile[0].codec_name == "raw":
        return 0
    arguments: Any = image.tile[0].args
    return int(arguments[-1])


def _read_upright(image: Image.Image) -> NDArray[Any]:
    ImageOps.exif_transpose(image, in_place=True)
    return np.array(image)


def _read_bytes(content: bytes, replacements: dict[str, str]) -> NDArray[np.uint8]:
    """Decode to (height, width, n_channels) after applying `replacements` to the raw mode."""

    def replace_mode(arguments: Any) -> Any:
        if not isinstance(arguments, str):
            return (replace_mode(arguments[0]), *arguments[1:])
        return re.sub("|".join(replacements), lambda match: replacements[match[0]], arguments)

    image = open_image(content)
    image.tile = [tile._replace(args=replace_mode(tile.args)) for tile in image.tile]
    return _read_upright(image)


def _find_png_white_level(content: bytes, colors: NDArray[Any]) -> int | None:
    """Return the white level that the sBIT chunk declares. Pillow does not parse that chunk."""
    offset = 8
    while (chunk_type := content[offset + 4 : offset + 8]) not in (b"sBIT", b"IDAT", b""):
        offset += 12 + int.from_bytes(content[offset : offset + 4])
    bits = max(content[offset + 8 :][: colors.shape[2]]) if chunk_type == b"sBIT" else 0
    if not 1 <= bits <= 16:
        return None
    if bits == 16 or colors.max() >= 2**bits:
        return _UINT16_MAX
    # PNG requires scaling to 16 bits, after which the low bits of values this small are near 0.
    return 2**bits - 1 if (colors % 2 ** (16 - bits) > 1).any() else None
