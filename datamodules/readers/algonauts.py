"""The Algonauts 2023 challenge data: the whole download, or one subject's directory."""

import re
from collections import ChainMap
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.copies import merge_copies
from datamodules.errors import InputError
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.readers import ReadOptions, cortex
from datamodules.readers.arrays import StoredTrials, open_array, read_label_names
from datamodules.readers.cortex import HEMISPHERES, check_size
from datamodules.recording import SubjectTrials, Trials

_IMAGE_NAME_PATTERN = re.compile(r"(?:train|test)-(\d+)_nsd-(\d+)\.\w+")


def find_subjects(root: Path) -> dict[str, Path]:
    """Return the subjects' directories by name; empty if `root` holds no Algonauts data."""
    if (root / "training_split").is_dir():
        return {root.resolve().name: root}
    roots = root, root / "algonauts_2023_challenge_data"
    parents = [path / name for path in roots for name in ("", "train_data")]
    parents = [parent for parent in parents if any(parent.glob("subj[0-9][0-9]/*_split"))]
    return cortex.find_subject_directories(parents[0]) if parents else {}


def locate_data(directory: Path, split: str, content: str) -> Path:
    """Return the directory `content`, such as `test_fmri`, of a subject's `split`.

    The download after the challenge has `train_data/subj01` and `test_data/subj01/test_split`.
    """
    path = directory / f"{split}_split" / content
    # A subject's directory may be a symlink, or be given as `.`.
    for subject in (directory.absolute(), directory.resolve()):
        other = subject.parent.parent / "test_data" / subject.name / f"{split}_split" / content
        if subject.parent.name == "train_data" and other.is_dir() and not path.is_dir():
            return other
    return path


class AlgonautsReader(cortex.SubjectDirectoryReader):
    """Reads the training split, and the test split's responses where they are present."""

    description = "an Algonauts 2023 download"
    find_subjects = staticmethod(find_subjects)

    def read_subjects(self, directories: dict[str, Path], options: ReadOptions) -> Trials:
        """Read the subjects. A test image of any subject is excluded from all training data."""
        training = {name: list_images(path, "training") for name, path in directories.items()}
        test = {
            name: list_images(path, "test") if _has_test_split(path) else {}
            for name, path in directories.items()
        }
        paths = dict(sorted(ChainMap(*training.values(), *test.values()).items()))
        stimuli, index_by_name, copies = merge_copies(open_stimuli(paths, public_names=True))
        test_indices = {index_by_name[image] for images in test.values() for image in images}
        test_names = {image for image, index in index_by_name.items() if index in test_indices}

        subjects, withheld = [], []
        for name, directory in directories.items():
            targets, row_count = read_targets(directory), len(training[name])
            stored = [_open_responses(directory, "training", row_count, targets)]
            indices = [-1 if key in test_names else index_by_name[key] for key in training[name]]
            withheld += [f"{name}/{image}" for image in training[name] if image in test_names]
            if locate_data(directory, "test", "test_fmri").is_dir():
                stored.append(_open_responses(directory, "test", len(test[name]), targets))
                indices += [index_by_name[image] for image in test[name]]
            read_responses = partial(_read_splits, stored, row_count)
            subjects.append(SubjectTrials(name, targets, torch.tensor(indices), read_responses))
        splits = ["test" if index in test_indices else "train" for index in range(len(stimuli))]
        excluded = {"test_image_of_another_subject": withheld, "copy_of_another": copies}
        return Trials(stimuli, splits, subjects, excluded)


