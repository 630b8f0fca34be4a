"""Scenes, human maps, ratings, fixations and padding."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from datamodules import InputError, MeaningDataModule
from datamodules.images import InMemoryStimulus
from datamodules.meaning import FixationSettings, RatingSettings
from datamodules.meaning.maps import read_map
from datamodules.meaning.padding import find_content_box
from datamodules.meaning.scenes import SceneIndex, create_scenes, derive_scene_names
from tests.helpers import DirectoryCreatingPickle
from tests.scenes import compute_correlation
from ventralis.studies.scenes import read_discs

SIZE = (60, 80)
MAP = np.arange(4800.0).reshape(SIZE) % 251


def create_pixels(seed=0, size=SIZE):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)


def write_image(path, seed=0, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(create_pixels(seed, size)).save(path)


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate(["001.png", "living_room.png"]):
        write_image(tmp_path / "images" / name, seed)
    return tmp_path


def load_data(root, **settings):
    data = MeaningDataModule(root, **settings)
    data.load("study")
    return data


def load_fixations(root, **settings):
    return load_data(root, fixations=FixationSettings(**settings)).fixation_data


def parse_fixations(root, text, **settings):
    """Return the fixated pixels by scene, and the excluded counts."""
    (root / "fixations.csv").write_text(text)
    fixations = load_fixations(root, **settings)
    pixels = {name: points.long().tolist() for name, points in fixations.points.items()}
    return pixels, fixations.excluded_counts


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda path: np.save(path, np.asfortranarray(MAP, ">f8"))),
        ("a.npz", lambda path: np.savez(path, array=MAP.astype("f2"), other=np.eye(3))),
        ("a.npz", lambda path: np.savez(path, MAP, np.arange(3))),
        ("a.mat", lambda path: savemat(path, {"anything": MAP, "sigma": 10, "by": "me"})),
        ("a.png", lambda path: Image.fromarray(MAP.astype("u1")).save(path)),
        ("a.png", lambda path: Image.fromarray(MAP.astype("u2")).save(path)),
    ],
)
def test_read_map_supports_each_format(tmp_path, name, save):
    save(tmp_path / name)
    np.testing.assert_array_equal(read_map(tmp_path / name, SIZE), MAP)


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("001.npy", lambda path: np.save(path, MAP.T), "001.npy is 60 x 80 px.*Transpose"),
        ("001.npy", lambda path: np.save(path, MAP[1:]), "its scene is 80 x 60"),
        ("001.npy", lambda path: np.save(path, MAP + np.inf), "infinite"),
        ("001.npz", lambda path: np.savez(path, a=MAP, b=MAP), "one matrix"),
        (
            "001.npz",
            lambda path: np.savez(path, np.array([DirectoryCreatingPickle(path.parent / "x")])),
            "read",
        ),
        ("001.mat", lambda path: path.write_text("no"), "Cannot read"),
        ("001.png", write_image, "color image"),
        ("1.npy", lambda path: np.save(path, MAP), "names none of the scenes"),
    ],
)
def test_invalid_maps_are_rejected(root, name, save, message):
    (root / "maps").mkdir()
    save(root / "maps" / name)
    with pytest.raises(InputError, match=message):
        load_data(root)
    assert not (root / "maps" / "x").exists()


def test_scene_names_keep_extensions_only_to_avoid_collisions():
    image_names = ["a.jpg", "A.png", "b.v2.png", "c.jpg", "c.jpg.png"]
    assert derive_scene_names(image_names) == ["a.jpg", "A.png", "b.v2", "c", "c.jpg.png"]


def test_scene_index_resolves_inexact_names(tmp_path):
    index = SceneIndex(["in/001", "out/001", "in/Hall"])
    assert index.find_scene("hall.JPG", tmp_path) == "in/Hall"
    assert index.find_scene("C:\\stimuli\\out\\001.bmp", tmp_path) == "out/001"
    assert index.find_scene("other/hall", tmp_path) is index.find_scene("1", tmp_path) is None
    with pytest.raises(InputError, match="in/001, out/001"):
        index.find_scene("001", tmp_path)


def test_create_scenes_accepts_in_memory_images_with_unique_names():
    arrays = {"0": create_pixels(), "b.png": create_pixels(size=(30, 20))}
    stimuli = [InMemoryStimulus.from_pixels(name, pixels) for name, pixels in arrays.items()]
    scenes = create_scenes(stimuli)
    assert [(scene.name, scene.size) for scene in scenes] == [("0", SIZE), ("b", (30, 20))]
    np.testing.assert_array_equal(scenes[1].load_pixels(), arrays["b.png"])
    with pytest.raises(InputError, match="Several images are named 0"):
        create_scenes([*stimuli, InMemoryStimulus.from_pixels("0", create_pixels(seed=1))])


def test_ratings_are_averaged_per_disc_and_then_per_pixel(root):
    rows = ["001,20,30,31,1", "001,20,30,31,2", "001,20,30,31,6", "001,30,30,31,5", "x,1,1,9,1"]
    (root / "ratings.csv").write_text("\n".join(["Scene,X,Y,Diameter,Rating", *rows]))
    for per_patch, disc_mean in [(None, 3), (2, 1.5)]:
        data = load_data(root, ratings=RatingSettings(0, per_patch))
        values = data.scenes[0].load_human_map()
        assert values[30, [10, 25, 40]].tolist() == [disc_mean, (disc_mean + 5) / 2, 5]
        assert values[0, 79].isnan()
    assert data.scenes[1].load_human_map() is None
    assert data.left_out["map_without_image"] == ["x"]
    (root / "ratings.csv").write_text("scene,x,y,diameter,rating\n001,500,30,31,1")
    with pytest.raises(InputError, match=r"line 2.*outside '001'"):
        load_data(root)


@pytest.mark.parametrize(
    ("xy", "settings"),
    [
        ("10.9,20", {}),
        ("11,21", {"first_pixel": 1}),
        ("70,40", {"screen_px": (200, 100)}),
        ("15,27", {"offset_px": (5, 7)}),
        ("40,50", {"screen_px": (200, 140), "zoom": 2}),
        ("10,39", {"origin": "bottom_left"}),
        ("10,39.5", {"origin": "bottom_left"}),
        ("-30,10", {"origin": "centre"}),
        ("-30,10", {"origin": "centre", "screen_px": (200, 100)}),
    ],
)
def test_coordinates_are_converted_to_scene_pixels(root, xy, settings):
    assert parse_fixations(root, f"scene,x,y\n001,{xy}", **settings)[0] == {"001": [[20, 10]]}


def test_excluded_fixations_are_counted_by_reason(root):
    off_scene_rows = ["-0.5,3,2,99", "80,3,2,99", "3,1e8,2,99"]
    rows = [*off_scene_rows, ".,.,2,99", "3,3,1,99", "3,3,2,9", "79,59,2,99"]
    lines = ["scene,x,y,index,duration_ms", "other,1,1,2,99", *(f"001,{row}" for row in rows)]
    pixels, counts = parse_fixations(root, "\n".join(lines), skip_first=1, duration_ms=(50, 1500))
    assert pixels == {"001": [[59, 79]]}
    expected = dict.fromkeys(["unknown_scene", "no_position", "first_of_trial", "duration"], 1)
    assert counts == expected | {"off_the_scene": 3}


def test_eyelink_report_is_read(root):
    columns = {
        "TRIAL_INDEX": ["001", "001"],
        "CURRENT_FIX_X": ["10,5", "."],
        "CURRENT_FIX_Y": ["20,5", "."],
        "picture": "Living_Room.jpg",
    }
    report = pd.DataFrame(columns)
    report.to_csv(root / "fixations.xls", sep="\t", index=False, encoding="utf-16")
    fixations = load_fixations(root)
    assert fixations.points["living_room"].tolist() == [[20.5, 10.5]]
    assert (fixations.scene_column, fixations.excluded_counts) == ("picture", {"no_position": 1})
    report.assign(previous="001.png").to_csv(root / "fixations.xls", sep="\t", index=False)
    with pytest.raises(InputError, match="scene_column` to one of picture, previous"):
        load_fixations(root)
    assert list(load_fixations(root, scene_column="Previous").points) == ["001"]


def test_cat2000_layout_is_read(tmp_path):
    frame = np.full((60, 160, 3), 126, np.uint8)
    frame[:, 40:120] = create_pixels()
    counts = np.zeros((60, 160), np.uint8)
    counts[5, [10, 50]] = 1
    for category in ("Indoor", "OutdoorNatural"):
        image_directory = tmp_path / "trainSet" / "Stimuli" / category
        write_image(image_directory / "Output" / "001_SaliencyMap.jpg")
        Image.fromarray(frame).save(image_directory / "001.jpg", quality=85)
        (fixation_directory := tmp_path / "trainSet/FIXATIONLOCS" / category).mkdir(parents=True)
        savemat(fixation_directory / "001.mat", {"fixLocs": counts})
    data = load_data(tmp_path, categories=["Indoor"])
    (scene,) = data.scenes
    assert (scene.name, scene.category, scene.scored_fraction) == ("Indoor/001", "indoor", 0.5)
    assert data.fixation_data.points[scene.name].tolist() == [[5, 50]]
    assert data.fixation_data.excluded_counts == {"on_padding": 1}


def test_mit1003_layout_is_read(tmp_path):
    write_image(tmp_path / "ALLSTIMULI" / "i1.jpeg")
    write_image(tmp_path / "ALLFIXATIONMAPS" / "i1_fixMap.jpg")
    pixels = np.zeros(SIZE, np.uint8)
    pixels[[7, 30], [9, 70]] = 255
    Image.fromarray(pixels).save(tmp_path / "ALLFIXATIONMAPS" / "i1_fixPts.jpg")
    assert load_fixations(tmp_path).points["i1"].tolist() == [[7, 9], [30, 70]]


def test_a_density_is_rejected_as_fixation_counts(root):
    (root / "fixations").mkdir()
    np.save(root / "fixations" / "001.npy", MAP / MAP.sum())
    with pytest.raises(InputError, match="looks blurred"):
        load_data(root)


@pytest.mark.parametrize(
    ("margins", "gray_level", "is_padding"),
    [
        ((0, 0, 21, 22), 126, True),
        ((30, 30, 0, 0), 0, True),
        ((9, 9, 25, 25), 255, True),
        ((0, 20, 0, 33), 0, True),
        ((30, 0, 0, 0), 255, False),
        ((0, 30, 0, 0), 200, False),
    ],
)
def test_padding_bars_are_detected(margins, gray_level, is_padding):
    top, bottom, left, right = margins
    pad_widths = (top, bottom), (left, right), (0, 0)
    padded = np.pad(create_pixels(), pad_widths, constant_values=gray_level)
    Image.fromarray(padded).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    expected = (top, top + 60, left, left + 80) if is_padding else (0, len(padded), 0, 80)
    for pixels in (padded, np.array(Image.open(file))):
        rows, columns = find_content_box(torch.tensor(pixels))
        actual = rows.start, rows.stop, columns.start, columns.stop
        assert actual == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("shape", ["disc", "van", "octagon"])
@pytest.mark.parametrize("background", [0, 255])
def test_an_objects_uniform_background_is_not_padding(shape, background):
    y, x = np.indices((200, 200)) - 100
    masks = {
        "disc": np.hypot(x, y) < 60,
        "van": (abs(x) < 50) & (y < 50) & ((y > -20) | (np.hypot(x, y + 20) < 50)),
        "octagon": (abs(x) < 50) & (abs(y) < 50) & (abs(x) + abs(y) < 85),
    }
    pixels = np.where(masks[shape][..., None], create_pixels(size=(200, 200)), background)
    assert find_content_box(torch.tensor(pixels)) == (slice(0, 200), slice(0, 200))


@pytest.mark.parametrize("code", [-999, 99, -1, 9])
def test_a_missing_value_code_is_rejected_as_a_rating(root, code):
    ratings = pd.DataFrame({"scene": "001", "x": 20, "y": 30, "diameter": 31}, range(120))
    ratings = ratings.assign(rating=np.arange(120) % 6 + 1)
    ratings.to_csv(root / "ratings.csv", index=False)
    assert load_data(root).scenes[0].load_human_map()[30, 20] == pytest.approx(3.5)
    ratings.loc[7, "rating"] = code
    ratings.to_csv(root / "ratings.csv", index=False)
    with pytest.raises(InputError, match=f"line 9: .* {code} looks like a code"):
        load_data(root)


def test_disc_coordinates_in_fractions_are_rejected(root):
    scenes = load_data(root).scenes
    (root / "ratings.csv").write_text("scene,x,y,diameter,rating\n001,0.5,0.25,31,1")
    with pytest.raises(InputError, match=r"all within \[-1, 1\]"):
        load_data(root)
    with pytest.raises(InputError, match=r"all within \[-1, 1\]"):
        read_discs(root / "ratings.csv", scenes, 5)


def test_a_missing_value_code_is_rejected_in_a_map(root):
    (root / "maps").mkdir()
    np.save(root / "maps" / "001.npy", np.where(MAP == 7, -9999, MAP))
    with pytest.raises(InputError, match="map of '001', -9999 looks like a code"):
        load_data(root)


@pytest.mark.real_data
def test_real_ratings_reproduce_the_published_maps(real_data):
    root = real_data / "meaning36"
    data = load_data(root, maps=root / "ratings.csv", ratings=RatingSettings(per_patch=3))
    for scene in data.scenes[::4]:
        expected = np.load(root / "maps" / f"{scene.name}.npz")["meaning"]
        assert compute_correlation(scene.load_human_map(), expected) > 0.9999
    assert len(data.scenes) == 36


@pytest.mark.real_data
def test_real_format_samples_are_read(real_data, tmp_path):
    samples = real_data / "format_samples"
    frame = torch.tensor(np.array(Image.open(samples / "cat2000_Action_015.jpg")))
    assert find_content_box(frame) == (slice(0, 1080), slice(240, 1680))
    assert read_map(samples / "mit_i210" / "fixation_locs.mat", (675, 1024)).max() == 1
    write_image(tmp_path / "images" / "pistol.png", size=(768, 1024))
    report = samples / "eyelink_fixation_report.xls"
    fixations = load_fixations(tmp_path, path=report, scene_column="Target")
    points = fixations.points["pistol"]
    assert points[0].tolist() == [417.5, 511.8]
    assert len(points) + fixations.excluded_counts.total() == len(pd.read_table(report))
