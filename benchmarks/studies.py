"""The speed and memory of `enhance`, and the false-positive rate of `compare`'s test.

    python -m benchmarks.studies

The ensemble has five `fmri/ridge` members, fitted on simulated voxels. The plain loop runs each
member's float32 networks on each pair of an original and an edited image. It is timed on fewer
images, as its cost per image is constant. Neither time includes loading the models.
"""

import copy
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import Tensor

import cli
import encoders
import ventralis
from benchmarks.timing import create_scratch_directory, print_header, print_row
from datamodules import EnsembleSettings, ResponseDataModule
from datamodules.edits import BoundingBox, Contours, Grayscale, InverseOverlay, Overlay
from datamodules.edits.annotations import read_annotations
from datamodules.edits.memory import decode_full_size
from datamodules.images import InMemoryStimulus
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.simulators import SIMULATORS, Simulation
from datamodules.simulators.tuning import draw_scene
from numerics.resampling import compute_resampled_r, draw_resample_counts, run_bootstrap_test
from ventralis.studies.base import StudyContext
from ventralis.studies.edits import Enhance

IMAGE_COUNT, REFERENCE_IMAGE_COUNT, VOXEL_COUNT = 48, 2, 2000
EDITS = BoundingBox(), Contours(), Grayscale(), Overlay(), InverseOverlay()


class TimedEnhance(Enhance):
    loading_s = 0.0

    def load_encoders(self, *args: object) -> None:
        """Load the models, and record how long that took."""
        start = time.perf_counter()
        super().load_encoders(*args)
        self.loading_s = time.perf_counter() - start


def write_scenes(directory: Path, image_count: int, side_px: int) -> Path:
    """Write JPEG files with four polygons each, and return their COCO file."""
    directory.mkdir()
    rng, images, objects = np.random.default_rng(0), [], []
    corners = np.exp(2j * np.pi * np.arange(12) / 12)
    for index in range(image_count):
        name = f"{index:04}.jpg"
        Image.fromarray(draw_scene(index, seed=1)).resize((side_px, side_px)).save(directory / name)
        images.append({"id": index, "file_name": name, "width": side_px, "height": side_px})
        for _ in range(4):
            outline = complex(*rng.uniform(0.25, 0.75, 2)) + corners * rng.uniform(0.05, 0.2, 12)
            polygon = (side_px * outline).view(float).tolist()
            objects.append({"image_id": index, "segmentation": [polygon]})
    path = directory.with_suffix(".json")
    path.write_text(json.dumps({"images": images, "annotations": objects}))
    return path


def fit_ensemble(directory: Path, voxel_count: int, model: encoders.Encoder | str) -> Path:
    root, run_dir = directory / "data", directory / "run"
    SIMULATORS["table"](root, Simulation(images=40, targets=voxel_count, subjects=1))
    data, ensemble = ResponseDataModule(root, folds=2), EnsembleSettings(members=5)
    ventralis.fit(model, data, run_dir, ensemble=ensemble, verbose=False)
    return run_dir


@torch.no_grad()
def time_reference_loop(run: Path, images: Path, coco: Path) -> tuple[float, Tensor]:
    """Return the seconds per image, and the (image_count * edit_count,) mean absolute changes."""
    members = ventralis.load(run).members
    pipeline = members[0].pipeline
    networks = [b.attach_taps(copy.deepcopy(b.network.module)) for b in pipeline.backbones]
    stimuli = open_stimuli(find_images(images))[:REFERENCE_IMAGE_COUNT]
    annotations = read_annotations([coco], [stimulus.name for stimulus in stimuli])

    def predict_pair(member: encoders.Encoder, pair: list[InMemoryStimulus]) -> Tensor:
        taps = []
        for backbone, network in zip(pipeline.backbones, networks, strict=True):
            pixels = torch.stack([image.load_pixels(backbone.image_px) for image in pair])
            taps.append(network(backbone.network.normalize_pixels(pixels)))
        bands = [
            torch.cat([taps[tap.source_index][tap.tap_index].flatten(1) for tap in band], 1)
            for band in pipeline.bands.values()
        ]
        return member(bands)

    start, mean_changes = time.perf_counter(), []
    for stimulus in stimuli:
        image = decode_full_size(stimulus)
        masks = annotations[stimulus.name].render_masks(image.shape[:2])
        for edit in EDITS:
            pair = [
                InMemoryStimulus.from_pixels(stimulus, pixels)
                for pixels in (image, edit(image, masks))
            ]
            before, after = torch.stack([predict_pair(member, pair) for member in members]).mean(0)
            mean_changes.append((after - before).abs().mean())
    return (time.perf_counter() - start) / len(stimuli), torch.stack(mean_changes)


