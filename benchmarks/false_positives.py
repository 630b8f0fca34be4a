"""How often `compare` gives p < 0.05 for two real fits, on new simulated data for every pair.

python -m benchmarks.false_positives [PAIR_COUNT [IMAGE_COUNT ...]]
"""

import logging
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import idctn
from scipy.optimize import brentq
from scipy.stats import pearsonr

import ventralis
from benchmarks.timing import create_scratch_directory, print_header, print_row
from datamodules import ResponseDataModule
from encoders import BackboneSpec, RidgeEncoder, Tap
from encoders.readouts.receptive_fields import Band
from ventralis.studies.base import StudyContext
from ventralis.studies.compare import COMPARISON, Compare

Array = NDArray[np.float64]
Factories = list[Callable[[], RidgeEncoder]]
SIDE_PX, TARGET_COUNT, FOLD_COUNT = 8, 8, 5
# (SIDE_PX, SIDE_PX, 3) SDs of the images' cosine components, which fall as 1 / frequency
SPECTRUM = (1 / (1 + np.hypot(*np.indices((SIDE_PX, SIDE_PX)))))[..., None].repeat(3, 2)
SPECTRUM /= np.linalg.norm(SPECTRUM)
# The components that a rotation by 180 degrees leaves unchanged. Responses depend on these alone.
IS_SYMMETRIC = (np.indices(SPECTRUM.shape)[:2].sum(0) % 2) == 0
PIXELS = [BackboneSpec("pixels", size_px=SIDE_PX, taps=[Tap("output", "none", band="all")])]


class QuadrantRidge(RidgeEncoder):
    """The default ridge on one quadrant of the image. Opposite quadrants are equally good."""

    def __init__(self, quadrant: int) -> None:
        super().__init__(PIXELS, fields={"all": 2})
        self.quadrant = quadrant

    @property
    def bands(self) -> list[Band]:
        """Only the band of `quadrant`."""
        return [super().bands[self.quadrant]]


def simulate_responses(
    rng: np.random.Generator, image_count: int, signal_sd: float, target_count: int = TARGET_COUNT
) -> tuple[Array, Array]:
    """Draw (n, SIDE_PX, SIDE_PX, 3) cosine components and (n, target_count) responses."""
    components = rng.standard_normal((image_count, *SPECTRUM.shape)) * SPECTRUM
    weights = rng.choice([-signal_sd, signal_sd], (SPECTRUM.size, target_count))
    weights = weights * 2**0.5 * IS_SYMMETRIC.reshape(-1, 1)
    noise = rng.standard_normal((image_count, target_count))
    return components, components.reshape(image_count, -1) @ weights + noise


def write_dataset(root: Path, components: Array, responses: Array) -> None:
    """Write the result of `simulate_responses` in the table layout."""
    (root / "images").mkdir()
    names = [f"{index}.png" for index in range(len(responses))]
    for name, pixels in zip(names, idctn(components, axes=(1, 2), norm="ortho"), strict=True):
        values = (128 + 350 * pixels).round().clip(0, 255).astype(np.uint8)
        Image.fromarray(values).save(root / "images" / name)
    pd.DataFrame({"image": names}).to_csv(root / "trials.csv", index=False)
    np.save(root / "responses.npy", responses)


def find_equal_alpha(low_alpha: float, image_count: int, signal_sd: float) -> float:
    """Find the penalty beyond the optimum with the same expected held-out r as `low_alpha`."""
    rng, fits, test_count = np.random.default_rng(1), [], image_count // FOLD_COUNT
    for _ in range(150):
        components, y = simulate_responses(
            rng, image_count - test_count + 10 * test_count, signal_sd
        )
        x, train = components.reshape(len(y), -1), slice(image_count - test_count)
        x = (x - x[train].mean(0)) / np.sqrt(x[train].var(0).sum())
        u, s, vt = np.linalg.svd(x[train], full_matrices=False)
        fits.append((x[train.stop :] @ vt.T, s, u.T @ y[train], y[train.stop :]))

    def compute_mean_r(alpha: float) -> float:
        pairs = [((z * (s / (s**2 + alpha))) @ rotated, y) for z, s, rotated, y in fits]
        predicted, measured = (
            np.array(pairs).swapaxes(0, 1).reshape(2, -1, test_count, TARGET_COUNT)
        )
        return float(pearsonr(predicted, measured, axis=1).statistic.mean())

    expected = compute_mean_r(low_alpha)
    return brentq(lambda alpha: compute_mean_r(alpha) - expected, 2 * low_alpha, 1e4, rtol=1e-3)


def compare_fits(
    factories: Factories, image_count: int, signal_sd: float, seed: list[int]
) -> pd.Series:
    """Simulate data, fit both models, and return the overall row of their comparison."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    options = {"enable_progress_bar": False, "logger": False, "devices": 1}
    with create_scratch_directory() as root:
        rng = np.random.default_rng(seed)
        write_dataset(root, *simulate_responses(rng, image_count, signal_sd))
        data, run_dirs = ResponseDataModule(root, batch_size=image_count), [root / "a", root / "b"]
        for create_model, run_dir in zip(factories, run_dirs, strict=True):
            ventralis.fit(create_model(), data, run_dir, verbose=False, **options)
        result = Compare(run_dirs).run(StudyContext(Trainer(**options), root))
        return result.tables[COMPARISON].iloc[0]


def list_cases(image_count: int) -> Iterator[tuple[str, float, Factories]]:
    """Yield each case's name, its ratio of signal SD to noise SD, and its two model factories."""
    ridge, quadrants = partial(RidgeEncoder, PIXELS), [partial(QuadrantRidge, q) for q in (0, 3)]
    baseline = partial(ridge, alphas=[0], max_axes=image_count // 5, standardise=True)
    yield "Default ridge, least squares on principal axes", 0, [ridge, baseline]
    yield "Alpha 0.3, alpha 300", 0, [partial(ridge, alphas=[alpha]) for alpha in (0.3, 300)]
    alphas = 0.3, find_equal_alpha(0.3, image_count, 1)
    yield f"Alpha 0.3, alpha {alphas[1]:.3g}", 1, [partial(ridge, alphas=[a]) for a in alphas]
    yield "Default ridge on opposite quadrants", 1, quadrants
    yield "Power: default ridge, alpha 0.3", 1, [ridge, partial(ridge, alphas=[0.3])]


def main(pair_count: int = 200, *image_counts: int) -> None:
    titles = ["Models", "Images", "Signal SD", "Mean r", "Mean difference", "Factor", "p < 0.05"]
    print_header(titles)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, context, torch.set_num_threads, [1]) as pool:
        for image_count in image_counts or (100, 300):
            for index, (name, signal_sd, factories) in enumerate(list_cases(image_count)):
                seeds = [[image_count, index, pair] for pair in range(pair_count)]
                table = pd.DataFrame(
                    pool.map(partial(compare_fits, factories, image_count, signal_sd), seeds)
                )
                means = [
                    f"{table[key].mean():.3f}" for key in ("r_a", "difference", "variance_factor")
                ]
                print_row(
                    [name, image_count, signal_sd, *means, f"{(table['p'] < 0.05).mean():.1%}"]
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
