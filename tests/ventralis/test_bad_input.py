"""Invalid input raises one error that names the cause, before features or results are written."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from datamodules import InputError
from datamodules.io import response_files
from datamodules.io.image_records import IMAGE_RECORD_CACHE_KEY
from encoders import RidgeEncoder
from tests.helpers import (
    DirectoryCreatingPickle,
    build_fit_args,
    fit_pixels,
    run_cli_expecting_error,
    run_cli_process,
    save_data,
    truncate_file,
    write_data,
)
from ventralis.run import RunDirectory


def write_truncated_jpeg(root):
    noise = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)
    Image.fromarray(noise).save(root / "images/img3.png", "JPEG")
    truncate_file(root / "images/img3.png")


def has_cached_features(cache):
    return any(path.name != IMAGE_RECORD_CACHE_KEY for path in cache.glob("features/*"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def build_predict_args(root, checkpoint, run_dir):
    return ["predict", "--ckpt_path", checkpoint, "--images", root / "images", "--run_dir", run_dir]


def create_array_writer(array):
    return lambda root: np.save(root / "responses.npy", array)


def create_text_writer(name, text):
    return lambda root: (root / name).write_text(text)


def create_split_writer(*splits):
    rows = [f"img{index % 20 + 1}.png,{splits[index % len(splits)]}\n" for index in range(40)]
    return create_text_writer("trials.csv", "image,split\n" + "".join(rows))


# A fragment of the error message -> a function that corrupts the data directory
DATA_CORRUPTIONS = {
    "no image called img3.png": lambda root: (root / "images/img3.png").unlink(),
    "img3.png (not an image)": create_text_writer("images/img3.png", "text"),
    "Cannot read 1 of 20 images": lambda root: truncate_file(root / "images/img3.png"),
    "img3.png (image file is truncated": write_truncated_jpeg,
    "has 39 rows but": create_array_writer(np.ones((39, 5))),
    "Transpose the array": create_array_writer(np.ones((5, 40))),
    "shape (40, 5, 3)": create_array_writer(np.ones((40, 5, 3))),
    "infinite value at [0, 0]": create_array_writer(np.full((40, 5), np.inf)),
    "are missing": create_array_writer(np.full((40, 5), np.nan)),
    "not a NumPy array of numbers": create_array_writer(np.array([{}] * 40)),
    "responses.npy is truncated": lambda root: truncate_file(root / "responses.npy"),
    "It holds images, responses.npy": lambda root: (root / "trials.csv").unlink(),
    "It holds images, trials.csv": lambda root: (root / "responses.npy").unlink(),
    "both responses.npy and responses.csv": create_text_writer("responses.csv", "image,a\n"),
    "column called 'image'": create_text_writer("trials.csv", "file\na.png\n"),
    "5 columns but": create_text_writer("targets.csv", "target\na\nb\n"),
    "line 3: 'a' is listed twice": create_text_writer("targets.csv", "target\na\na\nb\nc\nd\n"),
    "Give all trials of an image one split": create_split_writer("train", "train", "test"),
    "line 3: the split is 'dev'": create_split_writer("train", "dev"),
    "no images for fit: 20 marked test": create_split_writer("test"),
    "0 to train on": create_split_writer("val"),
}
INVALID_BACKBONES = {
    "Did you mean resnet18.tv_in1k": {"name": "resnet18.tv_in1"},
    "Unknown backbone 'nothing'": {"name": "nothing"},
    "Did you mean ViT-B-32": {"name": "open_clip:ViT-B32/openai"},
    "one of these tags: openai": {"name": "open_clip:ViT-B-32/nobody"},
    "no weights file absent.pth": {"name": "resnet10t", "weights": "absent.pth"},
    "Cannot load the weights of 'resnet10t'": {"name": "resnet10t", "weights": __file__},
    "no layer 'layer9'": {"taps": [{"layer": "layer9"}]},
    "no class token": {"taps": [{"layer": "layer1", "pool": "class"}]},
    "pool must be at least 1": {"taps": [{"layer": "layer1", "pool": 0}]},
}


@pytest.fixture
def root(tmp_path):
    write_data(tmp_path / "data", 20)
    return tmp_path / "data"


@pytest.mark.parametrize("message", DATA_CORRUPTIONS)
def test_invalid_data_is_rejected(root, tmp_path, empty_cache, message):
    DATA_CORRUPTIONS[message](root)
    with pytest.raises(InputError, match=re.escape(message)):
        fit_pixels(root, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert not has_cached_features(empty_cache)


@pytest.mark.parametrize("message", INVALID_BACKBONES)
def test_invalid_backbone_is_rejected(root, tmp_path, empty_cache, message):
    backbone = {"name": "resnet10t", "weights": "untrained"} | INVALID_BACKBONES[message]
    with pytest.raises(InputError, match=re.escape(message)):
        fit_pixels(root, tmp_path / "run", RidgeEncoder([backbone]))
    assert not (tmp_path / "run").exists()
    assert not has_cached_features(empty_cache)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.folds=21", "20 images are too few for 21 folds"),
        ("--data.folds=1", "at least 2"),
        ("--data.subjects=[s1]", "no subject column"),
        ("--data.root=nowhere", "no directory nowhere"),
        ("--data.rot=x", "rot"),
        ("--model.alphas=[-1]", "Alphas must be"),
        ("--trainer.devices=0", "devices"),
        ("--trainer.strategy=dpp", "dpp"),
    ],
)
def test_invalid_flag_is_rejected(root, tmp_path, flag, message):
    assert message in run_cli_expecting_error(*build_fit_args(root, tmp_path / "run", flag))
    assert not (tmp_path / "run").exists()


@pytest.mark.distributed
def test_error_under_ddp_is_one_line_with_exit_code_1(root, tmp_path):
    (root / "images/img3.png").unlink()
    process = run_cli_process(*build_fit_args(root, tmp_path / "run"), n_ranks=2, check=False)
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert "img3.png" in line


def test_finished_run_is_not_overwritten(root, tmp_path):
    run_dir = tmp_path / "run"
    fit_pixels(root, run_dir)
    expected = read_files(run_dir)
    for args in (build_fit_args(root, run_dir), build_predict_args(root, run_dir, run_dir)):
        assert "finished run" in run_cli_expecting_error(*args)
    assert read_files(run_dir) == expected


def test_failed_run_is_marked_unfinished_and_can_be_repeated(root, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    run_dir = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(response_files, "write_block", raise_disk_full)
        assert "No space left" in run_cli_expecting_error(*build_fit_args(root, run_dir))
    assert (run_dir / "UNFINISHED.txt").exists()
    assert not list(run_dir.glob("*heldout*"))
    assert len(fit_pixels(root, run_dir).scores) == 5
    assert not (run_dir / "UNFINISHED.txt").exists()


def test_locked_run_directory_cannot_be_locked_again(tmp_path):
    with RunDirectory(tmp_path).lock(), pytest.raises(InputError, match="Another run"):
        RunDirectory(tmp_path).lock().__enter__()


def test_incompatible_or_corrupt_checkpoint_is_rejected(root, tmp_path):
    fit_pixels(root, tmp_path / "run")
    path, other_root = tmp_path / "run/model.ckpt", tmp_path / "other"
    checkpoint = torch.load(path, weights_only=True)
    predict_args = build_predict_args(root, path, tmp_path / "predictions")
    other_backbones = "--model.backbones=[{name: pixels, size_px: 16}]"
    assert "other features: size_px" in run_cli_expecting_error(*predict_args, other_backbones)
    trials, responses = write_data(other_root, seed=4)
    save_data(other_root, trials, responses[:, :3])
    message = run_cli_expecting_error("test", "--ckpt_path", path, "--data.root", other_root)
    assert "has 5 targets and the data has 3" in message

    truncate_file(path)
    assert "is truncated" in run_cli_expecting_error(*predict_args)
    metadata = checkpoint["ventralis"]
    for message, content in {
        "could run code": checkpoint | {"extra": DirectoryCreatingPickle(tmp_path / "executed")},
        "not from Ventralis": {"state_dict": {}},
        "Upgrade Ventralis": checkpoint | {"ventralis": metadata | {"format_version": 99}},
        "needs the class": checkpoint | {"ventralis": metadata | {"encoder": "this.s"}},
    }.items():
        torch.save(content, path)
        assert message in run_cli_expecting_error(*predict_args)
    assert not (tmp_path / "executed").exists()
