"""The reference script of `whole_job`: a plain float32 timm loop, and himalaya.

    python -m benchmarks.whole_job_peer DATA FOLDS OUTPUT_DIRECTORY

It imports nothing of Ventralis. It takes the folds from the `heldout.h5` file FOLDS.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import h5py
import numpy as np
import timm
import torch
from himalaya.backend import set_backend
from himalaya.kernel_ridge import KernelRidgeCV
from PIL import Image
from scipy.stats import pearsonr
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d
from torchvision import transforms

from benchmarks.timing import DEVICE, USE_RANDOM_WEIGHTS

NETWORK = "resnet18.tv_in1k"
SIZE_PX = 224
POOL_SIZE = 3
ALPHAS = np.logspace(-3, 4, 15)


@torch.inference_mode()
def run_timm_loop(model: torch.nn.Module, paths: list[Path]) -> Tensor:
    config = timm.data.resolve_model_data_config(model)
    transform = transforms.Compose(
        [
            transforms.Resize((SIZE_PX, SIZE_PX), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize(config["mean"], config["std"]),
        ]
    )
    rows = []
    for start in range(0, len(paths), 32):
        images = [transform(Image.open(path).convert("RGB")) for path in paths[start : start + 32]]
        maps = model(torch.stack(images).to(DEVICE))
        rows.append(torch.cat([adaptive_avg_pool2d(tap, POOL_SIZE).flatten(1) for tap in maps], 1))
    return torch.cat(rows).cpu()


def main(root: Path, fold_file: Path, output_directory: Path) -> None:
    start = time.perf_counter()
    warnings.simplefilter("ignore")
    backend = set_backend("torch_cuda" if DEVICE.type == "cuda" else "torch")
    torch.manual_seed(0)  # Random weights then equal Ventralis's.
    network = timm.create_model(
        NETWORK, not USE_RANDOM_WEIGHTS, features_only=True, out_indices=(1, 2, 3, 4)
    )
    features = run_timm_loop(network.eval().to(DEVICE), sorted((root / "images").iterdir()))
    features_s = time.perf_counter() - start
    widths = [POOL_SIZE**2 * channels for channels in network.feature_info.channels()]
    taps = [tap / (len(widths) * tap.var(0).sum()).sqrt() for tap in features.split(widths, 1)]
    features, responses = torch.cat(taps, 1).numpy(), np.load(root / "responses.npy")
    with h5py.File(fold_file) as file:
        fold = file["fold"][:]
    batches = {"n_targets_batch": 5000, "n_alphas_batch": 5, "n_targets_batch_refit": 2000}
    model = KernelRidgeCV(ALPHAS, cv=5, fit_intercept=True, solver_params=batches)
    fold_r = []
    for held_out in (fold == index for index in np.unique(fold)):
        model.fit(features[~held_out], responses[~held_out])
        predicted = backend.to_numpy(model.predict(features[held_out]))
        fold_r.append(pearsonr(predicted, responses[held_out]).statistic)
    output_directory.mkdir()
    torch.save(model.fit(features, responses).dual_coef_, output_directory / "model.pt")
    times_s = {"features_s": features_s, "total_s": time.perf_counter() - start}
    metrics = {"mean_r": float(np.mean(fold_r)), **times_s}
    (output_directory / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
