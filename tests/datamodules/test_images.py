"""Every form of `images` gives the same stimuli."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from datamodules import InputError
from datamodules.image_inputs import load_stimuli
from datamodules.images import FULL_SIZE_PX, InMemoryStimulus

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"{name}.png" for name in "abcd"]
    for path, pixels in zip(paths, PIXELS, strict=True):
        Image.fromarray(pixels).save(path)
    return paths


def get_pixel_digests(images):
    return [stimulus.pixel_digest for stimulus in load_stimuli(images)]


@pytest.mark.parametrize(
    "convert",
    [
        lambda paths: paths[0].parent,
        lambda paths: str(paths[0].parent),
        lambda paths: pd.Series(map(str, paths)),
        lambda paths: np.array(paths, dtype=str),
        lambda paths: map(Image.open, paths),
        lambda paths: PIXELS,
        lambda paths: np.asfortranarray(PIXELS),
        lambda paths: torch.tensor(PIXELS),
        lambda paths: list(PIXELS),
        lambda paths: load_stimuli(PIXELS),
        lambda paths: [paths[0], Image.open(paths[1]), PIXELS[2], torch.tensor(PIXELS[3])],
    ],
)
def test_all_forms_have_the_pixel_digests_of_the_files(paths, convert):
    assert get_pixel_digests(convert(paths)) == get_pixel_digests(paths)


def test_names_and_order(paths):
    def get_names(images):
        return [stimulus.name for stimulus in load_stimuli(images)]

    assert get_names(paths[0].parent) == [path.name for path in paths]
    assert get_names([paths[2], paths[0], paths[2]]) == [str(paths[n]) for n in (2, 0, 2)]
    assert get_names(paths[1]) == [str(paths[1])]
    assert get_names(PIXELS) == list("0123")
    assert get_names(PIXELS[0]) == get_names(Image.open(paths[0])) == ["0"]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_pil_image_is_oriented_and_composited_like_its_file(tmp_path, mode, is_loaded):
    if mode == "I;16":
        image = Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 257)
    else:
        image = Image.fromarray(np.dstack([PIXELS[0], PIXELS[1, ..., 0]])).convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as opened:
        if is_loaded:
            opened.load()
        assert get_pixel_digests([opened, opened]) == 2 * get_pixel_digests(tmp_path / "a.png")
        assert (opened.size, opened.mode) == (image.size, mode)


def test_a_closed_pil_image_is_rejected(paths):
    with Image.open(paths[0]) as image:
        pass
    with pytest.raises(InputError, match=r"image 0 .*closed"):
        load_stimuli(image)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (PIXELS / 255, "dtype float64, but must be uint8"),
        ([torch.rand(6, 8, 3)], r"images\[0\]` has dtype float32"),
        (PIXELS.transpose(0, 3, 1, 2), "channels-first"),
        ([torch.rand(3, 6, 8)], "channels-first"),
        (PIXELS[..., 0], r"shape \(4, 6, 8\).*grayscale"),
        (PIXELS[:0], "is empty"),
        ([], "is empty"),
        (None, "Both `images` and `features` are missing"),
        ({"a": PIXELS[0]}, "is a dict"),
        (["missing.png"], r"missing\.png \(no such file"),
        ("missing", "does not exist"),
        (Image.fromarray(np.full((4, 4), 4095, np.uint16)), "image 0 .*no value above 4095"),
        (Image.fromarray(np.full((4, 4), 200, np.float32)), "not between 0 and 1"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(InputError, match=message):
        load_stimuli(images)


def test_stimuli_are_independent_of_the_callers_arrays():
    pixels, features = PIXELS.copy(), np.ones((4, 2), np.float32)
    stimulus = load_stimuli(pixels, {"band": features})[1]
    pixels[:], features[:], stimulus.decode(8)[:] = 0, 0, 0
    np.testing.assert_array_equal(stimulus.decode(FULL_SIZE_PX), PIXELS[1])
    assert stimulus.features["band"].tolist() == [1, 1]


def test_a_pickled_stimulus_contains_only_its_own_rows():
    stimulus = load_stimuli(PIXELS, {"band": torch.rand(4, 50, 100).double()})[2]
    content = pickle.dumps(stimulus)
    restored = pickle.loads(content)
    assert len(content) < 1.2 * 4 * 5000
    assert restored == stimulus
    assert restored.features["band"].dtype == torch.float32
    assert torch.equal(restored.features["band"], stimulus.features["band"])
    assert not InMemoryStimulus.from_pixels(stimulus, PIXELS[0]).features


def test_features_alone_give_unique_stimuli_without_pixels():
    stimuli = load_stimuli(None, {"band": [1, 2, 2]})
    assert len({stimulus.digest for stimulus in stimuli}) == 3
    assert stimuli[0].features["band"].shape == (1,)
    assert not stimuli[0].has_pixels
    with pytest.raises(InputError, match=r"needs images.*\(band\)"):
        stimuli[0].load_pixels(8)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.ones((4, 2)), "must map band names"),
        ({"a": np.ones((2, 4))}, r"shape \(2, 4\), but needs 4 rows"),
        ({"a": [0, 1, np.nan, 1e300]}, r"NaN.* '2' \(row 2\), '3'"),
        ({"a": list("wxyz")}, "real numbers"),
        ({"a": [[1], [1, 2], [1], [1]]}, "rectangular"),
        ({"a": pd.DataFrame({"x": range(4), "y": list("wxyz")})}, "array of numbers"),
    ],
)
def test_invalid_features_are_rejected(features, message):
    with pytest.raises(InputError, match=message):
        load_stimuli(PIXELS, features)
