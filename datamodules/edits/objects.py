"""The annotated objects of an image, independent of the annotation format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.edits.base import Masks
from datamodules.edits.boxes import Box, rasterize_boxes
from datamodules.edits.mask_images import read_masks
from datamodules.extras import import_extra

Shape = tuple[int, int]  # (height, width)
Segmentation = list[list[float]] | dict[str, Any]  # COCO polygons, or a run-length encoding
# Relative tolerance for the aspect ratio, because NSD rounded its crops to whole pixels.
_CROP_TOLERANCE = 0.02


@dataclass(frozen=True)
class AnnotatedObject:
    """One object in an image. Without `segmentation`, it fills `box`."""

    category: str  # Empty if the annotation has none
    box: Box
    segmentation: Segmentation | None = None
    keypoints: NDArray[np.float64] | None = None  # (5, 3) x, y and visibility of FACE_KEYPOINTS

    def render_mask(self, shape: Shape) -> NDArray[np.bool_]:
        """Return the object's (height, width) mask."""
        if self.segmentation is None:
            return np.asarray(rasterize_boxes([self.box], shape)[0])
        coco_mask = import_extra("pycocotools.mask", "coco")
        encoded = coco_mask.frPyObjects(self.segmentation, *shape)
        merged = coco_mask.merge(encoded) if isinstance(encoded, list) else encoded
        return np.asarray(coco_mask.decode(merged)).view(bool)


@dataclass(frozen=True)
class Annotation:
    """The annotation of the image that the file `source` calls `name`."""

    name: str
    source: Path
    objects: Sequence[AnnotatedObject] | None  # None if `source` is a mask image
    shape: Shape | None = None  # The shape of the annotated image, if `source` states it
    crop: Box | None = None  # The area of the annotated image that NSD resized and presented

    def select_categories(self, categories: Iterable[str]) -> Self:
        """Return a copy with only the objects of `categories`, matched case-insensitively."""
        kept = set(map(str.casefold, categories))
        objects = [item for item in self.objects or () if item.category.casefold() in kept]
        return replace(self, objects=objects)

    def describe_size_mismatch(self, shape: Shape) -> str | None:
        """Return why the annotation cannot belong to an image of `shape`, or None if it can."""
        size = f"is {shape[1]} x {shape[0]} px"
        if self.crop is not None:
            height, width = self.crop.shape
            is_match = abs(width * shape[0] / (height * shape[1]) - 1) <= _CROP_TOLERANCE
            return None if is_match else f"{size} but NSD's crop is {width} x {height}"
        if expected := read_masks(self.source).shape[1:] if self.objects is None else self.shape:
            height, width = expected
            return None if expected == shape else f"{size} but was annotated at {width} x {height}"
        for left, top, right, bottom in (instance.box for instance in self.objects or ()):
            if not (0 <= left + right <= 2 * shape[1] and 0 <= top + bottom <= 2 * shape[0]):
                return f"{size} but has a box from ({left}, {top}) to ({right}, {bottom})"
        return None

    def render_masks(self, shape: Shape) -> Masks:
        """Return (n_objects, height, width) masks, omitting objects outside the image."""
        if self.objects is None:
            return read_masks(self.source)
        masks = [instance.render_mask(self.shape or shape) for instance in self.objects]
        if self.crop is not None:
            crops = (Image.fromarray(mask[self.crop.slices]) for mask in masks)
            resized = (crop.resize(shape[::-1], Image.Resampling.NEAREST) for crop in crops)
            masks = list(map(np.asarray, resized))
        return np.array([mask for mask in masks if mask.any()], bool).reshape(-1, *shape)
