"""Small data directories, and ways to call the API and the command line."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import pearsonr

import cli
import ventralis
from datamodules import ResponseDataModule
from encoders import RidgeEncoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPOSITORY = Path(__file__).parents[1]
RIDGE_CONFIG = REPOSITORY / "configs" / "fmri" / "ridge.yaml"
# Two bands that need no download. The planted signal is linear in the first.
PIXEL_BACKBONE = {
    "name": "pixels",
    "size_px": 8,
    "taps": [{"layer": "output", "pool": 2}, {"layer": "output", "pool": "none"}],
}
PIXEL_MODEL = {"class_path": "encoders.RidgeEncoder", "init_args": {"backbones": [PIXEL_BACKBONE]}}


def write_images(directory, n_images, seed=0):
    """Write img1.png, img2.png, ... of 2 x 2 colored squares; return names and (n, 12) colors."""
    colors = np.random.default_rng(seed).integers(0, 256, (n_images, 2, 2, 3), dtype=np.uint8)
    names = [f"img{index + 1}.png" for index in range(n_images)]
    directory.mkdir(parents=True, exist_ok=True)
    for name, squares in zip(names, colors, strict=True):
        Image.fromarray(squares.repeat(4, 0).repeat(4, 1)).save(directory / name)
    return names, (colors.reshape(n_images, -1) - 127.5) / 74


def write_data(root, n_images=60, n_targets=5, n_repeats=2, noise_sd=0.1, seed=0):
    """Write a table layout in shuffled order, in which target j follows color value j."""
    names, colors = write_images(root / "images", n_images, seed)
    rng = np.random.default_rng(seed + 1)
    image_indices = rng.permutation(np.repeat(np.arange(n_images), n_repeats))
    responses = colors[image_indices][:, np.arange(n_targets) % 12]
    responses = (responses + noise_sd * rng.standard_normal(responses.shape)).astype(np.float32)
    trials = pd.DataFrame({"image": np.take(names, image_indices)})
    save_data(root, trials, responses)
    return trials, responses


def save_data(root, trials, responses):
    trials.to_csv(root / "trials.csv", index=False)
    np.save(root / "responses.npy", responses)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


class DirectoryCreatingPickle:
    """Reveals whether a pickle was allowed to run code."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def create_pixel_model(**settings):
    return RidgeEncoder([PIXEL_BACKBONE], **settings)


def fit_pixels(root, run_dir=None, model=None, **data_settings):
    data = ResponseDataModule(root, **data_settings)
    return ventralis.fit(model or create_pixel_model(), data, run_dir, verbose=False)


def build_fit_args(root, run_dir, *flags, model=PIXEL_MODEL):
    return ["fit", "--model", json.dumps(model), "--data.root", root, "--run_dir", run_dir, *flags]


def run_cli(*args):
    cli.main([str(arg) for arg in args])


def run_fit_command(root, run_dir, *flags, **model):
    run_cli(*build_fit_args(root, run_dir, *flags, **model))
    return run_dir


def run_cli_expecting_error(*args):
    """Return the message of a command that must fail."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*args)
    assert isinstance(exit_info.value.code, str)
    return exit_info.value.code


def build_command(*args):
    return [sys.executable, str(REPOSITORY / "cli.py"), *map(str, args)]


def run_cli_process(*args, n_ranks=1, check=True):
    if n_ranks == 1:
        return _run_subprocess(args, check)
    if torch.cuda.is_available():
        return _run_as_nodes(args, n_ranks, check)
    return _run_subprocess([*args, f"--trainer.devices={n_ranks}", "--trainer.strategy=ddp"], check)


def _run_as_nodes(args, node_count, check):
    """NCCL lets ranks share one GPU if each reports a different host."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address, port = server.getsockname()
    flags = [*args, f"--trainer.num_nodes={node_count}", "--trainer.strategy=ddp"]
    rendezvous = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "NCCL_SOCKET_IFNAME": "lo"}

    def run_node(rank):
        return _run_subprocess(flags, check, NODE_RANK=rank, NCCL_HOSTID=rank, **rendezvous)

    with ThreadPoolExecutor(node_count) as pool:
        rank_zero_result, *_ = pool.map(run_node, map(str, range(node_count)))
    return rank_zero_result


def _run_subprocess(args, check, **variables):
    options = {"capture_output": True, "text": True, "timeout": 900, "env": os.environ | variables}
    result = subprocess.run(build_command(*args), check=False, **options)
    assert not (check and result.returncode), result.stderr[-3000:]
    return result


def read_metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def read_scores(run_dir):
    return pd.read_csv(run_dir / "scores.csv", dtype={"target": str}).set_index("target")


def read_matrix(path, name="prediction", columns="target"):
    with h5py.File(path) as file:
        return pd.DataFrame(file[name][:], file["image"].asstr()[:], file[columns].asstr()[:])


def compute_reference_r(predicted, measured, fold):
    """Average SciPy's r over the folds, weighted by each fold's size minus 1."""
    masks = [fold == number for number in np.unique(fold)]
    r = [pearsonr(predicted[mask], measured[mask]).statistic for mask in masks]
    return np.average(r, 0, [mask.sum() - 1 for mask in masks])


def read_folds(path):
    with h5py.File(path) as file:
        return pd.Series(file["fold"][:], file["image"].asstr()[:])
