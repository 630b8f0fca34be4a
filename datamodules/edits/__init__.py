"""Image edits, and the annotations that locate the objects to edit."""

from datamodules.edits.base import Edit
from datamodules.edits.drawing import (
    BoundingBox,
    Contours,
    Cover,
    Grayscale,
    InverseOverlay,
    Overlay,
)

__all__ = ["BoundingBox", "Contours", "Cover", "Edit", "Grayscale", "InverseOverlay", "Overlay"]
