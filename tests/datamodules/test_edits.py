"""The edits and the annotation readers, against independently computed images."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from pycocotools import mask as coco_mask
from scipy import ndimage

from datamodules.edits import BoundingBox, Contours, Cover, Grayscale, InverseOverlay, Overlay
from datamodules.edits.annotations import match_names, read_annotations
from datamodules.edits.base import limit_change, measure_change
from datamodules.edits.boxes import Box, estimate_face_box, rasterize_boxes, sample_control_boxes
from datamodules.edits.lettering import Lettering
from datamodules.edits.mask_images import read_masks
from datamodules.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

SHAPE = (100, 140)
IMAGE = np.random.default_rng(0).integers(1, 250, (*SHAPE, 3), dtype=np.uint8)
ROWS, COLUMNS = np.indices(SHAPE)
DISK = np.hypot(ROWS - 50, COLUMNS - 40) < 20
BLOCK = rasterize_boxes([Box(90, 30, 120, 60)], SHAPE)[0]
MASKS = np.stack([DISK, BLOCK])


def find_altered_pixels(edit, masks=MASKS):
    return (edit.apply_to_image(IMAGE, masks) != IMAGE).any(2)


def write_coco_file(path, objects, size=SHAPE, name="a.jpg", image_id=7):
    content = {
        "images": [{"id": image_id, "file_name": name, "height": size[0], "width": size[1]}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": image_id, "category_id": 1} | entry for entry in objects],
    }
    path.write_text(json.dumps(content))
    return path


def test_overlays_blend_their_color_into_objects_or_background():
    inside = (DISK | BLOCK)[..., None]
    tinted = np.where(inside, 0.6 * IMAGE + 0.4 * np.array([255, 0, 0]), IMAGE)
    assert abs(Overlay()(IMAGE, MASKS) - tinted).max() <= 0.6
    assert abs(InverseOverlay()(IMAGE, MASKS) - np.where(inside, IMAGE, 0.4 * IMAGE)).max() <= 0.6
    assert (Cover()(IMAGE, MASKS) == np.where(inside, 128, IMAGE)).all()


@pytest.mark.parametrize(
    ("where", "area"),
    [("background", ~(DISK | BLOCK)), ("objects", DISK | BLOCK), ("everywhere", ROWS >= 0)],
)
def test_grayscale_preserves_luma(where, area):
    luma = (IMAGE @ [0.299, 0.587, 0.114])[..., None]
    edited = Grayscale(where=where)(IMAGE, MASKS)
    assert abs(edited - np.where(area[..., None], luma, IMAGE)).max() <= 0.51


def test_bounding_box_surrounds_its_object_within_the_image():
    ring = ndimage.binary_dilation(BLOCK, np.ones((7, 7))) & ~BLOCK
    assert (find_altered_pixels(BoundingBox(width=0.03), BLOCK[None]) == ring).all()
    border = find_altered_pixels(BoundingBox(width=0.03), np.ones((1, *SHAPE), bool))
    assert not border[3:-3, 3:-3].any()
    assert border.sum() == 100 * 140 - 94 * 134


def test_contours_follow_the_boundary():
    boundary_distance = ndimage.distance_transform_edt(DISK) + ndimage.distance_transform_edt(~DISK)
    line = find_altered_pixels(Contours(width=0.06), DISK[None])
    assert line[boundary_distance <= 2.5].all()
    assert not line[boundary_distance > 3.7].any()


@pytest.mark.parametrize(
    "edit", [Overlay(opacity=0), BoundingBox(width=0), Contours(width=0), Grayscale(strength=0)]
)
def test_zero_setting_changes_no_pixel(edit):
    assert not find_altered_pixels(edit).any()


@given(st.floats(0, 1), st.floats(0, 1))
def test_limit_change_stays_within_one_gray_level_below_the_limit(opacity, limit):
    edited = InverseOverlay(opacity=opacity)(IMAGE, MASKS)
    altered_count, change = measure_change(IMAGE, edited)
    assert change == pytest.approx(abs(edited.astype(int) - IMAGE).mean() / 255)
    assert altered_count == (edited != IMAGE).any(2).sum()
    _, limited_change = measure_change(IMAGE, limit_change(IMAGE, edited, limit))
    assert min(change, limit) - 1 / 255 <= limited_change <= limit + 1e-9


@given(
    st.lists(
        st.tuples(*[st.integers(0, 75)] * 2, *[st.integers(1, 25)] * 2), min_size=1, max_size=3
    ),
    st.integers(0, 99),
)
def test_control_boxes_match_sizes_and_do_not_overlap(rectangles, seed):
    boxes = [Box.from_xywh(*rectangle) for rectangle in rectangles]
    controls = sample_control_boxes(boxes, SHAPE, 1, np.random.default_rng(seed))
    assert sorted(box.shape for box in controls) == sorted(box.shape for box in boxes)
    assert all(box == box.clip_to_shape(SHAPE) for box in controls)
    framed = rasterize_boxes([box.add_margin(1) for box in controls], SHAPE).sum(0)
    assert (framed + rasterize_boxes([box.add_margin(1) for box in boxes], SHAPE).any(0)).max() == 1


def test_control_box_matches_eccentricity_or_is_none_if_it_cannot_fit():
    for seed in range(20):
        (box,) = sample_control_boxes([Box(90, 20, 110, 40)], SHAPE, 1, np.random.default_rng(seed))
        assert np.hypot(box.left + 10 - 70, box.top + 10 - 50) == pytest.approx(36, abs=6)
    assert sample_control_boxes([Box(30, 20, 110, 80)], SHAPE, 1, np.random.default_rng(0)) is None


@given(st.floats(-90, 90), st.floats(-180, 180))
def test_face_box_contains_the_face_at_any_head_rotation(yaw_deg, roll_deg):
    # Nose, eyes, ears; then chin, hairline and cheeks. In mm, independent of the module's template.
    head = np.array(
        [
            *[(0, -42, 28), (30, 0, 0), (-30, 0, 0), (72, -10, -80), (-72, -10, -80)],
            *[(0, -115, 0), (0, 70, 0), (65, -40, -25), (-65, -40, -25)],
        ]
    )
    yaw, roll = np.radians([yaw_deg, roll_deg])
    x = head[:, 0] * np.cos(yaw) + head[:, 2] * np.sin(yaw)
    points = (x + 1j * head[:, 1]) * np.exp(1j * roll) + 300 + 300j
    visible = [2, 2 * (yaw_deg < 60), 2 * (yaw_deg > -60), 2 * (yaw_deg < 20), 2 * (yaw_deg > -20)]
    box = estimate_face_box(np.column_stack([points.real[:5], points.imag[:5], visible]))
    assert box.left <= points.real.min() <= points.real.max() <= box.right
    assert box.top <= points.imag.min() <= points.imag.max() <= box.bottom
    assert max(box.shape) < 300


def test_face_box_is_none_without_a_visible_nose_or_eye():
    assert estimate_face_box(np.array([[0, 0, 0]] * 3 + [[10, 10, 2], [30, 10, 2]])) is None


def test_word_and_scrambled_word_have_the_same_pixels_in_one_box():
    blank = np.full((200, 300, 3), 90, np.uint8)
    with_word, scrambled, box = Lettering().draw_word(blank, np.random.default_rng(0))
    assert (np.sort(with_word, None) == np.sort(scrambled, None)).all()
    assert (with_word != scrambled).any(2).sum() > 1000
    outside = ~rasterize_boxes([box], (200, 300))[0]
    assert (with_word[outside] == 90).all()
    assert (scrambled[outside] == 90).all()


def test_missing_glyphs_are_rejected():
    Lettering(["two words", "42"]).validate_settings()
    with pytest.raises(InputError, match="lacks 猫"):
        Lettering(["a猫"]).validate_settings()


def test_polygons_and_both_rle_formats_render_their_masks(tmp_path):
    encoded = coco_mask.encode(np.asfortranarray(DISK.astype(np.uint8)))
    edges = np.flatnonzero(np.diff(DISK.ravel("F"))) + 1
    runs = np.diff([0, *edges, DISK.size]).tolist()
    objects = [
        {"segmentation": [[90, 30, 120, 30, 120, 60, 90, 60], [1, 1, 9, 9]]},
        {"segmentation": {"size": SHAPE, "counts": encoded["counts"].decode()}},
        {"segmentation": {"size": SHAPE, "counts": runs}, "iscrowd": 1},
        {"bbox": [90, 30, 30, 30], "segmentation": []},
        {"bbox": [5, 5, 0, 0]},
    ]
    annotations = read_annotations(
        [write_coco_file(tmp_path / "c.json", objects)], ["a.jpg", "b.jpg"]
    )
    assert list(annotations) == ["a.jpg"]
    assert np.array_equal(annotations["a.jpg"].render_masks(SHAPE), [BLOCK, DISK, DISK, BLOCK])


def test_only_segmentations_need_pycocotools(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    path = write_coco_file(tmp_path / "c.json", [{"bbox": [90, 30, 30, 30]}])
    assert np.array_equal(read_annotations([path], ["a.jpg"])["a.jpg"].render_masks(SHAPE), [BLOCK])
    write_coco_file(path, [{"segmentation": [[90, 30, 120, 30, 120, 60]]}])
    with pytest.raises(InputError, match=r"^Cannot import pycocotools.*pip install '\.\[coco\]'"):
        read_annotations([path], ["a.jpg"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"segmentation": {"size": SHAPE, "counts": [5, 10**9]}}, "do not add up"),
        ({"segmentation": {"size": [9, 9], "counts": [81]}}, r"\[9, 9\], not \[100, 140\]"),
        ({"segmentation": {"size": SHAPE, "counts": "5:"}}, "do not add up"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "far outside"),
        ({"bbox": [1, 2, 3]}, "annotation of a.jpg is invalid"),
        ({}, "no bbox"),
    ],
)
def test_malformed_objects_are_rejected(tmp_path, entry, message):
    with pytest.raises(InputError, match=message):
        read_annotations([write_coco_file(tmp_path / "c.json", [entry])], ["a.jpg"])


@pytest.mark.parametrize("name", ["train-0001_nsd-00013.png", "shared0001_nsd00014.jpg"])
def test_objects_are_mapped_through_the_nsd_crop(tmp_path, name):
    info = tmp_path / "info.csv"
    info.write_text(
        ',cocoId,cropBox,nsdId\n0,8,"(0, 0, 0, 0)",14\n'
        '1,7,"(0, 0, 0.2142857142857, 0.0714285714286)",13\n'
    )
    objects = [{"bbox": [90, 30, 30, 30]}, {"bbox": [0, 0, 25, 25]}]
    (annotation,) = read_annotations(
        [write_coco_file(tmp_path / "c.json", objects)], [name], info
    ).values()
    assert annotation.describe_size_mismatch((200, 200)) is None
    assert "NSD's crop is 100 x 100" in annotation.describe_size_mismatch(SHAPE)
    expected = BLOCK[:, 30:130].repeat(2, 0).repeat(2, 1)
    assert np.array_equal(annotation.render_masks((200, 200)), [expected])
    with pytest.raises(InputError, match="`nsd_info`"):
        read_annotations([tmp_path / "c.json"], [name])


@pytest.mark.parametrize(
    "text",
    [
        "image,x,y,width,height\na.jpg,90,30,30,30\n",
        "Image;XMin;YMin;XMax;YMax;width;height\r\nphotos\\a.JPG;90,5;30;119,5;60;140;100\r\n",
    ],
)
def test_box_tables_are_read_in_both_coordinate_formats(tmp_path, text):
    (tmp_path / "boxes.csv").write_text(text)
    annotation = read_annotations([tmp_path / "boxes.csv"], ["a.jpg"])["a.jpg"]
    assert np.array_equal(annotation.render_masks(SHAPE), [BLOCK])
    assert "has a box from (90, 30)" in annotation.describe_size_mismatch((50, 70))


def save_blurred_mask(path):
    Image.fromarray(DISK | BLOCK).convert("L").filter(ImageFilter.GaussianBlur(0.8)).save(path)


def save_alpha_mask(path):
    Image.fromarray(np.dstack([IMAGE, (DISK | BLOCK) * np.uint8(255)])).save(path)


def save_palette_mask(path):
    image = Image.fromarray((DISK + 2 * BLOCK).astype(np.uint8))
    image.putpalette([0, 0, 0, 0, 128, 0, 128, 0, 0])
    image.save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("bits.png", Image.fromarray(DISK | BLOCK).save),
        ("ones.png", Image.fromarray((DISK | BLOCK).astype(np.uint8)).save),
        ("labels.png", Image.fromarray((DISK + 2 * BLOCK).astype(np.uint16)).save),
        ("grays.png", Image.fromarray((100 * DISK + 255 * BLOCK).astype(np.uint8)).save),
        ("lossy.jpg", Image.fromarray(DISK | BLOCK).convert("RGB").save),
        ("soft.png", save_blurred_mask),
        ("cut_out.png", save_alpha_mask),
        ("palette.png", save_palette_mask),
    ],
)
def test_mask_images_are_read_in_common_encodings(tmp_path, name, save):
    save(tmp_path / name)
    masks = sorted(read_masks(tmp_path / name), key=lambda mask: Box.from_mask(mask).left)
    assert len(masks) == 2
    assert (np.array(masks) != MASKS).sum() <= 8


def test_photograph_is_rejected_as_a_mask(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "photo.png")
    with pytest.raises(InputError, match="is not a mask"):
        read_masks(tmp_path / "photo.png")


def test_names_match_across_directories_and_suffixes_unless_ambiguous(tmp_path):
    names = ["val/1.png", "a/2.jpg", "b/2.jpg", "3.jpg", "3.png", "b/4.jpg"]
    source_names = ["1.jpg", "data/b/2.jpg", "3.png", "a/4.jpg"]
    assert match_names(names, source_names, tmp_path) == {"val/1.png": 0, "b/2.jpg": 1, "3.png": 2}
    for ambiguous in (["2.jpg"], ["3"], ["x/val/1.png", "y/val/1.png"]):
        with pytest.raises(InputError, match="is ambiguous"):
            match_names(names, ambiguous, tmp_path)


@pytest.mark.real_data
def test_masks_equal_those_of_the_coco_api(real_data):
    from pycocotools.coco import COCO

    path = real_data / "coco100" / "annotations" / "instances_val2017.json"
    coco = COCO(path)
    annotations = read_annotations([path], [image["file_name"] for image in coco.imgs.values()])
    for image in coco.imgs.values():
        expected = [coco.annToMask(entry) for entry in coco.imgToAnns[image["id"]]]
        masks = annotations[image["file_name"]].render_masks((image["height"], image["width"]))
        assert all(np.array_equal(*pair) for pair in zip(masks, expected, strict=True))
