"""Every reader identifies an image by its pixels."""

import hashlib
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from datamodules import InputError, MeaningDataModule, ResponseDataModule
from datamodules.copies import merge_copies
from datamodules.io.decoding import bit_depth
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.readers.nsd import STIMULI_PATH
from datamodules.simulators import SIMULATORS, Simulation
from encoders.meaning.heads import HeadFitter, RatedScene
from tests.helpers import save_data, write_data

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
SMALL_SIMULATION = Simulation(images=30, targets=8, subjects=1)


def resave_image(source, destination):
    text = PngInfo()
    text.add_text("Software", "another program")
    Image.fromarray(np.array(Image.open(source))).save(destination, pnginfo=text)


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def load_data(data, stage, trained_on=()):
    data.load(stage, trained_on)
    return data


def get_identities(data):
    return data.get_identities(torch.ones(len(data.stimuli), dtype=torch.bool))


def test_lossless_formats_and_metadata_share_a_pixel_digest(tmp_path):
    for suffix in ("png", "bmp", "tif", "ppm", "webp"):
        Image.fromarray(PIXELS).save(tmp_path / f"a.{suffix}", lossless=True)
    resave_image(tmp_path / "a.png", tmp_path / "a_tagged.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a_rotated.png", exif=exif)
    Image.fromarray(PIXELS.reshape(8, 6, 3)).save(tmp_path / "b_reshaped.png")
    edited = PIXELS.copy()
    edited[0, 0, 0] ^= 1
    Image.fromarray(edited).save(tmp_path / "c_edited.png")
    stimuli, _, copies = merge_copies(open_stimuli(find_images(tmp_path)))
    assert [stimulus.name for stimulus in stimuli] == ["a.bmp", "b_reshaped.png", "c_edited.png"]
    assert len(copies) == 6
    assert stimuli[0].digest == hash_file(tmp_path / "a.bmp")


def test_a_second_load_decodes_nothing(tmp_path, empty_cache, monkeypatch):
    write_data(tmp_path, n_images=20)
    expected = get_identities(load_data(ResponseDataModule(tmp_path), "fit"))
    monkeypatch.delattr(bit_depth, "open_image")
    assert get_identities(load_data(ResponseDataModule(tmp_path), "fit")) == expected


def test_resaved_training_images_are_not_scored(tmp_path):
    write_data(tmp_path, n_images=20)
    trained_on = get_identities(load_data(ResponseDataModule(tmp_path), "fit"))
    for path in (tmp_path / "images").iterdir():
        resave_image(path, path)
    with pytest.raises(InputError, match="trained on all 20 images"):
        load_data(ResponseDataModule(tmp_path), "test", trained_on)


def test_a_file_hash_recognizes_an_image_whose_copy_sorts_first(tmp_path):
    trials, responses = write_data(tmp_path, n_images=20)
    resave_image(tmp_path / "images/img3.png", tmp_path / "images/a.png")
    trials.loc[(trials.image == "img3.png").idxmax(), "image"] = "a.png"
    save_data(tmp_path, trials, responses)
    trained_on = [hash_file(tmp_path / "images/img3.png")]
    data = load_data(ResponseDataModule(tmp_path), "test", trained_on)
    assert data.summarize_exclusions()["image_names"] == {
        "copy_of_another": ["img3.png"],
        "trained_on": ["a.png"],
    }


def test_an_algonauts_copy_of_a_test_image_is_excluded_from_the_fit(tmp_path):
    SIMULATORS["algonauts"](tmp_path / "data", SMALL_SIMULATION)
    training = sorted(tmp_path.rglob("train-*.png"))
    image_count = len(load_data(ResponseDataModule(tmp_path / "data"), "fit").stimuli)
    resave_image(next(tmp_path.rglob("test-*.png")), training[0])
    resave_image(training[1], training[2])
    data = load_data(ResponseDataModule(tmp_path / "data"), "fit")
    assert len(data.stimuli) == image_count - 2
    assert sorted(data.recording.subjects[0].repeat_counts.tolist())[-2:] == [1, 2]


def test_nsd_merges_copies_and_matches_exported_files(tmp_path):
    root = tmp_path / "data"
    SIMULATORS["nsd-hdf5"](root, SMALL_SIMULATION)
    before = load_data(ResponseDataModule(root), "fit")
    first, second = before.stimuli[:2]
    with h5py.File(root / STIMULI_PATH, "r+") as file:
        file["imgBrick"][second.row] = pixels = file["imgBrick"][first.row]
    data = load_data(ResponseDataModule(root), "fit")
    assert data.names == [name for name in before.names if name != second.name]
    expected_count = before.recording.subjects[0].repeat_counts[:2].sum()
    assert data.recording.subjects[0].repeat_counts[0] == expected_count
    Image.fromarray(pixels).save(tmp_path / "exported.png")
    (exported,) = open_stimuli({"": tmp_path / "exported.png"})
    assert data.stimuli[0].identities >= {exported.pixel_digest, first.name, second.name}


@pytest.fixture
def scene_root(tmp_path):
    """Scenes b to e, and a resaved copy of e whose name sorts first."""
    rng = np.random.default_rng(0)
    for directory in ("images", "maps"):
        (tmp_path / directory).mkdir()
    for name in "abcde":
        pixels = rng.integers(0, 256, (30, 40, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{name}.png")
        np.save(tmp_path / f"maps/{name}.npy", rng.random((30, 40)))
    resave_image(tmp_path / "images/e.png", tmp_path / "images/a.png")
    return tmp_path


def test_a_resaved_scene_is_predicted_by_its_held_out_head(scene_root):
    scenes = load_data(MeaningDataModule(scene_root), "fit").scenes
    rated = [RatedScene(scene, torch.rand(5, 2), torch.rand(5)) for scene in scenes]
    (head,) = HeadFitter(torch.ones(1).double(), [2], False).fit_heads(rated, False).values()
    format1_head = replace(head, scenes=[hash_file(scene_root / "images/e.png")])
    resave_image(scene_root / "images/c.png", scene_root / "images/c.png")
    scenes = load_data(MeaningDataModule(scene_root), "study").scenes
    assert [head.find_fold(scene) for scene in scenes] == [0, 1, 2, 3]
    assert [format1_head.find_fold(scene) for scene in scenes] == [0, -1, -1, -1]


def test_a_study_pools_the_fixations_on_copies(scene_root):
    (scene_root / "fixations.csv").write_text("scene,x,y\na,5,6\ne,7,8\nb,9,9\n")
    data = load_data(MeaningDataModule(scene_root), "study")
    assert [scene.name for scene in data.scenes] == list("abcd")
    assert data.fixation_data.points["a"].tolist() == [[6, 5], [8, 7]]


def test_a_resaved_scene_is_a_copy(scene_root):
    assert load_data(MeaningDataModule(scene_root), "fit").left_out["copy_of_another"] == ["e"]
    trained_on = [hash_file(scene_root / "images/e.png")]
    data = load_data(MeaningDataModule(scene_root), "test", trained_on)
    assert data.left_out["trained_on"] == ["a", "e"]
    splits = pd.DataFrame({"scene": list("abcde"), "split": ["train"] * 4 + ["test"]})
    splits.to_csv(scene_root / "scenes.csv", index=False)
    assert load_data(MeaningDataModule(scene_root), "fit").names == ["b.png", "c.png", "d.png"]
