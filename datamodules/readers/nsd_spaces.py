"""NSD's betas, masks and ROIs, on the fsaverage surface and in each subject's volume."""

import re
from abc import ABC, abstractmethod
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.grids import VolumeGrid
from datamodules.readers import cortex
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.store import extract_betas
from datamodules.readers.cortex import HEMISPHERES, ROI_CLASSES, check_size
from datamodules.readers.nsd_files import get_steps_per_percent, open_session_file, read_map
from numerics.arrays import split_range
from numerics.repeats import compute_moments

# A session's 750 trials of this many targets fit in the CPU's cache as float64.
_TARGETS_PER_BLOCK = 256


class Space(ABC):
    """One subject's betas in `root/.../subjXX/SPACE/VERSION`, within the ROI file `mask_name`."""

    # A session has one file per prefix, with the first of the suffixes that exists.
    _PREFIXES: tuple[str, ...]
    _SUFFIXES: tuple[str, ...]

    def __init__(self, root: Path, betas_directory: Path, mask_name: str) -> None:
        self._nsddata, self._betas_directory = root / "nsddata", betas_directory
        self._subject, self._space = betas_directory.parents[1].name, betas_directory.parent.name
        self._mask_paths = {key: self._get_mask_path(key + mask_name) for key in self._PREFIXES}
        self._masks = {prefix: read_map(path) > 0 for prefix, path in self._mask_paths.items()}
        if not any(mask.any() for mask in self._masks.values()):
            path = self._mask_paths[self._PREFIXES[0]]
            raise InputError(f"The mask {path} selects no targets. Change `data.nsd.mask`.")

    @abstractmethod
    def _get_mask_path(self, stem: str) -> Path:
        """Return the path of the ROI file `stem` in this space."""

    @abstractmethod
    def read_targets(self) -> pd.DataFrame:
        """Read the selected vertices or voxels, with their labels."""

    def find_session_files(self, session_length: int) -> list[list[BetasFile]]:
        """Return the files of sessions 1 to the last on disk, after checking their shapes."""
        names = (path.name for path in self._betas_directory.iterdir())
        matches = (re.search(r"betas_session(\d+)\.", name) for name in names)
        session_count = max((int(match[1]) for match in matches if match), default=1)
        sessions: list[list[BetasFile]] = [[] for _ in range(session_count)]
        for number, (prefix, mask) in product(range(1, session_count + 1), self._masks.items()):
            stem = f"{prefix}betas_session{number:02d}"
            paths = [self._betas_directory / (stem + suffix) for suffix in self._SUFFIXES]
            if not (path := next(filter(Path.is_file, paths), None)):
                raise InputError(
                    f"{paths[0]} (session {number} of {session_count}) is missing. The download "
                    "may be partial. Download it."
                )
            file = open_session_file(path)
            grid = file.grid
            shape = grid.shape if isinstance(grid, VolumeGrid) else (grid.location_count, 1, 1)
            check_size(path, shape, "as its grid", self._mask_paths[prefix], mask.shape)
            check_size(path, file.trial_count, "trials", "a session of the design", session_length)
            sessions[number - 1].append(file)
        return sessions

    def read_sessions(self, sessions: list[list[BetasFile]], units: str) -> StoredTrials:
        """Read the (n_trials, n_targets) betas in `units`: `z` or `percent`."""
        locations = [np.flatnonzero(mask) for mask in self._masks.values()]
        return extract_betas(sessions, locations, partial(_convert_session, units), f"NSD {units}")

    def _read_masked(self, path: Path, prefix: str = "") -> NDArray[Any]:
        """Read a map's values at the targets that the mask for `prefix` selects."""
        values, mask = read_map(path), self._masks[prefix]
        check_size(path, values.shape, "as its grid", self._mask_paths[prefix], mask.shape)
        return np.asarray(values[mask])

    def _get_label_path(self, subject: str, stem: str) -> Path:
        return self._nsddata / "freesurfer" / subject / "label" / f"{stem}.mgz"

    def _read_label_names(self, roi_class: str) -> dict[int, str]:
        path = self._get_label_path(self._subject, roi_class).with_suffix(".mgz.ctab")
        if not path.is_file():
            return dict(enumerate(ROI_CLASSES[roi_class], 1))
        rows = re.findall(r"^\s*(\d+)\s+(\S+)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {int(label): name for label, name in rows}


class SurfaceSpace(Space):
    """fsaverage vertices, left hemisphere first."""

    _PREFIXES, _SUFFIXES = ("lh.", "rh."), (".mgh", ".mgz")

    def _get_mask_path(self, stem: str) -> Path:
        return self._get_label_path("fsaverage", stem)

    def read_targets(self) -> pd.DataFrame:
        """Read the selected vertices, with their labels."""
        tables = []
        for hemisphere, prefix in zip(HEMISPHERES, self._PREFIXES, strict=True):
            vertices = np.flatnonzero(self._masks[prefix])
            table = pd.DataFrame({"target": [f"{prefix}{vertex}" for vertex in vertices]})
            table = table.assign(hemisphere=hemisphere, space="fsaverage", vertex=vertices)
            names_by_class = [self._read_rois(roi_class, prefix) for roi_class in ROI_CLASSES]
            table["roi"] = cortex.join_rois(filter(None, names_by_class), len(table))
            if (path := self._betas_directory / f"{prefix}ncsnr.mgh").is_file():
                table["ncsnr"] = self._read_masked(path, prefix).astype(float)
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def _read_rois(self, roi_class: str, prefix: str) -> list[str]:
        """Read each target's ROI. Native-surface labels map to fsaverage by nearest vertex."""
        if (path := self._get_label_path(self._subject, prefix + roi_class)).is_file():
            transform_directory = self._nsddata / "ppdata" / self._subject / "transforms"
            transform_path = transform_directory / f"{prefix}white-to-fsaverage.mgz"
            nearest_vertices = self._read_masked(transform_path, prefix).astype(int) - 1
            labels = read_map(path).ravel()
            expected = max(len(labels), nearest_vertices.max(initial=0) + 1)
            check_size(path, len(labels), "vertices", transform_path, expected)
            labels = labels[nearest_vertices]
        elif (path := self._get_mask_path(prefix + roi_class)).is_file():
            labels = self._read_masked(path, prefix)
        else:
            return []
        return cortex.get_roi_names(labels, self._read_label_names(roi_class), path)


class VolumeSpace(Space):
    """Voxels named `x_y_z` by their 0-based indices in the NIfTI files."""

    _PREFIXES, _SUFFIXES = ("",), (".hdf5", ".nii.gz", ".nii")

    def _get_mask_path(self, stem: str) -> Path:
        return self._nsddata / "ppdata" / self._subject / self._space / "roi" / f"{stem}.nii.gz"

    def read_targets(self) -> pd.DataFrame:
        """Read the selected voxels, with their labels."""
        names = ["_".join(map(str, voxel)) for voxel in np.argwhere(self._masks[""]).tolist()]
        table = pd.DataFrame({"target": names, "hemisphere": "", "space": self._space})
        mask_path = self._mask_paths[""]
        for hemisphere in HEMISPHERES:
            if (path := mask_path.with_name(f"{hemisphere}.{mask_path.name}")).is_file():
                table.loc[self._read_masked(path) > 0, "hemisphere"] = hemisphere
        names_by_class = [
            cortex.get_roi_names(self._read_masked(path), self._read_label_names(roi_class), path)
            for roi_class in ROI_CLASSES
            if (path := mask_path.with_name(f"{roi_class}.nii.gz")).is_file()
        ]
        table["roi"] = cortex.join_rois(names_by_class, len(table))
        if (path := self._betas_directory / "ncsnr.nii.gz").is_file():
            table["ncsnr"] = self._read_masked(path).astype(float)
        return table


def _convert_session(units: str, file: BetasFile, values: NDArray[np.float32]) -> None:
    for targets in split_range(values.shape[1], _TARGETS_PER_BLOCK):
        _convert_units(values[:, targets], get_steps_per_percent(file.path), units)


def _convert_units(stored: NDArray[np.float32], steps_per_percent: int, units: str) -> None:
    """Convert (n_trials, n_targets) values in place. Constant targets (no data) become NaN."""
    values = stored.astype(np.float64)
    if steps_per_percent != 1:
        values /= steps_per_percent
    values[np.isinf(values)] = np.nan
    values[:, np.fmin.reduce(values) == np.fmax.reduce(values)] = np.nan
    if units == "z":
        counts, means, _, squares, *_ = compute_moments(torch.from_numpy(values))
        values -= means.numpy()
        values /= (squares / counts).sqrt().numpy()
    stored[:] = values
