"""`numerics.fit_ridge` compared with scikit-learn and himalaya, on simulated data.

    python -m benchmarks.ridge [CASE ...]

Each time covers the fit and the prediction of the held-out rows, from and to NumPy arrays. The
cases of missing values compare Ventralis with itself on complete data. On a GPU, scikit-learn gets
CUDA tensors, and the default cases are a full subject's size and the missing values.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np
import sklearn
import torch
from himalaya.backend import get_backend, set_backend
from himalaya.kernel_ridge import KernelRidgeCV
from himalaya.ridge import RidgeCV as HimalayaRidgeCV
from numpy.typing import NDArray
from scipy.stats import pearsonr
from sklearn.linear_model import RidgeCV

from benchmarks.timing import (
    DEVICE,
    measure_best_time,
    print_header,
    print_row,
    record_gpu_utilization,
)
from numerics import fit_ridge

Matrix = NDArray[np.floating]
Solver = Callable[[Matrix, Matrix, Matrix], Matrix]
ALPHAS = np.logspace(-1, 6, 15)
TEST_ROW_COUNT = 500
# The GPU's driver averages its utilization over up to 1 s.
MIN_UTILIZATION_TIME_S = 3.0


@dataclass(frozen=True)
class Case:
    row_count: int
    feature_count: int
    target_count: int
    heavy_tails: bool = False
    missing_fraction: float = 0.0
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.row_count:,} x {self.feature_count:,} -> {self.target_count:,}"


CASES = {
    "subject": Case(8857, 1536, 6000),
    "subject-heavy": Case(8857, 1536, 6000, heavy_tails=True),
    "narrow": Case(5000, 400, 10000),
    "square-heavy": Case(3000, 2000, 4000, heavy_tails=True),
    "small": Case(800, 200, 1000),
    "wide": Case(2000, 10000, 6000),
    "wide-heavy": Case(1000, 5000, 10000, heavy_tails=True),
    "wide-few-targets": Case(1000, 20000, 100),
    "missing": Case(500, 300, 1500, missing_fraction=0.02),
    "missing-float64": Case(500, 300, 1500, missing_fraction=0.02, dtype="float64"),
    "missing-wide": Case(500, 2000, 1500, missing_fraction=0.02),
}
DEFAULT_NAMES = list(CASES)
CASES["cortex"] = Case(9841, 2048, 39_548)
if DEVICE.type == "cuda":
    DEFAULT_NAMES = ["cortex", "missing", "missing-float64"]


def simulate_case(case: Case) -> tuple[Matrix, Matrix]:
    """Draw features with a power-law spectrum, and targets from pure noise to r of about 0.7."""
    rng = np.random.default_rng(0)
    shape = (case.row_count + TEST_ROW_COUNT, case.feature_count)
    features = rng.standard_normal(shape)
    if case.heavy_tails:
        features = rng.standard_t(3, shape) * rng.lognormal(0, 0.5, (shape[0], 1))
    features = (features * 10 / np.sqrt(np.arange(1, shape[1] + 1))).astype(np.float32)
    signal = features @ rng.standard_normal((shape[1], case.target_count), dtype=np.float32)
    signal *= rng.uniform(0, 1, case.target_count) / signal.std(0)
    signal += rng.standard_normal(signal.shape, dtype=np.float32)
    return features.astype(case.dtype, copy=False), signal.astype(case.dtype, copy=False)


def fit_ventralis(features: Matrix, responses: Matrix, test: Matrix) -> Matrix:
    return fit_ridge(torch.from_numpy(features).to(DEVICE), responses, ALPHAS).predict(test)


def fit_scikit_learn(features: Matrix, responses: Matrix, test: Matrix) -> Matrix:
    model = RidgeCV(alphas=ALPHAS, alpha_per_target=True)
    return np.asarray(model.fit(features, responses).predict(test))


def fit_scikit_learn_tensors(features: Matrix, responses: Matrix, test: Matrix) -> Matrix:
    model = RidgeCV(alphas=ALPHAS, alpha_per_target=True)
    x, y, x_test = (torch.from_numpy(array).to(DEVICE) for array in (features, responses, test))
    with (
        patch.dict(os.environ, SCIPY_ARRAY_API="1"),
        sklearn.config_context(array_api_dispatch=True),
    ):
        return np.asarray(model.fit(x, y).predict(x_test).cpu())


def fit_himalaya(solver: type, features: Matrix, responses: Matrix, test: Matrix) -> Matrix:
    batches = {"n_targets_batch": 5000, "n_alphas_batch": 5, "n_targets_batch_refit": 2000}
    model = solver(alphas=ALPHAS, cv=5, fit_intercept=True, solver_params=batches)
    return np.asarray(get_backend().to_numpy(model.fit(features, responses).predict(test)))


def measure_solver(
    solver: Solver, case: Case, features: Matrix, responses: Matrix
) -> tuple[float, str]:
    """Return the best time in seconds, and a note of the held-out r and the GPU's utilization."""
    train, test = slice(case.row_count), slice(case.row_count, None)
    fit = partial(solver, features[train], responses[train], features[test])
    if DEVICE.type != "cuda":
        (time_s, predicted), note = measure_best_time(fit), ""
    else:
        with record_gpu_utilization() as utilization:
            time_s, deadline = np.inf, time.perf_counter() + MIN_UTILIZATION_TIME_S
            while time.perf_counter() < deadline:
                call_s, predicted = measure_best_time(fit, budget_s=0)
                time_s = min(time_s, call_s)
        note = f", GPU {utilization}"
        torch.cuda.empty_cache()
    return time_s, f"r {pearsonr(predicted, responses[test]).statistic.mean():.4f}{note}"


