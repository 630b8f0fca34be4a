"""Draws the README's figure from a finished demo: python docs/images/overview.py DEMO_DIR."""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import cli
from datamodules.simulators import SIMULATORS, Simulation
from ventralis.reports.style import (
    CEILING_COLOR,
    COLORS,
    MEASURED_COLOR,
    MODEL_COLOR,
    use_shared_style,
)
from ventralis.run import RunDirectory


def draw_overview(demo: Path, temporary_directory: Path) -> Figure:
    """Plot one held-out result of each task, from the run directories in `demo`."""
    figure = Figure((10, 2.6), layout="constrained")
    voxels, spikes, scene, meaning = figure.subplots(1, 4, width_ratios=[1, 1.15, 0.9, 0.9])

    rois = RunDirectory(demo / "fmri/fit").read_table("figures/accuracy_by_roi.csv")
    voxels.bar(
        rois["roi"], rois["mean_ceiling_r"], 0.75, color=CEILING_COLOR, label="noise ceiling"
    )
    voxels.bar(rois["roi"], rois["mean_r"], 0.45, color=MODEL_COLOR, label="model")
    voxels.set(title="fMRI voxels", ylabel="Held-out r", ylim=(0, 1.1), yticks=[0, 0.5, 1])
    voxels.legend(ncols=2, loc="upper center", borderpad=0, columnspacing=0.8, handlelength=1)

    with h5py.File(demo / "spikes/fit/heldout.h5") as file:
        ms, measured, predicted = (file[n][:] for n in ("window_end_ms", "measured", "prediction"))
    ranked = np.argsort(predicted[:, 0].mean(1))
    for images, color in zip(np.array_split(ranked, 3), COLORS, strict=False):
        spikes.plot(ms, measured[images, 0].mean(0), "o", ms=2.5, color=color)
        spikes.plot(ms, predicted[images, 0].mean(0), color=color)
    spikes.plot([], "o", ms=2.5, color=MEASURED_COLOR, label="simulated")
    spikes.plot([], color=MEASURED_COLOR, label="predicted")
    spikes.set(title="Spikes, for three groups of images", xlabel="ms", ylabel="Spikes/s")
    spikes.legend(handlelength=1, borderpad=0)

    SIMULATORS["meaning"](temporary_directory, Simulation(images=20, seed=3))
    flags = [
        f"--images={temporary_directory / 'images'}",
        f"--run_dir={temporary_directory / 'run'}",
    ]
    cli.main(["predict", f"--ckpt_path={demo / 'meaning/fit'}", *flags])
    scene.imshow(Image.open(temporary_directory / "images/scene1.png"))
    meaning.imshow(np.load(temporary_directory / "run/maps/scene1.npy"), cmap="inferno")
    for axes, title in ((scene, "A new scene"), (meaning, "Its predicted meaning")):
        axes.set(title=title, anchor="N")
        axes.set_axis_off()
    figure.text(0.995, 0.03, "SIMULATED data, from the demo", ha="right", color=MEASURED_COLOR)
    return figure


if __name__ == "__main__":
    with use_shared_style(), tempfile.TemporaryDirectory() as directory:
        draw_overview(Path(sys.argv[1]), Path(directory)).savefig(
            Path(__file__).with_suffix(".png"), dpi=130
        )
