"""Mean held-out r of each closed-form config on responses that are pure noise.

python -m benchmarks.noise_scores IMAGE_DIRECTORY [CONFIG ...]
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image

import cli
from benchmarks.timing import print_header, print_row
from datamodules.io.image_files import find_images
from ventralis.config import CONFIG_DIRECTORY

IMAGE_COUNTS = (100, 300, 1000)
_BASELINE = yaml.safe_load((CONFIG_DIRECTORY / "fmri/algonauts_baseline.yaml").read_text())
(_ALEXNET,) = _BASELINE["model"]["init_args"]["backbones"]
# Additional flags per config. Unit selection would reject almost all units of pure noise.
CONFIGS = {
    "fmri/ridge": [],
    "fmri/algonauts_baseline_small": [],
    "fmri/algonauts_baseline": [
        f"--model.backbones={json.dumps([_ALEXNET | {'weights': 'untrained'}])}"
    ],
    "spikes/ridge": [],
    "spikes/resnet18": ["--data.select_units=false"],
    "spikes/sew_resnet18": ["--data.select_units=false", "--model.backbone.weights=untrained"],
    "meaning/dense": [],
    "meaning/clip_fast": [],
    "meaning/clip": [],
}


def write_noise(root: Path, task: str, paths: list[Path], rng: np.random.Generator) -> None:
    """Write Gaussian voxels, Poisson counts in 25 bins, or maps of white noise."""
    (root / "images").mkdir(parents=True)
    for path in paths:
        shutil.copy(path, root / "images")
    if task == "meaning":
        (root / "maps").mkdir()
        for path in paths:
            size = Image.open(path).size[::-1]
            np.save(root / "maps" / f"{path.stem}.npy", rng.uniform(1, 6, size).astype(np.float32))
        return
    pd.DataFrame({"image": [path.name for path in paths]}).to_csv(root / "trials.csv", index=False)
    # Fewer images get more targets, so that the standard error is the same at every size.
    if task == "fmri":
        shape = len(paths), 2_000_000 // len(paths)
        np.save(root / "responses.npy", rng.standard_normal(shape, np.float32))
        return
    np.save(root / "responses.npy", rng.poisson(0.3, (len(paths), 60_000 // len(paths), 25)))
    start_ms = 10 * np.arange(25)
    bins = pd.DataFrame({"start_ms": start_ms, "end_ms": start_ms + 10})
    bins.to_csv(root / "bins.csv", index=False)


def score_noise(config: str, paths: list[Path]) -> str:
    """Format the mean r and its standard error over targets or scenes, and over patches."""
    task = config.partition("/")[0]
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        root, run_dir = Path(directory, "data"), Path(directory, "run")
        write_noise(root, task, paths, np.random.default_rng([len(paths), *config.encode()]))
        flags = f"--data.root={root}", f"--run_dir={run_dir}", "--trainer.enable_progress_bar=false"
        cli.main(["fit", "-c", config, "--report=false", *CONFIGS[config], *flags])
        scores = pd.read_csv(run_dir / "scores.csv")
        summary = json.loads((run_dir / "metrics.json").read_text())
    cells = [f"{summary['mean_r']:+.4f} ± {scores['r'].sem():.4f}"]
    if task == "meaning":
        cells.append(f"patches {summary['patch_r']:+.3f} ± {scores['patch_r'].sem():.3f}")
    return ", ".join(cells)


def main(image_directory: str, *configs: str) -> None:
    paths = list(find_images(Path(image_directory)).values())
    counts = [count for count in IMAGE_COUNTS if count <= len(paths)]
    print_header(["Config", *(f"{count:,} images" for count in counts)])
    for config in configs or CONFIGS:
        print_row([f"`{config}`", *(score_noise(config, paths[:count]) for count in counts)])


if __name__ == "__main__":
    main(*sys.argv[1:])