def compare_libraries(case: Case) -> list[str]:
    """Return the cells of Ventralis, scikit-learn and himalaya's faster solver."""
    features, responses = simulate_case(case)
    measure = partial(measure_solver, case=case, features=features, responses=responses)
    time_s, note = measure(fit_ventralis)
    on_gpu, is_wide = DEVICE.type == "cuda", case.feature_count > case.row_count
    # A GPU can decompose the kernel faster than it computes an SVD of fewer features.
    solvers = [KernelRidgeCV] * (is_wide or on_gpu) + [HimalayaRidgeCV] * (not is_wide)
    peers = (
        measure(fit_scikit_learn_tensors if on_gpu else fit_scikit_learn),
        min(measure(partial(fit_himalaya, solver)) for solver in solvers),
    )
    cells = [f"{peer_s:.3g} s ({peer_s / time_s:.1f}x), {text}" for peer_s, text in peers]
    return [f"{time_s:.3g} s, {note}", *cells]


def compare_missing_values(case: Case) -> list[str]:
    """Return the cells of Ventralis without and with missing training responses."""
    features, responses = simulate_case(case)
    complete_s, complete_note = measure_solver(fit_ventralis, case, features, responses)
    train = responses[: case.row_count]
    train[np.random.default_rng(1).random(train.shape) < case.missing_fraction] = np.nan
    time_s, note = measure_solver(fit_ventralis, case, features, responses)
    return [
        f"{complete_s:.3g} s, {complete_note}",
        f"{case.missing_fraction:.0%}: {time_s:.3g} s ({time_s / complete_s:.1f}x), {note}",
    ]


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    set_backend("torch_cuda" if DEVICE.type == "cuda" else "torch")
    missing_names = [name for name in names if CASES[name].missing_fraction]
    complete_names = [name for name in names if name not in missing_names]
    for table_names, compare, titles in (
        (complete_names, compare_libraries, ["Ventralis", "scikit-learn", "himalaya"]),
        (missing_names, compare_missing_values, ["Complete", "Missing at random"]),
    ):
        if table_names:
            print_header(["Case", "Rows x features -> targets", *titles])
            for name in table_names:
                print_row([name, CASES[name], *compare(CASES[name])])
            print()


if __name__ == "__main__":
    main(sys.argv[1:] or DEFAULT_NAMES)
