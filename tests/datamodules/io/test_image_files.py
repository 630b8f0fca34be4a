"""Image files in different modes, and directories with unrelated files."""

import os

import numpy as np
import pytest
from PIL import Image

import ventralis
from datamodules import InputError
from datamodules.io.image_files import find_images, open_stimuli
from tests.helpers import fit_pixels, read_matrix, write_data

GRAY = np.add.outer(np.arange(24) * 7, np.arange(24) * 3).astype(np.uint8)


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GRAY)).save(path, exif=exif)


def save_two_frames(path):
    Image.fromarray(GRAY).save(path, save_all=True, append_images=[Image.fromarray(~GRAY)])


def save_oversized_header(path):
    path.write_bytes(b"P5 9000 9900 255 " + bytes(100))


def decode_image(path, size_px):
    return open_stimuli({"": path})[0].load_pixels(size_px).int()


SAVERS = {
    "gray.png": Image.fromarray(GRAY).save,
    "palette.gif": Image.fromarray(GRAY).convert("P").save,
    "alpha.png": Image.fromarray(GRAY).convert("RGBA").save,
    "cmyk.tif": Image.fromarray(GRAY).convert("CMYK").save,
    "16bit.png": Image.fromarray(GRAY.astype(np.uint16) * 257).save,
    "float.tif": Image.fromarray(GRAY.astype(np.float32) / 255).save,
    "rotated.png": save_with_exif_rotation,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_mode_decodes_to_the_same_pixels(tmp_path, name):
    SAVERS[name](tmp_path / name)
    np.testing.assert_array_equal(decode_image(tmp_path / name, 24), np.dstack([GRAY] * 3))


def test_transparent_pixels_become_gray(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "transparent.png")
    assert (decode_image(tmp_path / "transparent.png", 4) == 128).all()


def test_resizing_matches_pillow(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 81, 3), np.uint8))
    image.save(tmp_path / "noise.png")
    expected = np.array(image.resize((32, 32), Image.Resampling.BICUBIC))
    np.testing.assert_allclose(decode_image(tmp_path / "noise.png", 32), expected, atol=2)


@pytest.mark.parametrize(
    ("name", "save_image", "message"),
    [
        ("animation.gif", save_two_frames, "several frames"),
        ("stack.tif", save_two_frames, "several frames"),
        ("12bit.png", Image.fromarray(GRAY.astype(np.uint16) * 16).save, "no value above 3680"),
        ("unscaled.tif", Image.fromarray(GRAY.astype(np.float32)).save, "not between 0 and 1"),
        ("phone.HEIC", lambda path: path.write_bytes(b"ftypheic"), "convert it to PNG"),
        ("link.png", lambda path: path.symlink_to("missing.png"), "broken link"),
        ("oversized.pgm", save_oversized_header, "limit of 80,000,000 pixels"),
        (os.fsdecode(b"caf\xe9.png"), Image.fromarray(GRAY).save, "not UTF-8"),
    ],
)
def test_invalid_image_error_names_the_cause(tmp_path, name, save_image, message):
    save_image(tmp_path / name)
    with pytest.raises(InputError, match=message):
        open_stimuli(find_images(tmp_path))


def test_predictions_ignore_modes_file_names_and_unrelated_files(tmp_path):
    write_data(tmp_path)
    model = fit_pixels(tmp_path).model
    reference, variants = tmp_path / "reference", tmp_path / "variants"
    for directory in (reference, variants / "Block 1", variants / "__MACOSX"):
        directory.mkdir(parents=True)
    (variants / "Block 1" / "parent").symlink_to(variants)
    Image.fromarray(GRAY).save(reference / "a.png")
    for name, save_image in SAVERS.items():
        save_image(variants / "Block 1" / f"cafe\N{COMBINING ACUTE ACCENT} {name.upper()}")
    for name in ("._a.png", "Thumbs.db", ".DS_Store", "notes.txt", "__MACOSX/a.png"):
        (variants / name).write_bytes(b"\0\5")
    for directory in (reference, variants):
        ventralis.predict(model, directory, tmp_path / f"{directory.name}_run")
    expected = read_matrix(tmp_path / "reference_run/predictions.h5")
    actual = read_matrix(tmp_path / "variants_run/predictions.h5")
    assert list(actual.index) == sorted(f"Block 1/café {name.upper()}" for name in SAVERS)
    np.testing.assert_allclose(actual, expected.to_numpy().repeat(len(actual), 0), atol=1e-6)
