"""Poisson units with planted tuning, a preferred category and a latency."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.simulators import tuning

FIRST_MS, LAST_MS = -200, 300
# Mean response latency by area. Unit u is in area u % 3.
LATENCY_MS = {"V4": 60, "IT": 90, "OFC": 120}
CATEGORIES = ("warm", "cool")
# Both rates are divided by noise_sd**2, so less noise means more spikes.
_BASELINE_HZ, _PEAK_HZ = 8.0, 80.0
_RISE_MS = 35.0
_TUNING_GAIN, _CATEGORY_GAIN = 0.5, 0.35
# The SD of a unit's log gain per trial, which is independent of the image.
_LOG_GAIN_SD = 0.15


@dataclass(frozen=True)
class SimulatedSession:
    """Simultaneously recorded units.

    Attributes:
        name: The session's name, such as `day1`.
        trials: A row per trial, with `image` and `category`.
        units: A row per unit, with `target`, `roi`, `latency_ms` and `prefers`.
        counts: (n_trials, n_units, LAST_MS - FIRST_MS) spikes per ms.
    """

    name: str
    trials: pd.DataFrame
    units: pd.DataFrame
    counts: NDArray[np.uint8]


def simulate_spikes(
    root: Path,
    simulation: tuning.Simulation,
    write_sessions: Callable[[Path, list[SimulatedSession]], None],
) -> None:
    """Write `simulation.subjects` sessions, each with different units and a different trial order.

    Each session has three trials fewer than the previous one. `planted.csv` lists the units.
    """
    tuning.mark_simulated(root)
    rng = np.random.default_rng([simulation.seed, 2])
    numbers = {f"scene{number + 1}.png": number for number in range(simulation.images)}
    scenes = tuning.save_scenes(root / "images", numbers, simulation.seed)
    red_minus_blue = np.array([np.mean(1.0 * scene[..., 0] - scene[..., 2]) for scene in scenes])
    categories = (red_minus_blue <= np.median(red_minus_blue)).astype(int)
    images = pd.DataFrame({"image": list(numbers), "category": np.take(CATEGORIES, categories)})
    sessions = []
    for index in range(simulation.subjects):
        name, units = f"day{index + 1}", np.arange(simulation.get_target_count(index))
        latency_ms = np.take([*LATENCY_MS.values()], units % 3) + rng.integers(-10, 11, len(units))
        preferred = rng.integers(2, size=len(units))
        drive = _TUNING_GAIN * tuning.compute_planted_signal(scenes, len(units), rng).clip(-3, 3)
        drive += np.where(categories[:, None] == preferred, _CATEGORY_GAIN, -_CATEGORY_GAIN)
        order = simulation.draw_trial_order(rng)[3 * index :]
        elapsed = (np.arange(FIRST_MS, LAST_MS) - latency_ms[:, None]).clip(0) / _RISE_MS
        evoked_hz = _PEAK_HZ * elapsed * np.exp(1 - elapsed)
        counts = np.empty((len(order), *evoked_hz.shape), np.uint8)
        for trial_index, image_index in enumerate(order):
            gain = np.exp(_LOG_GAIN_SD * rng.standard_normal((len(units), 1)))
            rate_hz = _BASELINE_HZ + np.exp(drive[image_index, :, None]) * evoked_hz
            mean_counts = gain / simulation.noise_sd**2 * rate_hz / 1000
            counts[trial_index] = rng.poisson(mean_counts).clip(max=255)
        labels = {
            "target": [f"{name}:{unit}" for unit in units],
            "roi": np.take(list(LATENCY_MS), units % 3),
            "latency_ms": latency_ms,
            "prefers": np.take(CATEGORIES, preferred),
        }
        sessions.append(SimulatedSession(name, images.iloc[order], pd.DataFrame(labels), counts))
    write_sessions(root, sessions)
    pd.concat(session.units for session in sessions).to_csv(root / "planted.csv", index=False)
