"""Simulated betas with BIDS events, as NIfTI, GIFTI, CIFTI or GLMsingle files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.grids import CiftiGrid, Grid, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.readers.grids import VERTEX_COUNTS
from datamodules.simulators import tuning
from datamodules.simulators.betas_files import write_betas

BETAS_FORMATS = (
    *("bids-nifti", "bids-gifti", "bids-cifti"),
    *("glmsingle-hdf5", "glmsingle-mat", "glmsingle-npy"),
)
_VOXEL_SIZE_MM = 3.0
_TRIAL_DURATION_S = 4.0
# By the end of a file's name: its grid, and the locations of its share of the targets
_Parts = dict[str, tuple[Grid, NDArray[np.intp]]]


def simulate_bids(root: Path, simulation: tuning.Simulation, file_format: str) -> None:
    """Write subjects with two sessions of two runs. Each ROI is named after its tuning."""
    tuning.mark_simulated(root)
    rng = np.random.default_rng([simulation.seed, 1])
    numbers = {f"scene{number + 1}.png": number for number in range(simulation.images)}
    scenes = tuning.save_scenes(root / "stimuli", numbers, simulation.seed)
    for index in range(simulation.subjects):
        order = simulation.draw_trial_order(rng)
        signal = tuning.compute_planted_signal(scenes, simulation.get_target_count(index), rng)
        session, run = np.divmod(4 * np.arange(len(order)) // len(order), 2)
        names = np.take(list(numbers), order)
        trials = pd.DataFrame({"stim_file": names, "session": session + 1, "run": run + 1})
        values = tuning.add_noise(signal[order], simulation.noise_sd, rng)
        rois = np.resize(tuning.PROPERTIES, values.shape[1]).tolist()
        write_subject(root, f"sub-{index + 1:02d}", trials, values, rois, file_format)


def write_subject(
    root: Path,
    subject: str,
    trials: pd.DataFrame,
    values: NDArray[Any],
    rois: list[str],
    file_format: str,
) -> None:
    """Write one subject's events, betas and an atlas named `SUBJECT_*dseg.*`.

    Args:
        root: The data directory.
        subject: A name such as `sub-01`.
        trials: `stim_file`, `session` and `run` of each trial, in chronological order.
        values: (n_trials, n_targets) betas.
        rois: (n_targets,) ROI names.
        file_format: One of `BETAS_FORMATS`. GLMsingle's have a file per session, and its .npy
            holds only the voxels of the atlas.
    """
    parts = _create_parts(file_format, len(rois))
    labels, names = pd.factorize(pd.Series(rois))
    atlases = _fill_grids(parts, labels[None] + 1)
    for suffix, (grid, _) in parts.items():
        stem = root / "derivatives" / subject / f"{subject}{suffix.partition('.')[0]}_dseg"
        _write_atlas(tuning.create_parent(stem), atlases[suffix], grid, ["unknown", *names])
    if file_format == "glmsingle-npy":
        parts = {"": (VectorGrid(len(rois)), np.arange(len(rois)))}
    trials = trials.reset_index(drop=True)
    for session, session_trials in trials.groupby("session"):
        directory, paths = Path(subject, f"ses-{session}"), {}
        for run, run_trials in session_trials.groupby("run"):
            stem = directory / "func" / f"{subject}_ses-{session}_task-images_run-{run}"
            _write_events(root / f"{stem}_events.tsv", run_trials["stim_file"].tolist())
            paths[f"{stem}{{}}_betas.{{}}"] = run_trials.index
        if file_format.startswith("glmsingle"):
            extension = file_format.removeprefix("glmsingle-")
            paths = {f"{directory}/TYPED_FITHRF_GLMDENOISE_RR.{extension}": session_trials.index}
        for template, rows in paths.items():
            for suffix, betas in _fill_grids(parts, values[rows]).items():
                path = root / "derivatives" / template.format(*suffix.split(".", 1))
                write_betas(path, betas, parts[suffix][0])


def _create_parts(file_format: str, target_count: int) -> _Parts:
    halves = np.array_split(np.arange(target_count), 2)
    if file_format == "bids-gifti":
        vertex_count = VERTEX_COUNTS["fsaverage5"]
        return {
            f"_hemi-{side}_space-fsaverage5.func.gii": (
                SurfaceGrid(vertex_count, f"{side.lower()}h"),
                np.linspace(0, vertex_count - 1, len(half)).astype(np.intp),
            )
            for side, half in zip("LR", halves, strict=True)
        }
    if file_format == "bids-cifti":
        from nibabel.cifti2.cifti2_axes import BrainModelAxis

        left, right = (
            BrainModelAxis.from_surface(half, VERTEX_COUNTS["fsLR"], f"Cortex{side}")
            for side, half in zip(("Left", "Right"), halves, strict=True)
        )
        return {"_space-fsLR.dscalar.nii": (CiftiGrid(left + right), np.arange(target_count))}
    side = int(np.ceil(target_count ** (1 / 3))) + 2
    shape = side, side + 1, side + 2
    distances = np.square(np.indices(shape).T - (np.array(shape) - 1) / 2).sum(-1).T
    ball = np.sort(distances.argsort(None, kind="stable")[:target_count])
    return {".nii.gz": (VolumeGrid(shape, np.diag([*[_VOXEL_SIZE_MM] * 3, 1])), ball)}


def _fill_grids(parts: _Parts, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Distribute (n, n_targets) `values` over an (n, n_locations) array of zeros per part."""
    arrays, start = {}, 0
    for suffix, (grid, locations) in parts.items():
        arrays[suffix] = np.zeros((len(values), grid.location_count), np.float32)
        arrays[suffix][:, locations] = values[:, start : start + len(locations)]
        start += len(locations)
    return arrays


def _write_events(path: Path, images: list[str]) -> None:
    """Write a run that starts with a blank."""
    onsets = _TRIAL_DURATION_S * np.arange(len(images) + 1)
    events = pd.DataFrame({"onset": onsets, "duration": 1.0, "stim_file": ["n/a", *images]})
    events.to_csv(tuning.create_parent(path), sep="\t", index=False)


def _write_atlas(stem: Path, labels: NDArray[Any], grid: Grid, names: list[str]) -> None:
    """Write (1, n_locations) `labels`, which index `names`."""
    from nibabel.cifti2 import cifti2, cifti2_axes
    from nibabel.gifti import gifti

    if isinstance(grid, CiftiGrid):
        table = {key: (name, (0, 0, 0, 1)) for key, name in enumerate(names)}
        axes = cifti2_axes.LabelAxis(["rois"], table), grid.axis
        cifti2.Cifti2Image(labels, axes).to_filename(f"{stem}.dlabel.nii")
    elif isinstance(grid, SurfaceGrid):
        array = gifti.GiftiDataArray(labels[0].astype(np.int32), "NIFTI_INTENT_LABEL")
        image = gifti.GiftiImage(darrays=[array])
        for key, name in enumerate(names):
            label: Any = gifti.GiftiLabel(key)
            label.label = name
            image.labeltable.labels.append(label)
        image.to_filename(f"{stem}.label.gii")
    else:
        write_betas(Path(f"{stem}.nii.gz"), labels, grid)
        rows = pd.DataFrame({"index": range(len(names)), "name": names})[1:]
        rows.to_csv(f"{stem}.tsv", sep="\t", index=False)
