"""Meaning maps compared with the released tool's method, and saliency metrics with pysaliency.

    python -m benchmarks.meaning

The released method is reimplemented on CLIP ViT-B/32 and 192 patches: PNG files, open_clip's
transform, and float32 in batches of 32. The scenes are simulated, at 1024 x 768 px. No time
includes loading a network. Ventralis starts with an empty cache, and checks and hashes the files.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import Ridge
from torch import Tensor

import encoders
import ventralis
from benchmarks.saliency import compute_pysaliency_scores
from benchmarks.timing import create_scratch_directory, measure_best_time, print_header, print_row
from datamodules.simulators import Simulation
from datamodules.simulators.meaning import simulate_meaning
from encoders.meaning.heads import COMMON_HEAD, Head
from numerics.maps import PatchGrid, compute_fixation_density
from numerics.saliency import compute_saliency_scores, correlate_maps

SIZE = (768, 1024)
GRID = PatchGrid(SIZE, 96, 0.35)
SMOOTH_PX = 25
# The slow models get one scene per core, and the fast one enough for a stable time.
SLOW_SCENE_COUNT, FAST_SCENE_COUNT = min(4, torch.get_num_threads()), 8
CLIP = "ViT-B-32-quickgelu", "openai"


def write_scenes(root: Path) -> None:
    """Write enlarged scenes to `slow/`, `fast/` and `train/`, with noise to vary patches."""
    simulate_meaning(root / "small", Simulation(images=20))
    subsets = {
        "slow": range(SLOW_SCENE_COUNT),
        "fast": range(FAST_SCENE_COUNT),
        "train": range(FAST_SCENE_COUNT, FAST_SCENE_COUNT + 3),
    }
    for subset, indices in subsets.items():
        for directory in ("images", "maps"):
            (root / subset / directory).mkdir(parents=True)
        for index in indices:
            name = f"scene{index + 1}"
            scene = Image.open(root / "small" / "images" / f"{name}.png").resize(SIZE[::-1])
            noise = np.random.default_rng(index).normal(0, 4, (*SIZE, 3))
            pixels = (np.array(scene) + noise).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / subset / "images" / f"{name}.jpg", quality=90)
            human_map = Image.fromarray(np.load(root / "small" / "maps" / f"{name}.npy"))
            np.save(root / subset / "maps" / f"{name}.npy", human_map.resize(SIZE[::-1]))


@torch.no_grad()
def time_released_method(root: Path) -> tuple[float, list[Tensor], Ridge]:
    """Return the seconds per scene, the maps, and a head whose fit on these scenes is not timed."""
    model, _, transform = open_clip.create_model_and_transforms(*CLIP)
    scenes = sorted(root.glob("images/*"))
    boxes = [np.s_[y : y + 96, x : x + 96] for y, x in GRID.corners.tolist()]
    start, files, rows = time.perf_counter(), [], []
    for path in scenes:
        pixels = np.array(Image.open(path))
        for box in boxes:
            files.append(root / f"{len(files)}.png")
            Image.fromarray(pixels[box]).save(files[-1])
    for offset in range(0, len(files), 32):
        batch = torch.stack([transform(Image.open(file)) for file in files[offset : offset + 32]])
        rows.append(model.eval().encode_image(batch, normalize=True))
    time_s, embedded = time.perf_counter() - start, torch.cat(rows).double().numpy()
    human_maps = [np.load(root / "maps" / f"{path.stem}.npy") for path in scenes]
    head = Ridge(0.1).fit(
        embedded, [human_map[box].mean() for human_map in human_maps for box in boxes]
    )
    start, maps = time.perf_counter(), []
    for values in head.predict(embedded).reshape(len(scenes), -1):
        total, count = np.zeros((2, *SIZE))
        for box, value in zip(boxes, values, strict=True):
            total[box] += value
            count[box] += 1
        maps.append(torch.from_numpy(gaussian_filter(total / count, SMOOTH_PX)))
    return (time_s + time.perf_counter() - start) / len(scenes), maps, head


def fit_config(config: str, root: Path) -> encoders.MeaningEncoder:
    """Fit a shipped config on the scenes in `train/`."""
    ventralis.fit(f"meaning/{config}", root / "train", root / config, verbose=False)
    return ventralis.load(root / config)


def build_clip_model(head: Ridge) -> encoders.MeaningEncoder:
    """Build `meaning/clip` with the released method's head, so that both give the same maps."""
    spec = encoders.BackboneSpec(
        "open_clip:" + "/".join(CLIP), taps=[encoders.Tap("output", "none")]
    )
    model = encoders.MeaningEncoder([spec], smooth_px=SMOOTH_PX)
    weights, intercepts = torch.tensor(head.coef_)[None], torch.tensor([head.intercept_])
    model.members = [{COMMON_HEAD: Head([], weights, intercepts, torch.zeros(1))}]
    model.is_fitted = True
    return model


def compare_maps(root: Path) -> None:
    write_scenes(root)
    released_s, expected, head = time_released_method(root / "slow")
    print_header(["Model", "Precision", "Scenes/s", "Released way", "Ratio", "Least r of the maps"])
    for config, subset in [("clip", "slow"), ("clip_fast", "slow"), ("dense", "fast")]:
        model = build_clip_model(head) if config == "clip" else fit_config(config, root)
        for backbone in model.pipeline.to(torch.device("cpu")).backbones:
            backbone(torch.zeros(1, backbone.image_px, backbone.image_px, 3, dtype=torch.uint8))
        start = time.perf_counter()
        maps = list(model.predict(root / subset / "images").values())
        time_s = (time.perf_counter() - start) / len(maps)
        r = min(
            correlate_maps(torch.from_numpy(a), b) for a, b in zip(maps, expected, strict=False)
        )
        assert r > (0.999 if config == "clip" else 0.7), (config, r)
        rates = f"{1 / time_s:.3f}", f"{1 / released_s:.3f}", f"{released_s / time_s:.1f}x"
        precision = model.describe()["backbones"][0]["precision"]
        print_row([f"meaning/{config}", precision, *rates, f"{r:.5f}"])


def compare_metrics() -> None:
    generator = torch.Generator().manual_seed(0)
    values = GRID.render_map(1 + 5 * torch.rand(len(GRID), generator=generator), SMOOTH_PX)
    fixations = (torch.rand(20_150, 2, generator=generator) * torch.tensor(SIZE)).long()
    points, others = fixations[:150], fixations[150:]
    arguments = values, compute_fixation_density(SIZE, points, 24), points, others
    compute_pysaliency_scores(*arguments)  # It compiles on first use.
    reference_s, expected = measure_best_time(partial(compute_pysaliency_scores, *arguments))
    ventralis_s, actual = measure_best_time(partial(compute_saliency_scores, *arguments))
    max_error = max(abs(actual[name] - expected[name]) for name in expected)
    assert max_error < 1e-4, (actual, expected)
    print_header(["Work", "Ventralis", "pysaliency", "Ratio", "Largest difference"])
    times = (
        f"{1000 * ventralis_s:.0f} ms",
        f"{1000 * reference_s:.0f} ms",
        f"{reference_s / ventralis_s:.1f}x",
    )
    print_row(["Six metrics of one map", *times, f"{max_error:.1e}"])


def main() -> None:
    with create_scratch_directory() as directory:
        compare_maps(directory)
    print()
    compare_metrics()


if __name__ == "__main__":
    main()
