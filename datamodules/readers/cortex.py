"""Subject directories, image names and ROI labels, which NSD and Algonauts 2023 share."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.readers import SIMULATED_MARKER_FILE, Reader, ReadOptions
from datamodules.recording import Trials

HEMISPHERES = ("lh", "rh")
_STREAMS = ["early", "midventral", "midlateral", "midparietal", "ventral", "lateral", "parietal"]
# The ROI names of each class, in the order of their labels. Labels start at 1.
ROI_CLASSES = {
    "prf-visualrois": ["V1v", "V1d", "V2v", "V2d", "V3v", "V3d", "hV4"],
    "floc-bodies": ["EBA", "FBA-1", "FBA-2", "mTL-bodies"],
    "floc-faces": ["OFA", "FFA-1", "FFA-2", "mTL-faces", "aTL-faces"],
    "floc-places": ["OPA", "PPA", "RSC"],
    "floc-words": ["OWFA", "VWFA-1", "VWFA-2", "mfs-words", "mTL-words"],
    "streams": _STREAMS,
}


class SubjectDirectoryReader(Reader):
    """An fMRI format with a directory per subject. Unselected subjects' files are not opened."""

    tasks = ("fmri",)
    selects_subjects = True

    @staticmethod
    @abstractmethod
    def find_subjects(root: Path) -> dict[str, Path]:
        """Return the subjects' directories by name; empty if `root` has another format."""

    @abstractmethod
    def read_subjects(self, directories: dict[str, Path], options: ReadOptions) -> Trials:
        """Read the trials in the selected subjects' `directories`."""

    def recognize_format(self) -> bool:
        """Return whether `root` has any subject's directory."""
        return bool(self.find_subjects(self.root))

    def read_trials(self, options: ReadOptions) -> Trials:
        """Read the selected subjects."""
        directories = self.find_subjects(self.root)
        names = options.select_subjects(list(directories))
        selected = {name: path for name, path in directories.items() if name in names}
        simulated = any((path / SIMULATED_MARKER_FILE).is_file() for path in directories.values())
        return replace(self.read_subjects(selected, options), simulated=simulated)


def format_nsd_name(nsd_id: int) -> str:
    """Return the name of the image with a 0-based NSD id, which is the same for all subjects."""
    return f"nsd-{nsd_id:05d}"


def find_subject_directories(parent: Path) -> dict[str, Path]:
    """Return the directories `subj01`, `subj02`, ... in `parent` by name."""
    return {path.name: path for path in sorted(parent.glob("subj[0-9][0-9]")) if path.is_dir()}


def check_size(path: Path, actual: Any, unit: str, reference: Path | str, expected: Any) -> None:
    """Raise `InputError` if the size of `path` differs from the size that `reference` implies."""
    if actual != expected:
        raise InputError(
            f"{path} has {actual} {unit}, but {reference} has {expected}. The download may be "
            "partial, or mix subjects or spaces. Download it again."
        )


def get_roi_names(labels: NDArray[Any], names: Mapping[int, str], path: Path) -> list[str]:
    """Map the (n_targets,) `labels` from `path` to ROI names; labels below 1 map to ""."""
    labels = labels.astype(int)
    if unknown := sorted(set(labels[labels > 0].tolist()) - set(names)):
        raise InputError(f"{path} has the label {unknown[0]}, which is not in its ROI name table.")
    return [names[label] if label > 0 else "" for label in labels.tolist()]


def join_rois(names_by_class: Iterable[Sequence[str]], target_count: int) -> list[str]:
    """Join each target's ROI names from all classes with `;`."""
    join_names = cache(lambda *names: ";".join(filter(None, names)))
    return list(starmap(join_names, zip([""] * target_count, *names_by_class, strict=True)))
