"""The effect of highlighting objects on each ROI (Piskovskyi et al. 2024, section 4.1)."""

import io
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, JpegImagePlugin

from datamodules.edits import BoundingBox, Contours, Cover, Edit, Grayscale, InverseOverlay, Overlay
from datamodules.edits.annotations import filter_categories, match_names, read_annotations
from datamodules.edits.base import Pixels, check_fraction, limit_change, measure_change
from datamodules.edits.memory import decode_full_size
from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.threads import map_in_threads
from ventralis.studies.base import StudyContext, StudyResult
from ventralis.studies.edits.base import EditStudy, ImagePairs
from ventralis.studies.edits.tables import build_standard_tables, format_effect_summary
from ventralis.studies.edits.variability import ORIGINAL, VariabilityAccumulator

EditName = Literal["bounding_box", "contours", "grayscale", "overlay", "inverse_overlay", "cover"]
_PAPER_EDITS: list[Edit] = [BoundingBox(), Contours(), Grayscale(), Overlay(), InverseOverlay()]
_EDITS_BY_NAME = {edit.label: edit for edit in (*_PAPER_EDITS, Cover())}


def resolve_edit(edit: EditName | Edit) -> Edit:
    """Return the built-in edit named `edit`, or `edit` itself."""
    return _EDITS_BY_NAME[edit] if isinstance(edit, str) else edit


def load_annotations(
    study: EditStudy,
    edits: Collection[Edit],
    sources: list[Path] | None,
    categories: list[str] | None,
    nsd_info: Path | None,
) -> None:
    """Set the annotations of `study`; raise if there are no `sources` but objects are needed."""
    if sources:
        annotations = read_annotations(sources, study.stimuli, nsd_info)
        if categories is not None:
            annotations = filter_categories(annotations, categories)
        study.set_annotations(annotations, "no_object")
    elif names := [edit.label for edit in edits if edit.needs_objects] + (categories or []):
        raise InputError(
            f"Object locations are required for {format_truncated_list(names)}. Set --annotations "
            "to a COCO file, a table of boxes or a directory of masks."
        )


