"""Detection of the uniform bars that pad a scene to a screen's size."""

import torch
from torch import Tensor

from numerics.maps import ImageSize

# The row and column slices of a rectangular region.
Box = tuple[slice, slice]
# The JPEG noise on a uniform bar, in gray levels.
_TOLERANCE = 6
# JPEG ringing extends up to one block into a bar, which then appears thinner.
_RINGING_PX = 16
_MAX_OUTLIER_FRACTION = 0.01
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def create_full_box(size: ImageSize) -> Box:
    """Return the box that covers a whole image of (height, width)."""
    return slice(0, size[0]), slice(0, size[1])


def find_content_box(pixels: Tensor) -> Box:
    """Find the region between the padding bars of (height, width, 3) uint8 pixels.

    Bars have one gray level and a straight edge. They are equally wide on opposite sides, or black
    and only at the bottom or right. A clear sky or an object's uniform background is not a bar.
    """
    height, width, _ = pixels.shape
    full_box = create_full_box((height, width))
    bar_color = pixels[-1, -1].float()
    if bar_color.max() - bar_color.min() > _TOLERANCE:
        return full_box
    # Compare luma only: JPEG spreads chroma further.
    distance = (pixels.float() @ torch.tensor(_LUMA_WEIGHTS)).sub_(bar_color.mean()).abs_()
    is_content = (distance > _TOLERANCE).float()
    indices = [(is_content.mean(axis) > _MAX_OUTLIER_FRACTION).nonzero()[:, 0] for axis in (1, 0)]
    if not all(map(len, indices)):
        return full_box
    y_span, x_span = (slice(int(lines[0]), int(lines[-1]) + 1) for lines in indices)
    is_black = bool(bar_color.max() <= _TOLERANCE)
    rows = _trim_bars(distance[:, x_span], y_span, is_black)
    columns = _trim_bars(distance[y_span].T, x_span, is_black)
    if y_span.start > 0 and x_span.start > 0 and y_span.stop < height and x_span.stop < width:
        # A background on all four sides is padding only if the content is a rectangle.
        corners = distance[rows, columns][[0, 0, -1, -1], [0, -1, 0, -1]]
        if rows == full_box[0] or columns == full_box[1] or (corners <= _TOLERANCE).sum() > 2:
            return full_box
    return rows, columns


def _trim_bars(distance: Tensor, span: slice, is_black: bool) -> slice:
    """Refine `span` along axis 0, given each pixel's luma `distance` from the bars' color."""
    length = len(distance)
    margin_before, margin_after = span.start, length - span.stop
    is_centered = margin_before > 0 and abs(margin_before - margin_after) <= _RINGING_PX
    if margin_after == 0 or not (is_centered or (is_black and margin_before == 0)):
        return slice(0, length)
    bar_before = _find_edge(distance, margin_before) if margin_before else 0
    bar_after = _find_edge(distance.flip(0), margin_after)
    if bar_before is None or bar_after is None or bar_before >= length - bar_after:
        return slice(0, length)
    return slice(bar_before, length - bar_after)


def _find_edge(distance: Tensor, start: int) -> int | None:
    """Return the index of a straight edge within `_RINGING_PX` lines from `start`, or None."""
    lines = distance[start - 1 : start + _RINGING_PX]
    index = start + int(lines.mean(1).diff().argmax())
    return index if distance[index].median() > _TOLERANCE else None
