"""Every command with its shipped config, on simulated data of two sizes.

    python -m benchmarks.commands [SCALE ...]

Each runs as a process with an empty cache, and then through `cli.main` with the filled
cache. No other tool has these commands, so a row's baseline is the same row at a tenth of the size.
"""

import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.processes import save_photos, time_cli_call, time_cli_process
from benchmarks.timing import create_scratch_directory, print_header, print_row

# At scale 1
IMAGE_COUNT, VOXEL_COUNT, UNIT_COUNT, SCENE_COUNT, NEW_IMAGE_COUNT = 33, 700, 17, 4, 5
TRAINED_CONFIGS = ("algonauts_baseline", "roi_transformer", "finetune", "factorized", "vmamba")
EDIT_FLAGS = "--ckpt_path {fmri} --images {new} --annotations {coco}"
# Keyed by the name of the run directory
COMMANDS = {
    **{
        name: command
        for task, config in (("fmri", "ridge"), ("spikes", "ridge"), ("meaning", "dense"))
        for name, command in {
            task: f"fit -c {task}/{config} --data.root {{{task}_data}}",
            f"{task}_test": f"test --ckpt_path {{{task}}} --data.root {{{task}_data}}",
            f"{task}_predict": f"predict --ckpt_path {{{task}}} --images {{new}}",
        }.items()
    },
    **{
        name: f"fit -c fmri/{name}_small --data.root {{fmri_data}} --trainer.max_epochs=1"
        for name in TRAINED_CONFIGS
    },
    "compare": "compare {fmri} {algonauts_baseline}",
    "enhance": f"study enhance {EDIT_FLAGS}",
    "faces": f"study faces {EDIT_FLAGS}",
    "words": "study words --ckpt_path {fmri} --images {new}",
    "optimize": f"study optimize {EDIT_FLAGS} --roi colour --edit overlay",
    "holdout": "study holdout -c fmri/ridge --data.root {fmri_data} --categories cat --folds 0",
    "layers": "study layers --data.root {spikes_data} --networks '[{{name: resnet18.tv_in1k}}]'",
    "attention": "study attention --ckpt_path {meaning} --data.root {meaning_data} --sigma_px 10",
    "diffeomorph": "study diffeomorph --ckpt_path {meaning} --data.root {meaning_data}",
}


def write_inputs(directory: Path, scale: int) -> dict[str, Path]:
    paths = {name: directory / name for name in ("fmri_data", "spikes_data", "meaning_data", "new")}
    sizes = {
        "table": ("fmri_data", IMAGE_COUNT * scale, VOXEL_COUNT * scale),
        "spikes-table": ("spikes_data", IMAGE_COUNT * scale, UNIT_COUNT * scale),
        "meaning": ("meaning_data", max(20, SCENE_COUNT * scale), VOXEL_COUNT),
    }
    for data_format, (name, image_count, target_count) in sizes.items():
        size = f"--images={image_count}", f"--targets={target_count}", "--subjects=1"
        time_cli_call("simulate", data_format, paths[name], *size)
    for name in ("fmri_data", "spikes_data"):
        trials = pd.read_csv(paths[name] / "trials.csv")
        trials["split"] = trials["image"].str.endswith("0.png").map({True: "test", False: "train"})
        trials.to_csv(paths[name] / "trials.csv", index=False)
    labels = pd.DataFrame({"image": sorted(set(trials["image"])), "objects": ""})
    labels.loc[::3, "objects"] = "cat"
    labels.to_csv(paths["fmri_data"] / "images.csv", index=False)
    scenes = sorted((paths["meaning_data"] / "images").iterdir())
    splits = ["test" if index % 5 == 0 else "train" for index in range(len(scenes))]
    table = pd.DataFrame({"scene": [path.stem for path in scenes], "split": splits})
    table.to_csv(paths["meaning_data"] / "scenes.csv", index=False)

    save_photos(paths["new"], image_ids := range(10**6, 10**6 + NEW_IMAGE_COUNT * scale))
    face = [200, 200, 2, 215, 185, 2, 185, 185, 2] + [0] * 42
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in image_ids],
        "annotations": [
            {"image_id": n, "bbox": [140, 130, 120, 160], "keypoints": face} for n in image_ids
        ],
    }
    (directory / "coco.json").write_text(json.dumps(coco))
    return paths | {"coco": directory / "coco.json"}


def time_commands(directory: Path, scale: int) -> Iterator[tuple[str, str]]:
    paths = write_inputs(directory, scale)
    for name, command in COMMANDS.items():
        args, paths[name] = (
            [word.format(**paths) for word in shlex.split(command)],
            directory / name,
        )
        with create_scratch_directory() as warm_directory:
            cold_cost = time_cli_process(*args, "--run_dir", paths[name])
            warm_s = time_cli_call(*args, "--run_dir", warm_directory / "run")
            yield name, f"{cold_cost} | {warm_s:.1f} s"
    report = "report", paths["fmri"]
    yield "report", f"{time_cli_process(*report)} | {time_cli_call(*report):.1f} s"


def main(scales: list[int]) -> None:
    print_header(["Scale", "Command", "Process, cold cache", "Python, warm cache"])
    print_row(["", "--help", time_cli_process("--help"), ""])
    for scale in scales:
        with create_scratch_directory() as directory:
            for name, cells in time_commands(directory, scale):
                print_row([scale, name, cells])


if __name__ == "__main__":
    main([int(scale) for scale in sys.argv[1:]] or [1, 10])
