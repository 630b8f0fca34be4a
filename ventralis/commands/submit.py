"""The command submit, which writes the zip file of the Algonauts 2023 challenge."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from callbacks.provenance import derive_model_provenance
from datamodules.errors import InputError, format_truncated_list
from datamodules.io.files import write_atomically
from datamodules.readers import algonauts
from datamodules.readers.cortex import HEMISPHERES
from encoders import Encoder, load
from ventralis.commands import console, create_parser
from ventralis.run import RunDirectory, create_run_path, files


class _SubjectJob(NamedTuple):
    model: Encoder
    image_paths: list[Path]
    columns: NDArray[np.int64]  # (n_vertices,) into the model's targets
    hemispheres: NDArray[np.str_]  # (n_vertices,)


def run_submit(flags: list[str]) -> None:
    """Predict the test images of every subject in the checkpoints."""
    parser = create_parser("submit")
    parser.add_argument("--ckpt_path", type=Path, nargs="+", action="extend", required=True)
    parser.add_argument("--data.root", dest="root", type=Path, required=True)
    parser.add_argument("--run_dir", type=Path)
    options = parser.parse_args(flags)
    run = RunDirectory(options.run_dir or create_run_path("submit"))
    run.check_writable("submit")
    jobs = _plan_jobs(options.ckpt_path, options.root)
    provenance = derive_model_provenance(*(job.model for job in jobs.values()))
    path, device = run.path / files.SUBMISSION, "cuda" if torch.cuda.is_available() else "cpu"
    with (
        run.lock("submit"),
        write_atomically(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.comment = "\n".join(provenance.labels).encode()
        for subject, job in sorted(jobs.items()):
            predicted = job.model.to(device).predict(job.image_paths).to_numpy(np.float32)
            job.model.cpu()
            for hemisphere in HEMISPHERES:
                columns = job.columns[job.hemispheres == hemisphere]
                with archive.open(f"{subject}/{hemisphere}_pred_test.npy", "w") as file:
                    np.save(file, np.ascontiguousarray(predicted[:, columns]))
    if absent := [f"subj{n:02d}" for n in range(1, 9) if f"subj{n:02d}" not in jobs]:
        names = format_truncated_list(absent, 8)
        print(f"The challenge scores all eight subjects; this zip lacks {names}.")
    console.print_untrained(provenance)
    print(f"The submission{', from SIMULATED data,' * provenance.simulated} is {path}")


def _plan_jobs(ckpt_paths: Sequence[Path], root: Path) -> dict[str, _SubjectJob]:
    """Match each subject of the checkpoints to its directory in `root`."""
    if not (directories := algonauts.find_subjects(root)):
        raise InputError(f"{root} is not an Algonauts 2023 download: it has no subj01, subj02, ...")
    jobs = {}
    for model in map(load, ckpt_paths):
        for subject in model.targets["subject"].unique():
            if subject not in directories or subject in jobs:
                problem = "an earlier checkpoint has too" if subject in jobs else f"{root} lacks"
                raise InputError(
                    f"{model.source_name} has the subject '{subject}', which {problem}."
                )
            directory = directories[subject]
            targets = algonauts.read_targets(directory)
            try:
                columns = model.find_columns(subject, targets["target"]).numpy()
            except InputError as error:
                raise InputError(
                    f"{model.source_name} does not fit {directory}: {error}"
                ) from error
            image_paths = list(algonauts.list_images(directory, "test").values())
            jobs[subject] = _SubjectJob(
                model, image_paths, columns, targets["hemisphere"].to_numpy()
            )
    return jobs
