"""Simulated scenes whose objects determine the meaning ratings and attract the fixations."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from datamodules.io.tables import write_table
from datamodules.simulators.tuning import Simulation, create_parent, mark_simulated
from numerics.maps import PatchGrid, create_center_bias_map, create_disc_mask

SIZE = (240, 320)
_FIXATIONS_PER_VIEWING = 15
# A patch's rating is the background rating plus the gain times its coverage by objects.
_BACKGROUND_RATING, _COVERAGE_GAIN = 1.5, 4.0
# The SD of one patch's rating, in scale steps, at noise_sd=1.
_RATING_SD = 0.4


def simulate_meaning(root: Path, simulation: Simulation) -> None:
    """Write scenes, maps, categories and fixations. Each subject views a scene `repeats` times.

    Meaning is the local coverage by warm-colored, checkered discs on a cool-colored background.
    """
    mark_simulated(root)
    names = [f"scene{number + 1}" for number in range(simulation.images)]
    grid, center_bias = PatchGrid(SIZE, 48, 0.5), create_center_bias_map(SIZE, (0.5, 0.5))
    fixations = []
    for number, name in enumerate(names):
        rng = np.random.default_rng([simulation.seed, 2, number])
        pixels, object_mask = _draw_scene(rng)
        Image.fromarray(pixels).save(create_parent(root / f"images/{name}.png"), compress_level=1)
        coverage = grid.pool_cells(object_mask[None].float())[:, 0]
        noise = _RATING_SD * simulation.noise_sd * torch.from_numpy(rng.standard_normal(len(grid)))
        ratings = (_BACKGROUND_RATING + _COVERAGE_GAIN * coverage + noise).clamp(1, 6)
        np.save(create_parent(root / f"maps/{name}.npy"), grid.render_map(ratings, 8).numpy())
        density = (0.02 + grid.render_map(coverage, 4).clamp(min=0) ** 2) * center_bias
        fixations.append(_draw_fixations(name, density.double().numpy(), simulation, rng))
    categories = np.resize(["indoor", "outdoor"], simulation.images)
    write_table(pd.DataFrame({"scene": names, "category": categories}), root / "scenes.csv")
    write_table(pd.concat(fixations), root / "fixations.csv")


def _draw_scene(rng: np.random.Generator) -> tuple[NDArray[np.uint8], torch.Tensor]:
    """Return (height, width, 3) pixels, and the (height, width) mask of the objects."""
    y, x = np.indices(SIZE)
    top, bottom = rng.uniform([30, 70, 110], [90, 150, 200], (2, 3))
    pixels = top + (bottom - top) * (y / SIZE[0])[..., None] + rng.normal(0, 2, (*SIZE, 1))
    object_mask = torch.zeros(SIZE, dtype=torch.bool)
    for _ in range(rng.integers(3, 7)):
        row, column = rng.uniform(0.1, 0.9, 2) * SIZE
        disc_mask = create_disc_mask(SIZE, column, row, rng.uniform(18, 40))
        cell_px = rng.integers(4, 9)
        light = rng.uniform([210, 120, 20], [255, 230, 90])
        dark = rng.uniform([120, 0, 0], [180, 50, 50])
        checkerboard = np.where(((x // cell_px + y // cell_px) % 2)[..., None], light, dark)
        pixels = np.where(disc_mask.numpy()[..., None], checkerboard, pixels)
        object_mask |= disc_mask
    return pixels.clip(0, 255).astype(np.uint8), object_mask


def _draw_fixations(
    scene_name: str, density: NDArray[np.float64], simulation: Simulation, rng: np.random.Generator
) -> pd.DataFrame:
    """Sample one scene's fixations from an unnormalized (height, width) `density`."""
    shape = simulation.subjects, simulation.repeats, _FIXATIONS_PER_VIEWING
    subjects, _, indices = np.indices(shape).reshape(3, -1) + 1
    probabilities = density.ravel() / density.sum()
    y, x = np.divmod(rng.choice(density.size, len(indices), p=probabilities), SIZE[1])
    columns = {"scene": scene_name, "subject": subjects, "index": indices, "x": x, "y": y}
    return pd.DataFrame(columns).assign(duration_ms=rng.gamma(6, 45, len(indices)).round())
