"""Simulated scenes, and meaning models that need no download."""

import json
import shutil

import numpy as np
import pandas as pd

import ventralis
from datamodules import MeaningDataModule
from datamodules.simulators import Simulation
from datamodules.simulators.meaning import simulate_meaning
from encoders import MeaningEncoder

# Constructor arguments of MeaningEncoder
DENSE_SETTINGS = {
    "backbones": [{"name": "pixels", "size_px": 32}],
    "dense": True,
    "patch_px": 128,
    "bounded": True,
}
PATCH_SETTINGS = {
    "backbones": [{"name": "pixels", "size_px": 4, "taps": [{"layer": "output", "pool": 1}]}],
    "patch_px": 48,
    "unit_length": False,
}


def simulate_scenes(root, seed=0, scene_count=8):
    """Write the simulator's first `scene_count` scenes to `root`."""
    simulate_meaning(root, Simulation(images=20, seed=seed))
    names = [f"scene{index + 1}" for index in range(scene_count)]
    for path in [*root.glob("images/*"), *root.glob("maps/*")]:
        if path.stem not in names:
            path.unlink()
    for path in (root / "scenes.csv", root / "fixations.csv"):
        pd.read_csv(path).query("scene in @names").to_csv(path, index=False)
    return root


def copy_data(root, directory):
    return shutil.copytree(root, directory / "data")


def fit_meaning(root, run_dir=None, settings=DENSE_SETTINGS, **options):
    model, data = MeaningEncoder(**settings), MeaningDataModule(root)
    return ventralis.fit(model, data, run_dir, verbose=False, **options)


def build_meaning_args(root, run_dir, *flags, command="fit", settings=DENSE_SETTINGS):
    model = json.dumps({"class_path": "encoders.MeaningEncoder", "init_args": settings})
    data_flags = "--data", "datamodules.MeaningDataModule", "--data.root", root
    return [command, "--model", model, *data_flags, "--run_dir", run_dir, *flags]


def read_scene_table(directory, name="scores.csv"):
    return pd.read_csv(directory / name, dtype={"scene": str}).set_index("scene")


def compute_correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]
