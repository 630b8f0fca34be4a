"""Draws edits.png from a synthetic scene: python -m docs.images.edits."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from datamodules.edits import BoundingBox, Contours, Cover, Grayscale, InverseOverlay, Overlay
from datamodules.edits.base import Masks, Pixels
from datamodules.edits.boxes import estimate_face_box, rasterize_boxes, sample_control_boxes
from datamodules.edits.lettering import Lettering

SIZE = WIDTH, HEIGHT = 640, 480
KEYPOINTS = np.array([(210, 182, 2), (222, 168, 2), (198, 168, 2), (238, 172, 2), (182, 172, 2)])


def draw_scene() -> tuple[Pixels, Masks]:
    """Return a scene with a person and a ball, and the masks of both."""
    scene, person, ball = (
        Image.new("RGB", SIZE, "#9ED2F5"),
        *(Image.new("RGBA", SIZE) for _ in "ab"),
    )
    draw = ImageDraw.Draw(scene)
    draw.ellipse((40, 30, 110, 100), "#FFD84D")
    draw.ellipse((-200, 250, 420, 520), "#7DBE62")
    draw.rectangle((0, 320, WIDTH, HEIGHT), "#5DA74B")
    draw.rectangle((390, 190, 570, 335), "#F2D9A6")
    draw.polygon([(370, 192), (480, 105), (590, 192)], "#B5533C")
    draw.rectangle((415, 255, 457, 335), "#6B4A32")
    draw.rectangle((490, 230, 545, 280), "#4F8FC0")
    draw = ImageDraw.Draw(person)
    draw.line([(188, 425), (200, 315), (220, 315), (234, 425)], "#33415C", 22, "curve")
    draw.line([(145, 305), (182, 225), (238, 225), (285, 290)], "#7A4FB5", 18, "curve")
    draw.rounded_rectangle((175, 208, 245, 325), 14, "#7A4FB5")
    draw.ellipse((180, 132, 240, 190), "#4A2F1B")
    draw.ellipse((184, 146, 236, 212), "#E8B48C")
    for x, y, _ in KEYPOINTS[1:3]:
        draw.circle((x, y), 3.5, "#2B2B2B")
    draw.arc((198, 180, 222, 200), 25, 155, "#8C3B2E", 3)
    draw = ImageDraw.Draw(ball)
    draw.circle((370, 405), 38, "#F59E1B")
    draw.arc((345, 367, 395, 443), 0, 360, "#8A4B08", 3)
    for layer in (person, ball):
        scene.paste(layer, mask=layer)
    return np.asarray(scene), np.array([np.asarray(layer)[..., 3] > 0 for layer in (person, ball)])


def main() -> None:
    """Write the contact sheet next to this file."""
    image, masks = draw_scene()
    shape, rng, frame = (HEIGHT, WIDTH), np.random.default_rng(3), BoundingBox(name="box")
    edits = BoundingBox(), Contours(), Grayscale(), Overlay(), InverseOverlay()
    tiles = [("original", image), *((edit.label, edit(image, masks)) for edit in edits)]
    faces = [box for box in [estimate_face_box(KEYPOINTS)] if box]
    controls = sample_control_boxes(faces, shape, frame.compute_width_px(shape), rng) or []
    for edit in (frame, Cover()):
        for suffix, boxes in (("", faces), ("_control", controls)):
            tiles.append((edit.label + suffix, edit(image, rasterize_boxes(boxes, shape))))
    with_word, scrambled, _ = Lettering().draw_word(image, rng)
    tiles += [("draw", with_word), ("draw_control", scrambled)]
    sheet = Image.new("RGB", (6 * 248, 2 * 216), "white")
    for index, (title, pixels) in enumerate(tiles):
        left, top = index % 6 * 248 + 4, index // 6 * 216
        ImageDraw.Draw(sheet).text((left, top + 4), title, "black", ImageFont.load_default(20))
        sheet.paste(Image.fromarray(pixels).resize((240, 180)), (left, top + 32))
    sheet.save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()
