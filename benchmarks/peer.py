"""The reference script for a subject: a DataLoader, bfloat16 autocast, and himalaya on a kernel.

    python -m benchmarks.peer CONFIG DATA FOLDS OUTPUT_DIRECTORY

It imports nothing of Ventralis. It takes the networks and taps from CONFIG and the folds from the
`heldout.h5` file FOLDS, scores each fold, and fits all images last. All taps share one kernel,
whereas Ventralis fits a model per band.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import open_clip
import pandas as pd
import timm
import torch
import yaml
from himalaya.backend import set_backend
from himalaya.kernel_ridge import KernelRidgeCV
from himalaya.scoring import correlation_score
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.timing import DEVICE

ALPHAS = np.logspace(-3, 4, 15)
SIZE_PX = 224
BATCH_SIZE = 128 if DEVICE.type == "cuda" else 16
RESIZE = v2.Resize((SIZE_PX, SIZE_PX), v2.InterpolationMode.BICUBIC)


class ImageFiles(Dataset):
    """Decodes files to (3, SIZE_PX, SIZE_PX) uint8 tensors."""

    def __init__(self, paths: Sequence[Path], resize: Callable[[Image.Image], Image.Image]) -> None:
        self.paths, self.resize = paths, resize

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image = self.resize(Image.open(self.paths[index]).convert("RGB"))
        return v2.functional.pil_to_tensor(image)


@torch.inference_mode()
def extract_features(
    paths: Sequence[Path],
    extractors: Sequence[Callable[[Tensor], list[Tensor]]],
    resize: Callable[[Image.Image], Image.Image] = RESIZE,
) -> list[Tensor]:
    """Return (len(paths), n_features) per tap, on `DEVICE`. Extractors take RGB from 0 to 1."""
    loader = DataLoader(
        ImageFiles(paths, resize),
        BATCH_SIZE,
        num_workers=min(16, os.cpu_count() or 1),
        pin_memory=DEVICE.type == "cuda",
    )
    batches = []
    for pixels in loader:
        images = pixels.to(DEVICE, non_blocking=True) / 255
        # A CPU without bfloat16 instructions would emulate them, many times slower than float32.
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            batches.append([tap.flatten(1) for extract in extractors for tap in extract(images)])
    return [torch.cat(tap) for tap in zip(*batches, strict=True)]


def load_network(name: str, weights: str) -> tuple[nn.Module, dict[str, Any]]:
    """Return a whole network of timm or OpenCLIP, and a dict with its `mean` and `std`."""
    if name.startswith("open_clip:"):
        architecture, tag = name.removeprefix("open_clip:").split("/")
        pretrained = {"pretrained": tag, "untrained": None}.get(weights, weights)
        model = open_clip.create_model(architecture, pretrained)
        return model, model.visual.preprocess_cfg
    path = None if weights in ("pretrained", "untrained") else weights
    model = timm.create_model(name, weights == "pretrained", checkpoint_path=path)
    return model, timm.data.resolve_model_data_config(model)


def create_extractor(backbone: dict[str, Any]) -> Callable[[Tensor], list[Tensor]]:
    """Return a function from images to the taps of one of a config's `backbones`."""
    model, preprocessing = load_network(backbone["name"], backbone.get("weights", "pretrained"))
    model = getattr(model, "visual", model).eval().to(DEVICE, memory_format=torch.channels_last)
    mean, std = (
        torch.tensor(preprocessing[key], device=DEVICE)[:, None, None] for key in ("mean", "std")
    )
    outputs = {}

    def record_tap(index: int, pool: int | str, _module: Any, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if pool == "class":
            output = output[:, 0]
        elif pool != "none":
            if output.ndim == 3:
                output = output[:, 1:].mT.unflatten(2, (isqrt(output.shape[1]), -1))
            output = adaptive_avg_pool2d(output, pool)
        outputs[index] = output.to(torch.float32, copy=True)

    for index, tap in enumerate(backbone["taps"]):
        layer = model.get_submodule("" if tap["layer"] == "output" else tap["layer"])
        layer.register_forward_hook(partial(record_tap, index, tap["pool"]))

    def extract_taps(images: Tensor) -> list[Tensor]:
        model(((images - mean) / std).contiguous(memory_format=torch.channels_last))
        return [outputs[index] for index in sorted(outputs)]

    return extract_taps


def fit_kernel_ridge(kernel: Tensor, responses: Tensor) -> KernelRidgeCV:
    batches = {"n_targets_batch": 10_000, "n_alphas_batch": 5, "n_targets_batch_refit": 10_000}
    model = KernelRidgeCV(ALPHAS, "precomputed", cv=5, fit_intercept=True, solver_params=batches)
    return model.fit(kernel, responses)


def main(config: Path, root: Path, fold_file: Path, output_directory: Path) -> None:
    start = time.perf_counter()
    warnings.simplefilter("ignore")
    set_backend("torch_cuda" if DEVICE.type == "cuda" else "torch")
    backbones = yaml.safe_load(config.read_text())["model"]["init_args"]["backbones"]
    names = pd.read_csv(root / "trials.csv")["image"]
    with h5py.File(fold_file) as file:
        folds = pd.Series(file["fold"][:], file["image"].asstr()[:])[names].to_numpy()
    extractors = [create_extractor(backbone) for backbone in backbones]
    taps = extract_features([root / "images" / name for name in names], extractors)
    centered_taps = (tap - tap.mean(0) for tap in taps)
    kernel = sum(tap @ tap.T / tap.var(0).sum() for tap in centered_taps) / len(taps)
    responses = torch.from_numpy(np.load(root / "responses.npy")).to(DEVICE)
    features_s, fold_r = time.perf_counter() - start, []
    for fold in np.unique(folds):
        test = torch.from_numpy(folds == fold).to(DEVICE)
        model = fit_kernel_ridge(kernel[~test][:, ~test], responses[~test])
        # `model.predict` would multiply on the CPU, and r does not depend on the intercept.
        predicted = kernel[test][:, ~test] @ model.dual_coef_.to(DEVICE)
        fold_r.append(correlation_score(responses[test], predicted).mean().item())
    output_directory.mkdir()
    torch.save(fit_kernel_ridge(kernel, responses).dual_coef_, output_directory / "model.pt")
    metrics = {"mean_r": np.mean(fold_r), "features_s": features_s}
    (output_directory / "metrics.json").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
