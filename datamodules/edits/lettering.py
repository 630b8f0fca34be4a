"""Drawing a word into an image, and a scrambled control with the same pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from datamodules.edits.base import Pixels, check_fraction
from datamodules.edits.boxes import Box
from datamodules.errors import InputError, format_truncated_list

# Abstract words, whose meaning should not drive face-, body- or scene-selective areas.
_DEFAULT_WORDS = (
    "ABOUT AFTER AGAIN BEGIN CAUSE EARLY EVERY EXACT MAYBE NEVER OFTEN OTHER QUITE SINCE THINK "
    "THOSE TRUTH UNTIL USUAL VALUE WHICH WHILE WORTH WOULD"
)
_MAX_WIDTH_FRACTION = 0.8
_MIN_FONT_PX = 4
# With this many tile rows per word, scrambling preserves strokes but not letters.
_TILE_ROW_COUNT = 5
_NONCHARACTER = "\uffff"


@dataclass(frozen=True)
class Lettering:
    """White words with a black outline, which are legible on any background.

    Args:
        words: One is sampled for each image. Defaults to 24 abstract English words.
        size: The font size, as a fraction of the image's shorter side.
        font: A TrueType or OpenType file, for characters that Pillow's default font lacks.
    """

    words: list[str] | None = None
    size: float = 0.18
    font: Path | None = None

    @property
    def candidate_words(self) -> list[str]:
        """`words`, or the default words."""
        return self.words or _DEFAULT_WORDS.split()

    def validate_settings(self) -> None:
        """Raise `InputError` for an invalid size, a blank word, or a font that lacks a glyph."""
        check_fraction("lettering", "size", self.size)
        if self.words is not None and not (self.words and all(map(str.strip, self.words))):
            raise InputError(f"`lettering.words` must list non-blank words, but is {self.words}.")
        try:
            font = self._load_font(24)
        except OSError as error:
            raise InputError(f"Cannot read the font {self.font}. Use a .ttf or .otf.") from error
        fallback_glyph = bytes(font.getmask(_NONCHARACTER))
        letters = sorted(set("".join("".join(self.candidate_words).split())))
        if missing := [char for char in letters if bytes(font.getmask(char)) == fallback_glyph]:
            raise InputError(
                f"The font lacks {format_truncated_list(missing)}. Set `lettering.font` to another."
            )

    def draw_word(self, image: Pixels, rng: np.random.Generator) -> tuple[Pixels, Pixels, Box]:
        """Return the image with a random word, the image with that word scrambled, and its box."""
        words, shape = self.candidate_words, image.shape[:2]
        text = self._render_word(words[rng.integers(len(words))], shape)
        # The offset is in the central half of its possible range.
        top, left = (np.subtract(shape, text.shape[:2]) * rng.uniform(0.25, 0.75, 2)).round()
        box = Box.from_xywh(left, top, text.shape[1], text.shape[0])
        scrambled = _shuffle_tiles(text, rng)
        return _paste_layer(image, text, box), _paste_layer(image, scrambled, box), box

    def _load_font(self, size_px: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
        size_px = max(_MIN_FONT_PX, round(size_px))
        font = self.font
        return ImageFont.truetype(font, size_px) if font else ImageFont.load_default(size_px)

    def _render_word(self, word: str, shape: Sequence[int]) -> Pixels:
        """Return an RGBA layer that fits into `shape`, padded to whole tiles where possible."""
        size_px = self.size * min(shape)
        size_px *= min(1, _MAX_WIDTH_FRACTION * shape[1] / self._load_font(size_px).getlength(word))
        font, outline_px = self._load_font(size_px), max(1, round(size_px / 20))
        left, top, right, bottom = map(int, font.getbbox(word, stroke_width=outline_px))
        tile_px = ceil((bottom - top) / _TILE_ROW_COUNT)
        width, height = (ceil(side / tile_px) * tile_px for side in (right - left, bottom - top))
        layer = Image.new("RGBA", (min(width, shape[1]), min(height, shape[0])))
        draw = ImageDraw.Draw(layer)
        draw.text((-left, -top), word, "white", font, stroke_width=outline_px, stroke_fill="black")
        return np.asarray(layer)


def _shuffle_tiles(layer: Pixels, rng: np.random.Generator) -> Pixels:
    side, scrambled = ceil(len(layer) / _TILE_ROW_COUNT), layer.copy()
    row_count, column_count = len(layer) // side, layer.shape[1] // side
    tiled_area = scrambled[: row_count * side, : column_count * side]
    tiles = tiled_area.reshape(row_count, side, column_count, side, 4).swapaxes(1, 2)
    shuffled = rng.permutation(tiles.reshape(-1, side, side, 4)).reshape(tiles.shape)
    tiled_area[:] = shuffled.swapaxes(1, 2).reshape(tiled_area.shape)
    return scrambled


def _paste_layer(image: Pixels, layer: Pixels, box: Box) -> Pixels:
    background, foreground = Image.fromarray(image), Image.fromarray(layer)
    background.paste(foreground, (box.left, box.top), foreground)
    return np.asarray(background)