def list_images(directory: Path, split: str) -> dict[str, Path]:
    """Return a subject's `training` or `test` images by NSD name, in response row order."""
    image_directory = locate_data(directory, split, f"{split}_images")
    entries = []
    for name, path in find_images(image_directory).items():
        if not (match := _IMAGE_NAME_PATTERN.fullmatch(name)):
            raise InputError(f"{path} is not named like train-0001_nsd-00013.png. Remove it.")
        entries.append((int(match[1]), cortex.format_nsd_name(int(match[2])), path))
    entries.sort()
    if [number for number, _, _ in entries] != list(range(1, len(entries) + 1)):
        raise InputError(
            f"{image_directory} has {len(entries)} images, but they are numbered up to "
            f"{entries[-1][0]}. The download may be partial. Download it again."
        )
    images = {name: path for _, name, path in entries}
    check_size(image_directory, len(images), "distinct NSD ids", "its file list", len(entries))
    return images


def read_targets(directory: Path) -> pd.DataFrame:
    """Read a subject's vertices, left hemisphere first, with their ROIs and test ceilings."""
    tables = [_read_hemisphere_targets(directory, hemisphere) for hemisphere in HEMISPHERES]
    return pd.concat(tables, ignore_index=True)


def _read_hemisphere_targets(directory: Path, hemisphere: str) -> pd.DataFrame:
    response_path = _get_response_path(directory, "training", hemisphere)
    mask_directory, vertex_count = directory / "roi_masks", open_array(response_path).shape[1]

    def read_vertex_values(path: Path) -> np.ndarray:
        values = open_array(path).ravel()
        check_size(path, len(values), "vertices", response_path, vertex_count)
        return values

    table = pd.DataFrame({"target": np.arange(vertex_count), "hemisphere": hemisphere})
    if (path := mask_directory / f"{hemisphere}.all-vertices_fsaverage_space.npy").is_file():
        # The mask is a sum of two masks, so it has values other than 0 and 1.
        vertices = np.flatnonzero(open_array(path))
        check_size(path, len(vertices), "vertices", response_path, vertex_count)
        table = table.assign(target=vertices, space="fsaverage", vertex=vertices)
    names_by_class = []
    for roi_class in cortex.ROI_CLASSES:
        if any(mask_directory.glob(f"?h.{roi_class}_challenge_space.npy")):
            path = mask_directory / f"{hemisphere}.{roi_class}_challenge_space.npy"
            names = read_label_names(mask_directory / f"mapping_{roi_class}.npy")
            names_by_class.append(cortex.get_roi_names(read_vertex_values(path), names, path))
    table["roi"] = cortex.join_rois(names_by_class, vertex_count)
    if (path := locate_data(directory, "test", "noise_ceiling")).is_dir():
        table["test_ceiling"] = read_vertex_values(path / f"{hemisphere}_noise_ceiling.npy")
    return table.assign(target=f"{hemisphere}." + table["target"].astype(str))


def _get_response_path(directory: Path, split: str, hemisphere: str) -> Path:
    return locate_data(directory, split, f"{split}_fmri") / f"{hemisphere}_{split}_fmri.npy"


def _has_test_split(directory: Path) -> bool:
    names = "test_images", "test_fmri"
    return any(locate_data(directory, "test", name).is_dir() for name in names)


def _open_responses(
    directory: Path, split: str, image_count: int, targets: pd.DataFrame
) -> StoredTrials:
    paths = tuple(_get_response_path(directory, split, hemisphere) for hemisphere in HEMISPHERES)
    for hemisphere, path in zip(HEMISPHERES, paths, strict=True):
        row_count, vertex_count = open_array(path).shape
        image_directory = locate_data(directory, split, f"{split}_images")
        check_size(path, row_count, "images", image_directory, image_count)
        reference = _get_response_path(directory, "training", hemisphere)
        expected = int((targets["hemisphere"] == hemisphere).sum())
        check_size(path, vertex_count, "vertices", reference, expected)
    return StoredTrials(paths)


def _read_splits(stored: list[StoredTrials], training_count: int, indices: Tensor) -> Tensor:
    """Read ascending trial `indices`. The optional test trials follow the training trials."""
    rows = indices[indices < training_count], indices[indices >= training_count] - training_count
    parts = [read_rows(part) for read_rows, part in zip(stored, rows, strict=False)]
    return torch.cat(parts) if len(rows[1]) else parts[0]
