"""Simulated vertices in the Algonauts 2023 layout."""

from pathlib import Path
from typing import Any

import numpy as np

from datamodules.readers.cortex import HEMISPHERES, ROI_CLASSES, format_nsd_name
from datamodules.readers.grids import VERTEX_COUNTS
from datamodules.simulators import tuning

_FSAVERAGE_VERTICES = VERTEX_COUNTS["fsaverage"]


def simulate_algonauts(
    root: Path, simulation: tuning.Simulation, has_test_data: bool = False
) -> None:
    """Write subjects that share 25% of their training images, with 20% as many test images.

    In each ROI class, the labels 1, 2 and 3 correspond to `tuning.PROPERTIES`. `has_test_data`
    selects the layout after the challenge, with `train_data/` and `test_data/`.
    """
    rng, image_count = np.random.default_rng([simulation.seed, 1]), simulation.images
    nsd_ids = rng.permutation(simulation.subjects * (image_count + image_count // 5))
    vertices = np.sort(rng.choice(_FSAVERAGE_VERTICES, simulation.targets, replace=False))
    mean_noise_sd = simulation.noise_sd / np.sqrt(simulation.repeats)
    for index, subject_ids in enumerate(np.split(nsd_ids, simulation.subjects)):
        directory = root / ("train_data" * has_test_data) / f"subj{index + 1:02d}"
        tuning.mark_simulated(directory)
        subject_ids[: image_count // 4] = nsd_ids[: image_count // 4]
        splits = {"training": subject_ids[:image_count], "test": subject_ids[image_count:]}
        scenes = []
        for split, split_ids in splits.items():
            numbers = {
                f"{split[:5]}-{row:04d}_{format_nsd_name(nsd_id)}.png": nsd_id
                for row, nsd_id in enumerate(sorted(split_ids), 1)
            }
            image_directory = directory / f"{split}_split" / f"{split}_images"
            scenes += tuning.save_scenes(image_directory, numbers, simulation.seed)
        target_count = simulation.get_target_count(index)
        signal = tuning.compute_planted_signal(scenes, target_count, rng)
        columns_by_hemisphere = np.split(np.arange(target_count), [target_count // 2 - 1])
        arrays: dict[str, Any] = {}
        for hemisphere, columns in zip(HEMISPHERES, columns_by_hemisphere, strict=True):
            values = tuning.add_noise(signal.take(columns, 1), mean_noise_sd, rng)
            for split, responses in zip(splits, np.split(values, [image_count]), strict=True):
                arrays[f"{split}_split/{split}_fmri/{hemisphere}_{split}_fmri"] = responses
            ceiling = np.full(len(columns), 1 / (1 + mean_noise_sd**2))
            arrays[f"test_split/noise_ceiling/{hemisphere}_noise_ceiling"] = ceiling
            mask = np.zeros(_FSAVERAGE_VERTICES, int)
            mask[vertices[: len(columns)]] = 1 + columns % 2
            arrays[f"roi_masks/{hemisphere}.all-vertices_fsaverage_space"] = mask
            for roi_class in ("floc-places", "streams"):
                arrays[f"roi_masks/{hemisphere}.{roi_class}_challenge_space"] = 1 + columns % 3
                names = ["Unknown", *ROI_CLASSES[roi_class]]
                arrays[f"roi_masks/mapping_{roi_class}"] = dict(enumerate(names))
        for stem, array in arrays.items():
            np.save(tuning.create_parent(directory / f"{stem}.npy"), array)
        if has_test_data:
            test_directory = root / "test_data" / directory.name / "test_split"
            (directory / "test_split").rename(tuning.create_parent(test_directory))
