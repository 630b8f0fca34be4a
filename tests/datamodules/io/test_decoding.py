"""Bit depths and color profiles, in files written from the formats' specifications."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from datamodules import InputError
from datamodules.image_inputs import load_stimuli
from datamodules.images import FULL_SIZE_PX
from datamodules.meaning.maps import read_map

LEVELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
LEVELS[0, 0] = 255
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D50 = (0.9642, 1.0, 0.8249)
SRGB_PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]


def write_png(path, values, significant_bits=None, transparent=None):
    height, width, channel_count = values.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        b"sBIT": significant_bits and bytes([significant_bits] * channel_count),
        b"tRNS": None if transparent is None else transparent.astype(">u2").tobytes(),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    parts = [
        struct.pack(">I", len(data))
        + chunk_type
        + data
        + struct.pack(">I", zlib.crc32(chunk_type + data))
        for chunk_type, data in chunks.items()
        if data is not None
    ]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_tiff(path, values, order="<", deflate=False, extra_tags=()):
    height, width, channel_count = values.shape
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 273: 200}
    tags |= {262: 1 if channel_count == 1 else 2, 277: channel_count, 278: height, 279: len(data)}
    entries = sorted((tags | dict(extra_tags)).items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(entries))
    header += b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in entries)
    path.write_bytes(header.ljust(200, b"\0") + data)


def write_ppm(path, values, white=65535, is_text=False):
    header = f"P{3 if is_text else 6} {values.shape[1]} {values.shape[0]} {white}\n".encode()
    text = " ".join(map(str, values.ravel())).encode()
    path.write_bytes(header + (text if is_text else values.astype(">u2").tobytes()))


def append_alpha(values):
    return np.dstack([values, np.full(values.shape[:2], 65535)])


# File name -> its writer and its number of color channels
WRITERS = {
    "gray.png": (write_png, 1),
    "gray_alpha.png": (lambda path, values: write_png(path, append_alpha(values)), 1),
    "rgb.png": (write_png, 3),
    "rgba.png": (lambda path, values: write_png(path, append_alpha(values)), 3),
    "gray.tif": (write_tiff, 1),
    "rgb.tif": (write_tiff, 3),
    "big_endian.tif": (lambda path, values: write_tiff(path, values, ">"), 3),
    "deflate.tif": (lambda path, values: write_tiff(path, values, ">", deflate=True), 3),
    "rgb.ppm": (write_ppm, 3),
    "text.ppm": (lambda path, values: write_ppm(path, values, is_text=True), 3),
}


def scale_levels(white):
    return np.round(LEVELS * (white / 255)).astype(np.uint16)


def decode_file(path):
    """Decode a file, and check that the same file as a PIL image gives the same pixels."""
    pixels = load_stimuli(path)[0].decode(FULL_SIZE_PX)
    with Image.open(path) as image:
        np.testing.assert_array_equal(load_stimuli(image)[0].decode(FULL_SIZE_PX), pixels)
    return pixels


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("brightness", [1, 1 / 32], ids=["bright", "dark"])
def test_16_bits_give_the_8_bit_pixels(tmp_path, name, brightness):
    write, channel_count = WRITERS[name]
    levels = (LEVELS[..., :channel_count] * brightness).astype(np.uint16)
    # The offset changes the high byte of most samples, and not their nearest level.
    write(tmp_path / name, (levels * 257).clip(100) - 100 if brightness == 1 else levels * 257)
    np.testing.assert_array_equal(decode_file(tmp_path / name), np.broadcast_to(levels, (6, 8, 3)))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("white", [1023, 3500, 4095, 16383])
def test_an_undeclared_lower_bit_depth_is_rejected(tmp_path, name, white):
    write, channel_count = WRITERS[name]
    write(tmp_path / name, scale_levels(white)[..., :channel_count])
    with pytest.raises(InputError, match=f"no value above {white}"):
        decode_file(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("unscaled.png", lambda path: write_png(path, scale_levels(4095), 12)),
        ("alpha.png", lambda path: write_png(path, append_alpha(scale_levels(1023)), 10)),
        ("scaled.png", lambda path: write_png(path, scale_levels(4095) << 4, 12)),
        ("limit.tif", lambda path: write_tiff(path, scale_levels(4095), extra_tags={281: 4095})),
        ("limit.ppm", lambda path: write_ppm(path, scale_levels(4095), 4095)),
    ],
)
def test_a_declared_bit_depth_is_used(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_array_equal(decode_file(tmp_path / name), LEVELS)


def test_a_minority_of_dark_images_is_accepted(tmp_path):
    for name, white in {"dark": 2570, "bright": 65535, "dim": 9000}.items():
        write_png(tmp_path / f"{name}.png", scale_levels(white))
    assert [image.decode(8).max() for image in load_stimuli(tmp_path)] == [255, 10, 35]
    write_png(tmp_path / "dark.png", scale_levels(4095))
    with pytest.raises(InputError, match=r"1 of 3 images.*dark\.png"):
        load_stimuli(tmp_path)


def test_orientation_polarity_and_transparency_at_16_bits(tmp_path):
    values = scale_levels(65535)
    write_tiff(tmp_path / "rotated.tif", np.rot90(values), extra_tags={274: 6})
    np.testing.assert_array_equal(decode_file(tmp_path / "rotated.tif"), LEVELS)
    write_tiff(tmp_path / "negative.tif", ~values[..., :1], extra_tags={262: 0})
    np.testing.assert_array_equal(decode_file(tmp_path / "negative.tif")[..., 0], LEVELS[..., 0])
    write_png(tmp_path / "keyed.png", values, transparent=values[0, 1])
    assert decode_file(tmp_path / "keyed.png")[0, :2].tolist() == [[255] * 3, [128] * 3]


def pack_fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def build_profile(space, tags, connection_space=b"XYZ "):
    """Build an ICC version 2 profile."""
    tags = {b"wtpt": b"XYZ \0\0\0\0" + pack_fixed(*D50)} | tags
    start, table, body = 132 + 12 * len(tags), b"", b""
    for signature, data in tags.items():
        table += signature + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    header = struct.pack(">I4x4s4s", start + len(body), b"\2\x10", b"scnr") + space
    header = (header + connection_space + bytes(12) + b"acsp").ljust(68, b"\0") + pack_fixed(*D50)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


LINEAR_CURVE = b"curv" + bytes(8)
LINEAR_GRAY = build_profile(b"GRAY", {b"kTRC": LINEAR_CURVE})
LINEAR_RGB = build_profile(
    b"RGB ",
    {channel + b"TRC": LINEAR_CURVE for channel in (b"r", b"g", b"b")}
    | {
        channel + b"XYZ": b"XYZ \0\0\0\0" + pack_fixed(*primary)
        for channel, primary in zip((b"r", b"g", b"b"), SRGB_PRIMARIES, strict=True)
    },
)


def encode_srgb(linear):
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((f"a.{suffix}", "RGB") for suffix in ("png", "tif", "webp")),
        *(("a.png", mode) for mode in ("RGBA", "P", "L", "LA")),
    ],
)
def test_a_profile_is_converted_to_srgb(tmp_path, name, mode):
    image = Image.fromarray(LEVELS).convert(mode)
    image.save(tmp_path / name, icc_profile=LINEAR_GRAY if "L" in mode else LINEAR_RGB, lossless=1)
    expected = encode_srgb(np.asarray(image.convert("RGB")) / 255)
    np.testing.assert_allclose(decode_file(tmp_path / name), expected, atol=1.5)


def test_a_cmyk_profile_is_used(tmp_path):
    # A lookup table of 2 x 2 x 2 x 2 Lab colors in which every ink is a neutral gray.
    corners = [(0 if black else 128 if ink else 255, 128, 128) for ink, black in np.ndindex(8, 2)]
    table = b"mft1\0\0\0\0\4\3\2\0" + pack_fixed(*np.eye(3).ravel()) + bytes(range(256)) * 4
    table += np.array(corners, np.uint8).tobytes() + bytes(range(256)) * 3
    profile = build_profile(b"CMYK", {b"A2B0": table}, b"Lab ")
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.tif", icc_profile=profile)
    np.testing.assert_allclose(decode_file(tmp_path / "a.tif"), 119, atol=2)  # L* = 50


@pytest.mark.parametrize("profile", [SRGB, LINEAR_GRAY], ids=["sRGB", "another color space"])
def test_pixels_are_kept_exactly(tmp_path, profile):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(decode_file(tmp_path / "a.png"), pixels)


def test_transparency_shows_the_same_gray_under_any_profile(tmp_path):
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "a.png", icc_profile=LINEAR_RGB)
    assert (decode_file(tmp_path / "a.png") == 128).all()


def test_a_profile_does_not_change_a_maps_values(tmp_path):
    Image.fromarray(LEVELS[..., 0]).save(tmp_path / "a.png", icc_profile=LINEAR_GRAY)
    np.testing.assert_array_equal(read_map(tmp_path / "a.png"), LEVELS[..., 0])


def test_an_invalid_profile_is_rejected(tmp_path):
    Image.fromarray(LEVELS).save(tmp_path / "a.png", icc_profile=b"not a profile")
    with pytest.raises(InputError, match=r"a\.png \(its ICC profile is invalid"):
        decode_file(tmp_path / "a.png")
