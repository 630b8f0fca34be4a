"""Converts an `images` argument, in any supported form, to stimuli."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from datamodules.errors import InputError
from datamodules.feature_arrays import FeatureRow, convert_bands
from datamodules.images import Stimulus, attach_bands, create_feature_only_stimuli
from datamodules.io.image_files import find_images, open_images, open_stimuli

SingleImage = str | os.PathLike[str] | Image.Image | NDArray[Any] | Tensor | Stimulus
Images = SingleImage | Sequence[SingleImage]


def load_stimuli(
    images: Images | None, features: Mapping[str, ArrayLike] | None = None
) -> list[Stimulus]:
    """Load and validate images in any supported form, in the given order.

    Args:
        images: A directory (in the order of its sorted file names), a uint8 array or tensor of
            shape (n, height, width, 3), or one or several paths, PIL images, (height, width, 3)
            arrays or stimuli. A path is its own name, and an image in memory is named by its
            index. None gives stimuli without pixels.
        features: Arrays by band name, each with a row per image.
    """
    if images is None:
        if not (bands := convert_bands({} if features is None else features)):
            raise InputError("Both `images` and `features` are missing. Pass at least one.")
        rows = range(len(next(iter(bands.values()))))
        return create_feature_only_stimuli({str(row): FeatureRow(bands, row) for row in rows})
    if is_image_directory(images):
        stimuli = open_stimuli(find_images(Path(str(images))))
    else:
        sources = _list_images(images)
        names = [
            os.fspath(source) if isinstance(source, str | os.PathLike) else str(index)
            for index, source in enumerate(sources)
        ]
        stimuli = open_images(names, sources)
    if features is None:
        return stimuli
    return attach_bands(stimuli, convert_bands(features, [stimulus.name for stimulus in stimuli]))


def is_image_directory(images: object) -> bool:
    """Whether `images` is a single path that is not a file, so that it must be a directory."""
    return isinstance(images, str | os.PathLike) and not Path(images).is_file()


def _list_images(images: Any) -> list[Any]:
    """Split `images` into single images, and validate the pixel arrays among them."""
    if isinstance(images, Tensor) or (isinstance(images, np.ndarray) and images.ndim > 1):
        pixels = _convert_pixels(images, "`images`", (3, 4))
        sources = [pixels] if pixels.ndim == 3 else list(pixels)
    elif isinstance(images, str | bytes | Mapping) or not isinstance(images, Iterable):
        sources = [images]
    else:
        sources = list(images)
    if not sources:
        raise InputError("`images` is empty. Pass at least one image.")
    for index, source in enumerate(sources):
        if isinstance(source, np.ndarray | Tensor):
            sources[index] = _convert_pixels(source, f"`images[{index}]`", (3,))
        elif not isinstance(source, str | os.PathLike | Image.Image | Stimulus):
            raise InputError(
                "`images` must be a directory, paths, PIL images or uint8 arrays, but image "
                f"{index} is a {type(source).__name__}."
            )
    return sources


def _convert_pixels(
    values: NDArray[Any] | Tensor, description: str, allowed_ndims: tuple[int, ...]
) -> NDArray[np.uint8]:
    """Check the shape and dtype of a pixel array, and return it as a NumPy array."""
    shape, dtype = tuple(values.shape), str(values.dtype).removeprefix("torch.")
    if len(shape) not in allowed_ndims or shape[-1] != 3 or 0 in shape[-3:]:
        expected = "(n, height, width, 3)" if 4 in allowed_ndims else "(height, width, 3)"
        hint = "For grayscale or RGBA, pass PIL images."
        if len(shape) in allowed_ndims and shape[-3] == 3:
            hint = "If it is channels-first, use `np.moveaxis(images, -3, -1)`."
        raise InputError(f"{description} has shape {shape}, but must be {expected}. {hint}")
    if dtype != "uint8":
        raise InputError(
            f"{description} has dtype {dtype}, but must be uint8. Undo any normalization, scale "
            "the values to 0-255, round them, and convert them to uint8."
        )
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