def measure_speed(directory: Path) -> None:
    run = fit_ensemble(directory, VOXEL_COUNT, "fmri/ridge")
    coco = write_scenes(directory / "images", IMAGE_COUNT, 425)
    reference_s, expected = time_reference_loop(run, directory / "images", coco)
    context = StudyContext(Trainer(logger=False, enable_progress_bar=False, devices=1), directory)
    start = time.perf_counter()
    study = TimedEnhance([run], directory / "images", [coco])
    changes: pd.DataFrame = study.run(context).tables["changes.csv"]
    ventralis_s = (time.perf_counter() - start - study.loading_s) / IMAGE_COUNT
    error = abs(changes["mean_abs_change"][: len(expected)] / expected.numpy() - 1).max()
    print_header(["Work", "Precision", "Ventralis", "Plain loop", "Ratio", "Largest difference"])
    precision = study.encoders.describe_models()["backbones"][0]["precision"]
    times = [f"{time_s:.2f} s/image" for time_s in (ventralis_s, reference_s)]
    speedup = f"{reference_s / ventralis_s:.1f}x"
    print_row(["enhance, 5 edits, 5 members", precision, *times, speedup, f"{error:.2%}"])


def measure_memory(directory: Path) -> None:
    """Use a cheap backbone, since only the retained predictions could grow."""
    model = encoders.RidgeEncoder([encoders.BackboneSpec("pixels", size_px=8)])
    run = fit_ensemble(directory, 10_000, model)
    print_header(["Images", "Peak memory of enhance", "Its predictions, if they were kept"])
    for image_count in (100, 800):
        coco = write_scenes(images := directory / f"images{image_count}", image_count, 64)
        flags = ["--ckpt_path", run, "--images", images, "--annotations", coco]
        flags += ["--run_dir", images / "run"]
        command = [sys.executable, cli.__file__, "study", "enhance", *flags]
        # The kernel's peak would include the memory of this process, which the child inherits.
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        peak_mb = 0.0
        while time.sleep(0.05) or process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_mb = max(peak_mb, process.memory_info().rss / 1e6)
        assert process.returncode == 0
        print_row(
            [image_count, f"{peak_mb:,.0f} MB", f"{image_count * 6 * 5 * 10_000 * 4 / 1e6:,.0f} MB"]
        )


def measure_calibration(pair_count: int = 1000, target_count: int = 4) -> None:
    """Simulate pairs of models whose errors are shared by all targets of an ROI."""
    print_header(["Images", "p < 0.05 for equal models", "p < 0.05 for mean r 0.50 against 0.39"])
    rng = np.random.default_rng(0)
    for image_count in (12, 50, 200):
        signal = rng.standard_normal((image_count, pair_count, target_count))
        measured = torch.tensor(signal + rng.standard_normal(signal.shape)).flatten(1)
        errors, rates = rng.standard_normal((2, image_count, pair_count, 1)), []
        counts = draw_resample_counts(image_count, 1000, 0)
        folds = torch.zeros(2, image_count, dtype=torch.long)
        for error_sd in (1, 1.5):
            predicted = torch.tensor(signal + errors * np.reshape([1, error_sd], (2, 1, 1, 1)))
            r = compute_resampled_r(counts, predicted.flatten(2), measured, folds)
            r = r.unflatten(2, (pair_count, target_count)).nanmean(3)
            test = run_bootstrap_test(r[0] - r[1], torch.full((pair_count,), image_count))
            rates.append(f"{(test.p < 0.05).double().mean():.1%}")
        print_row([image_count, *rates])


def main() -> None:
    for measure in (measure_speed, measure_memory):
        with create_scratch_directory() as directory:
            measure(directory)
        print()
    measure_calibration()


if __name__ == "__main__":
    main()
