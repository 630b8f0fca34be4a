"""Fixation coordinates other than scene pixels are converted if declared, and else rejected."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from datamodules import InputError, MeaningDataModule
from datamodules.meaning import FixationSettings
from ventralis.studies.attention import Attention

SIZE = np.array([640, 480])
SCENES = np.repeat(list("abcdefgh"), 30)
# x and y in the scene's pixels
PIXELS = np.random.default_rng(0).beta(3, 3, (len(SCENES), 2)) * SIZE
CENTERED = (PIXELS - SIZE / 2) * [1, -1]
SCREEN = {"screen_px": (1920, 1080)}
# The recorded values, the settings that declare them, and the error message without those settings
COORDINATE_SYSTEMS = {
    "fraction": (PIXELS / SIZE, {"units": "fraction"}, "units` to fraction"),
    "percent": (100 * PIXELS / SIZE, {"units": "percent"}, "units` to percent"),
    "norm": (2 * CENTERED / SIZE, {"units": "norm", "origin": "centre"}, "norm"),
    "height": (CENTERED / 1080, {"units": "height", "origin": "centre"} | SCREEN, "height"),
    "degrees": (CENTERED / 32, {"zoom": 1 / 32, "origin": "centre"}, "degrees per pixel"),
    "centered": (CENTERED, {"origin": "centre"}, "fixations.origin"),
    "screen": (PIXELS + np.array([640, 300]), SCREEN, "screen_px"),
    "y up": (
        PIXELS * [1, -1] + [640, 780],
        {"origin": "bottom_left"} | SCREEN,
        "from the bottom",
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for directory in ("images", "maps"):
        (root / directory).mkdir()
    for index, name in enumerate(np.unique(SCENES)):
        for directory in ("images", "maps"):
            Image.new("L", tuple(SIZE), index).save(root / directory / f"{name}.png")
    return root


def load_fixations(root, xy, **settings):
    table = pd.DataFrame({"scene": SCENES, "x": xy[:, 0], "y": xy[:, 1]})
    table.to_csv(root / "fixations.csv", index=False)
    data = MeaningDataModule(root, fixations=FixationSettings(**settings), find_padding=False)
    Attention(data)
    return data.fixation_data


@pytest.mark.parametrize("system", COORDINATE_SYSTEMS)
def test_declared_coordinates_are_converted_to_scene_pixels(root, system):
    xy, settings, _ = COORDINATE_SYSTEMS[system]
    points = np.vstack(list(load_fixations(root, xy, **settings).points.values()))
    np.testing.assert_allclose(points[:, ::-1], PIXELS, atol=1e-6)


@pytest.mark.parametrize("system", COORDINATE_SYSTEMS)
def test_undeclared_coordinates_are_rejected_in_a_table_or_on_one_scene(root, system):
    xy, _, message = COORDINATE_SYSTEMS[system]
    with pytest.raises(InputError, match=message):
        load_fixations(root, xy)
    with pytest.raises(InputError, match=f"do not fit c\\. .*{message}"):
        load_fixations(root, np.where((SCENES == "c")[:, None], xy, PIXELS))


def test_settings_can_disable_the_checks(root):
    assert len(load_fixations(root, 100 * PIXELS / SIZE, units="pixels").points) == 8
    off_count = (CENTERED < 0).any(1).sum()
    assert load_fixations(root, CENTERED, max_off_scene=1).excluded_counts == {
        "off_the_scene": off_count
    }


@pytest.mark.parametrize("code", [-999, 9999, -32768, 0])
def test_a_missing_value_code_is_counted_as_no_position(root, code):
    xy = PIXELS.copy()
    xy[::3] = code
    assert load_fixations(root, xy).excluded_counts == {"no_position": 80}
