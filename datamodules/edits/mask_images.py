"""Reading object masks from an image file."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image, ImageOps

from datamodules.edits.base import Masks
from datamodules.errors import InputError, format_exception
from datamodules.limits import MAX_IMAGE_PIXELS

_FORMATS = ("PNG", "TIFF", "JPEG", "BMP", "GIF", "WEBP", "PPM")
_MAX_OBJECTS = 255
_MID_GRAY = 128


def read_masks(path: Path) -> Masks:
    """Read (n_objects, height, width) masks. Black and transparent pixels are background.

    Each other value is an object. In a binary image, each connected component is an object.
    """
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)
            labels = _convert_to_labels(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the mask {path}: {format_exception(error)}.") from error
    values = np.unique(labels[labels != 0])
    if len(values) == 1:
        components, component_count = scipy.ndimage.label(labels, np.ones((3, 3)))
        if component_count <= _MAX_OBJECTS:
            labels, values = components, np.arange(1, component_count + 1)
    if len(values) > _MAX_OBJECTS:
        raise InputError(
            f"{path} is not a mask: it has {len(values)} distinct values, and the limit is "
            f"{_MAX_OBJECTS}. Save a PNG with a black background and one value per object."
        )
    return np.asarray(labels == values[:, None, None])


def _convert_to_labels(image: Image.Image) -> NDArray[Any]:
    """Return a (height, width) label array in which 0 is the background."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)
    red, green, blue, alpha = np.asarray(image.convert("RGBA"), np.int32).transpose(2, 0, 1)
    if alpha.min() < _MID_GRAY:
        return np.asarray(alpha >= _MID_GRAY)
    if not (np.array_equal(red, green) and np.array_equal(red, blue)):
        return np.asarray(red << 16 | green << 8 | blue)
    return np.asarray(red >= _MID_GRAY if _has_soft_edges(red) else red)


def _has_soft_edges(gray: NDArray[Any]) -> bool:
    """Return whether intermediate values come from smoothing or JPEG, not from uniform areas."""
    values = gray[:-1, :-1]
    is_intermediate = (values > 0) & (values < gray.max())
    is_flat = (values == gray[1:, :-1]) & (values == gray[:-1, 1:])
    is_mostly_uneven = 2 * is_flat[is_intermediate].sum() < is_intermediate.sum()
    return bool(gray.max() >= _MID_GRAY and is_mostly_uneven)
