"""Simulated voxels in the table layout."""

from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.readers.table import write_table_layout
from datamodules.simulators import tuning


def simulate_table(root: Path, simulation: tuning.Simulation) -> None:
    """Write subjects that see the same images. Each ROI is named after its voxels' tuning."""
    tuning.mark_simulated(root)
    rng = np.random.default_rng([simulation.seed, 1])
    numbers = {f"scene{number + 1}.png": number for number in range(simulation.images)}
    scenes = tuning.save_scenes(root / "images", numbers, simulation.seed)
    trials, targets, responses = [], [], []
    for index in range(simulation.subjects):
        name, voxels = f"subj{index + 1:02d}", np.arange(simulation.get_target_count(index))
        order = simulation.draw_trial_order(rng)
        signal = tuning.compute_planted_signal(scenes, len(voxels), rng)
        values = tuning.add_noise(signal[order], simulation.noise_sd, rng)
        responses.append(np.pad(values, ((0, 0), (0, 2 * index)), constant_values=np.nan))
        trials.append(pd.DataFrame({"image": np.take(list(numbers), order), "subject": name}))
        labels = {"target": [f"voxel{voxel}" for voxel in voxels], "subject": name}
        targets.append(pd.DataFrame(labels).assign(roi=np.take(tuning.PROPERTIES, voxels % 3)))
    write_table_layout(root, pd.concat(trials), np.vstack(responses), pd.concat(targets))
