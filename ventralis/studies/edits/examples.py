"""A contact sheet of the first images and their edits, for checking where the edits were made."""

import io
from collections.abc import Sequence

from PIL import Image, ImageOps

from datamodules.edits.base import Pixels

EXAMPLES_FILE = "examples.png"
_TILE_SIZE_PX, _GAP_PX = (240, 180), 4


def render_contact_sheet(rows: Sequence[Sequence[Pixels | None]]) -> bytes:
    """Return a PNG of a grid of equally sized tiles. None leaves a tile blank."""
    width, height = (side + _GAP_PX for side in _TILE_SIZE_PX)
    sheet = Image.new("RGB", (width * len(rows[0]), height * len(rows)), "white")
    for row, images in enumerate(rows):
        for column, pixels in enumerate(images):
            if pixels is not None:
                tile = ImageOps.pad(Image.fromarray(pixels), _TILE_SIZE_PX, color="white")
                sheet.paste(tile, (column * width + _GAP_PX // 2, row * height))
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