class Enhance(EditStudy):
    """Predict how highlighting objects changes each ROI's response.

    Args:
        ckpt_path: One or more fitted fMRI or spike models.
        images: The directory of images to edit.
        annotations: COCO files, tables of boxes, or directories of mask images.
        edits: Names of built-in edits, or the `class_path` and `init_args` of any edit. Defaults
            to the paper's five, or to none if `edited` is set without `annotations`.
        edited: Directories of externally edited images, named like the originals.
        categories: Edit only the objects of these categories.
        nsd_info: NSD's `nsd_stim_info_merged.csv`, which maps COCO's objects into NSD's images.
        max_change: Attenuate each edit until its mean absolute pixel change is at most this
            fraction of the range from black to white.
        by: The target label that defines the ROIs. With `target`, each target is an ROI.
    """

    def __init__(
        self,
        ckpt_path: list[Path],
        images: Path,
        annotations: list[Path] | None = None,
        edits: list[EditName | Edit] | None = None,
        edited: list[Path] | None = None,
        categories: list[str] | None = None,
        nsd_info: Path | None = None,
        max_change: float = 1.0,
        by: str = "roi",
    ) -> None:
        super().__init__(images)
        check_fraction("enhance", "max_change", max_change)
        default_edits = [] if edited and not annotations else _PAPER_EDITS
        self._edits = default_edits if edits is None else [resolve_edit(edit) for edit in edits]
        self._max_change = max_change
        directories = [(path.resolve().name, path) for path in edited or ()]
        self._labels = [edit.label for edit in self._edits] + [name for name, _ in directories]
        if not self._labels:
            raise InputError("--edits is empty. Name an edit, or set --edited to a directory.")
        name_counts = Counter([ORIGINAL, *self._labels])
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise InputError(
                f"The edit name {format_truncated_list(duplicates)} is not unique. Set a 'name' in "
                "each edit's init_args, and give each --edited directory a distinct name."
            )
        load_annotations(self, self._edits, annotations, categories, nsd_info)
        self._edited = {label: self._open_edited_images(path) for label, path in directories}
        if not self._edits:
            covered = set().union(*self._edited.values())
            uncovered = [name for name in self.stimuli if name not in covered]
            self.exclude_images(uncovered, "no_edited_version")
        self.load_encoders(ckpt_path, by)

    def run(self, context: StudyContext) -> StudyResult:
        """Predict every edit of every image."""
        labels = self._labels
        self.write_examples(context, self._create_pairs, labels)
        variability = VariabilityAccumulator(self.encoders, labels)
        changes = self.predict_changes(
            context, self._create_pairs, len(labels), on_batch=variability.update
        )
        by_edit = {label: changes.select_edit(label, self.stimuli) for label in labels}
        tables = build_standard_tables(self.encoders, changes, by_edit)
        tables["variability.csv"] = variability.build_table(context.distributed)
        settings = {edit.label: edit.describe_settings() for edit in self._edits}
        settings |= {label: {} for label in self._edited}
        skipped_edits = {
            f"not_in_{label}": [name for name in self.stimuli if name not in edited_images]
            for label, edited_images in self._edited.items()
        }
        summary = {"edits": settings, "max_change": self._max_change}
        lines = format_effect_summary(tables["effects.csv"])
        return self.build_result(tables, summary, lines, skipped_edits)

    def _create_pairs(self, stimulus: Stimulus, image: Pixels) -> ImagePairs:
        masks = self.render_masks(stimulus.name, image)
        pairs = {edit.label: (image, edit.apply_to_image(image, masks)) for edit in self._edits}
        for label, edited_images in self._edited.items():
            if stimulus.name in edited_images:
                pairs[label] = _match_compression(image, edited_images[stimulus.name])
        return {
            label: (before, limit_change(before, after, self._max_change))
            for label, (before, after) in pairs.items()
        }

    def _open_edited_images(self, directory: Path) -> dict[str, Stimulus]:
        """Open the images in `directory` under their originals' names, and check their sizes."""
        paths = find_images(directory)
        file_names = list(paths)
        if not (indices := match_names(self.stimuli, file_names, directory)):
            raise InputError(
                f"{directory} has no edited version of {format_truncated_list(self.stimuli, 3)}: "
                f"it holds {format_truncated_list(paths, 3)}. Name each like its original."
            )
        edited = open_stimuli({name: paths[file_names[index]] for name, index in indices.items()})

        def describe_size_mismatch(stimulus: Stimulus) -> str:
            images = map(decode_full_size, (stimulus, self.stimuli[stimulus.name]))
            actual, expected = (f"{image.shape[1]} x {image.shape[0]}" for image in images)
            return "" if actual == expected else f"{stimulus.path} is {actual} px, not {expected}"

        if mismatches := list(filter(None, map_in_threads(describe_size_mismatch, edited))):
            details = format_truncated_list(mismatches, 3)
            raise InputError(f"Edited images must have the size of their originals: {details}.")
        return {stimulus.name: stimulus for stimulus in edited}


def _match_compression(original: Pixels, edited: Stimulus) -> tuple[Pixels, Pixels]:
    """Return the pixels before and after an external edit, with the same JPEG compression."""
    after, buffer = decode_full_size(edited), io.BytesIO()
    with Image.open(edited.path) as file:
        if not isinstance(file, JpegImagePlugin.JpegImageFile) or file.mode != "RGB":
            return original, after
        settings = {"qtables": file.quantization, "subsampling": JpegImagePlugin.get_sampling(file)}
        Image.fromarray(original).save(buffer, "JPEG", **settings)
    # A JPEG original that was copied or edited losslessly has not been recompressed.
    candidates = original, np.asarray(Image.open(buffer))
    return min(candidates, key=lambda before: measure_change(before, after)[0]), after
