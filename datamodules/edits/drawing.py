"""The built-in edits. Piskovskyi et al. 2024 name five of them, but specify no parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image, ImageColor

from datamodules.edits.base import Edit, Masks, Pixels, SearchRanges, check_fraction
from datamodules.edits.boxes import Box
from datamodules.errors import InputError

_SEARCH_COLORS = ("red", "yellow", "lime", "cyan", "blue", "magenta", "white", "gray", "black")


@dataclass(kw_only=True)
class Paint(Edit):
    """Blends a color into the pixels that `select_pixels` returns."""

    colour: str = "red"
    opacity: float = 1.0
    name: str | None = None
    search: ClassVar[SearchRanges] = {"colour": _SEARCH_COLORS, "opacity": (0.0, 1.0)}

    def __post_init__(self) -> None:
        check_fraction(self.label, "opacity", self.opacity)
        try:
            self._rgb = ImageColor.getrgb(str(self.colour))[:3]
        except ValueError as error:
            raise InputError(
                f"The colour of '{self.label}' is '{self.colour}'. Use a color name such as red, "
                "or a hex code such as '#ff8800'."
            ) from error

    def select_pixels(self, masks: Masks) -> NDArray[np.bool_]:
        """Return the (height, width) mask to paint; by default the union of the objects."""
        return np.asarray(masks.any(0))

    def __call__(self, image: Pixels, masks: Masks) -> Pixels:
        """Return the painted image."""
        color = Image.new("RGB", image.shape[1::-1], self._rgb)
        return _blend_images(image, color, self.select_pixels(masks), self.opacity)


@dataclass(kw_only=True)
class Line(Paint):
    """Paints a line whose `width` is a fraction of the image's shorter side."""

    width: float = 0.01
    search: ClassVar[SearchRanges] = {**Paint.search, "width": (0.002, 0.05)}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.label, "width", self.width)

    def compute_width_px(self, shape: Sequence[int]) -> int:
        """Return the line width in an image of `shape`: at least 1 px, unless `width` is 0."""
        return max(int(self.width > 0), round(self.width * min(shape)))


@dataclass(kw_only=True)
class BoundingBox(Line):
    """Draws a frame around each object."""

    def select_pixels(self, masks: Masks) -> NDArray[np.bool_]:
        """Return the frames, which lie outside the bounding boxes except at the image border."""
        shape = masks.shape[1:]
        selected, width_px = np.zeros(shape, bool), self.compute_width_px(shape)
        for mask in masks if width_px else ():
            box = selected[Box.from_mask(mask).add_margin(width_px).clip_to_shape(shape).slices]
            box[:width_px] = box[-width_px:] = box[:, :width_px] = box[:, -width_px:] = True
        return selected


@dataclass(kw_only=True)
class Contours(Line):
    """Draws a line along each object's boundary."""

    def select_pixels(self, masks: Masks) -> NDArray[np.bool_]:
        """Return the lines, which are centered on the boundaries."""
        shape = masks.shape[1:]
        selected, width_px = np.zeros(shape, bool), self.compute_width_px(shape)
        for mask in masks:
            crop = Box.from_mask(mask).add_margin(width_px).clip_to_shape(shape).slices
            outer = _dilate_mask(mask[crop], width_px // 2)
            selected[crop] |= outer & _dilate_mask(~mask[crop], width_px - width_px // 2)
        return selected


@dataclass(kw_only=True)
class Overlay(Paint):
    """Tints the objects."""

    opacity: float = 0.4


@dataclass(kw_only=True)
class InverseOverlay(Paint):
    """Tints the background."""

    colour: str = "black"
    opacity: float = 0.6

    def select_pixels(self, masks: Masks) -> NDArray[np.bool_]:
        """Return the pixels outside all objects."""
        return ~super().select_pixels(masks)


@dataclass(kw_only=True)
class Cover(Paint):
    """Occludes the objects with uniform gray."""

    colour: str = "gray"


@dataclass(kw_only=True)
class Grayscale(Edit):
    """Desaturates the area `where` by the fraction `strength`."""

    strength: float = 1.0
    where: Literal["background", "objects", "everywhere"] = "background"
    name: str | None = None
    search: ClassVar[SearchRanges] = {"strength": (0.0, 1.0)}

    def __post_init__(self) -> None:
        check_fraction(self.label, "strength", self.strength)
        if self.where not in ("background", "objects", "everywhere"):
            raise InputError(
                f"'{self.label}' has where={self.where!r}. Use background, objects or everywhere."
            )
        self.needs_objects = self.where != "everywhere"

    def __call__(self, image: Pixels, masks: Masks) -> Pixels:
        """Return the desaturated image."""
        gray = Image.fromarray(image).convert("L").convert("RGB")
        selected = np.where(masks.any(0), self.where != "background", self.where != "objects")
        return _blend_images(image, gray, selected, self.strength)


def _blend_images(image: Pixels, layer: Image.Image, mask: NDArray[Any], opacity: float) -> Pixels:
    alpha = Image.fromarray(mask * np.uint8(round(255 * opacity)))
    return np.asarray(Image.composite(layer, Image.fromarray(image), alpha))


def _dilate_mask(mask: NDArray[np.bool_], radius_px: int) -> NDArray[np.bool_]:
    """Dilate with an octagon, which approximates a disk: a square followed by a diamond."""
    mask = scipy.ndimage.maximum_filter(mask, radius_px // 2 * 2 + 1)
    iterations = (radius_px + 1) // 2
    return scipy.ndimage.binary_dilation(mask, iterations=iterations) if iterations else mask
