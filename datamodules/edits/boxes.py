"""Bounding boxes of masks and faces, and size-matched control boxes."""

from collections.abc import Sequence
from itertools import combinations
from math import ceil, dist, floor, hypot, prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from datamodules.edits.base import Masks

FACE_KEYPOINTS = ("nose", "left_eye", "right_eye", "left_ear", "right_ear")
# Approximate (lateral, vertical, forward) positions of FACE_KEYPOINTS on an adult head.
_KEYPOINT_POSITIONS_MM = ((0, -38, 30), (32, 0, 0), (-32, 0, 0), (75, -15, -75), (-75, -15, -75))
# Semi-axes of the ellipse that a face box encloses: the head, plus a margin for keypoint error.
_FACE_SEMI_AXES_MM = (105.0, 125.0)
_COCO_VISIBLE = 2
_MAX_CANDIDATES_PER_AXIS = 128
# Eccentricities count as equal within this fraction of the image's shorter side.
_ECCENTRICITY_TOLERANCE = 0.05
_MAX_CONTROL_ATTEMPTS = 5


class Box(NamedTuple):
    """A rectangle of pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_]) -> Self:
        """Return the bounding box of a non-empty (height, width) mask."""
        columns, rows = (np.flatnonzero(mask.any(axis)).tolist() for axis in (0, 1))
        return cls(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)

    @classmethod
    def from_xywh(cls, x: float, y: float, width: float, height: float) -> Self:
        """Return the box of all pixels that a rectangle with fractional coordinates overlaps."""
        if min(width, height) <= 0:
            return cls(0, 0, 0, 0)
        return cls(floor(x), floor(y), ceil(x + width), ceil(y + height))

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width)."""
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices. Valid only for a box inside the image."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def add_margin(self, margin_px: int) -> "Box":
        """Return the box extended by `margin_px` on every side."""
        left, top, right, bottom = self
        return Box(left - margin_px, top - margin_px, right + margin_px, bottom + margin_px)

    def clip_to_shape(self, shape: Sequence[int]) -> "Box":
        """Return the intersection with an image of `shape` (height, width)."""
        return Box(*np.clip(self, 0, [shape[1], shape[0]] * 2).tolist())


def rasterize_boxes(boxes: Sequence[Box], shape: Sequence[int]) -> Masks:
    """Return (len(boxes), height, width) masks of filled rectangles."""
    masks = np.zeros((len(boxes), *shape), bool)
    for mask, box in zip(masks, boxes, strict=True):
        mask[box.clip_to_shape(shape).slices] = True
    return masks


def estimate_face_box(keypoints: NDArray[Any]) -> Box | None:
    """Estimate the box of a whole face from the (5, 3) x, y and visibility of `FACE_KEYPOINTS`.

    Returns None if fewer than two keypoints are labeled, or neither the nose nor an eye is visible.
    """
    points, labeled = keypoints[:, :2], np.flatnonzero(keypoints[:, 2] > 0)
    if len(labeled) < 2 or not (keypoints[:3, 2] == _COCO_VISIBLE).any():
        return None
    # Head rotation only foreshortens distances, so the least foreshortened pair gives the scale.
    px_per_mm = max(
        dist(points[a], points[b]) / dist(_KEYPOINT_POSITIONS_MM[a], _KEYPOINT_POSITIONS_MM[b])
        for a, b in combinations(labeled, 2)
    )
    half_width, half_height = minor, major = _FACE_SEMI_AXES_MM
    if {1, 2} <= set(labeled) and (eye_distance_px := dist(points[1], points[2])):
        cos, sin = (points[1] - points[2]) / eye_distance_px
        half_width, half_height = hypot(minor * cos, major * sin), hypot(minor * sin, major * cos)
    half_size = px_per_mm * np.array([half_width, half_height])
    center = (points[labeled].min(0) + points[labeled].max(0)) / 2
    return Box.from_xywh(*(center - half_size), *(2 * half_size))


def sample_control_boxes(
    boxes: Sequence[Box], shape: Sequence[int], margin_px: int, rng: np.random.Generator
) -> list[Box] | None:
    """Sample a box of the same size for each of `boxes`; return None if they do not fit.

    The controls overlap neither `boxes` nor each other, even with a frame of `margin_px` around
    every box. Each matches its original's eccentricity in the image of `shape` (height, width) as
    closely as possible, because early visual cortex responds most to the center.
    """
    largest_first = sorted(boxes, key=lambda box: -prod(box.shape))
    for _ in range(_MAX_CONTROL_ATTEMPTS):
        occupied = list(boxes)
        for box in largest_first:
            if (control := _sample_control_box(box, occupied, shape, margin_px, rng)) is None:
                break
            occupied.append(control)
        else:
            return occupied[len(boxes) :]
    return None


def _sample_control_box(
    box: Box, occupied: list[Box], shape: Sequence[int], margin_px: int, rng: np.random.Generator
) -> Box | None:
    height, width = box.shape
    max_top, max_left = shape[0] - height, shape[1] - width
    tops, lefts = (
        np.unique(np.linspace(0, limit, _MAX_CANDIDATES_PER_AXIS).round().astype(int))
        for limit in (max_top, max_left)
    )
    top, left = (grid.ravel() for grid in np.meshgrid(tops, lefts, indexing="ij"))
    for obstacle in (other.add_margin(2 * margin_px) for other in occupied):
        is_beside = (left >= obstacle.right) | (left + width <= obstacle.left)
        is_free = is_beside | (top >= obstacle.bottom) | (top + height <= obstacle.top)
        top, left = top[is_free], left[is_free]
    if not len(top):
        return None
    eccentricity = np.hypot(top - max_top / 2, left - max_left / 2)
    cost = abs(eccentricity - dist((box.top, box.left), (max_top / 2, max_left / 2)))
    # The image border would push the frame inward and shorten it.
    cost += max(shape) * (np.min([top, left, max_top - top, max_left - left], 0) < margin_px)
    index = rng.choice(np.flatnonzero(cost <= cost.min() + _ECCENTRICITY_TOLERANCE * min(shape)))
    return Box.from_xywh(left[index], top[index], width, height)
