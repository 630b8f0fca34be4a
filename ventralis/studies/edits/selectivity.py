"""Framing and covering faces or words, compared with the same edits at control locations."""

import hashlib
import re
from abc import ABC
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.edits import BoundingBox, Cover
from datamodules.edits.annotations import filter_categories, list_categories, read_annotations
from datamodules.edits.base import Pixels
from datamodules.edits.boxes import Box, estimate_face_box, rasterize_boxes, sample_control_boxes
from datamodules.edits.lettering import Lettering
from datamodules.edits.objects import AnnotatedObject, Annotation
from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from ventralis.studies.base import StudyContext, StudyResult
from ventralis.studies.edits.base import EditStudy, ImagePairs
from ventralis.studies.edits.tables import (
    CONTROL_SUFFIX,
    build_effect_table,
    build_standard_tables,
    format_effect_summary,
)

_FACES, _TEXT = "person keypoints or faces", "text"
_CATEGORY_PATTERNS = {_FACES: r"\b(face|head)s?\b", _TEXT: r"\b(text|word)s?\b"}


class _SelectivityStudy(EditStudy, ABC):
    """Predicts the edits `box` and `cover`, and their controls."""

    def __init__(self, images: Path, color: str, width: float, seed: int) -> None:
        self._edits = BoundingBox(name="box", colour=color, width=width), Cover()
        self._labels, self._seed = ["box", "cover"], seed
        settings = {edit.label: edit.describe_settings() for edit in self._edits}
        self._summary: dict[str, Any] = {"edits": settings}
        super().__init__(images)

    def run(self, context: StudyContext) -> StudyResult:
        """Predict each edit and its control, and test their difference."""
        labels = [label + suffix for label in self._labels for suffix in ("", CONTROL_SUFFIX)]
        self.write_examples(context, self._create_pairs, labels)
        changes = self.predict_changes(context, self._create_pairs, len(labels))
        by_edit = {label: changes.select_edit(label, self.stimuli) for label in labels}
        tables = build_standard_tables(self.encoders, changes, by_edit)
        contrasts = {name: by_edit[name] - by_edit[name + CONTROL_SUFFIX] for name in self._labels}
        tables["contrasts.csv"] = build_effect_table(self.encoders, contrasts)
        controlled = set(changes.rows["image"][changes.rows["edit"] == labels[-1]])
        uncontrolled = [name for name in self.stimuli if name not in controlled]
        skipped_edits = {"no_room_for_controls": uncontrolled}
        lines = format_effect_summary(tables["effects.csv"], tables["contrasts.csv"])
        return self.build_result(tables, self._summary, lines, skipped_edits)

    def _create_rng(self, stimulus: Stimulus) -> np.random.Generator:
        """Return a generator that depends only on `seed` and this image, not on other images."""
        digest = hashlib.sha256(f"{self._seed}:{stimulus.digest}".encode()).digest()
        return np.random.default_rng(list(digest))

    def _create_pairs(self, stimulus: Stimulus, image: Pixels) -> ImagePairs:
        boxes = [Box.from_mask(mask) for mask in self.render_masks(stimulus.name, image)]
        return self._edit_boxes(boxes, image, self._create_rng(stimulus))

    def _edit_boxes(
        self, boxes: Sequence[Box], image: Pixels, rng: np.random.Generator
    ) -> ImagePairs:
        shape = image.shape[:2]
        controls = sample_control_boxes(boxes, shape, self._edits[0].compute_width_px(shape), rng)
        return {
            edit.label + suffix: (image, edit(image, rasterize_boxes(locations, shape)))
            for edit in self._edits
            for suffix, locations in (("", boxes), (CONTROL_SUFFIX, controls))
            if locations
        }


class Faces(_SelectivityStudy):
    """Predict how framing or covering faces changes each ROI's response.

    Args:
        ckpt_path: One or more fitted fMRI or spike models.
        images: The directory of images to edit.
        annotations: COCO files with person keypoints or face boxes, tables of boxes, or directories
            of mask images.
        categories: The face categories, if their names contain neither `face` nor `head`.
        nsd_info: NSD's `nsd_stim_info_merged.csv`, which maps COCO's people into NSD's images.
        colour: The frame's color.
        width: The frame's width, as a fraction of the image's shorter side.
        seed: Seeds the control locations.
        by: The target label that defines the ROIs. With `target`, each target is an ROI.
    """

    def __init__(
        self,
        ckpt_path: list[Path],
        images: Path,
        annotations: list[Path],
        categories: list[str] | None = None,
        nsd_info: Path | None = None,
        colour: str = BoundingBox.colour,
        width: float = BoundingBox.width,
        seed: int = 0,
        by: str = "roi",
    ) -> None:
        super().__init__(images, colour, width, seed)
        by_image = read_annotations(annotations, self.stimuli, nsd_info)
        objects = [item for annotation in by_image.values() for item in annotation.objects or ()]
        keypoint_categories = {item.category for item in objects if item.keypoints is not None}
        selected = set(categories or _match_categories(by_image, _FACES))
        use_keypoints = bool(keypoint_categories) and selected <= keypoint_categories
        self._summary["from_keypoints"] = use_keypoints
        if use_keypoints:
            by_image = filter_categories(by_image, sorted(selected or keypoint_categories))
            by_image = {name: _estimate_faces(annotation) for name, annotation in by_image.items()}
        else:
            by_image = _select_boxes(by_image, categories, _FACES)
        self.set_annotations(by_image, "no_face")
        self.load_encoders(ckpt_path, by)


class Words(_SelectivityStudy):
    """Predict how drawing, framing or covering words changes each ROI's response.

    Args:
        ckpt_path: One or more fitted fMRI or spike models.
        images: The directory of images to edit.
        annotations: The locations of existing text: COCO files, tables of boxes, or directories of
            mask images. Without them, a word is drawn into each image.
        categories: The text categories, if their names contain neither `text` nor `word`.
        nsd_info: NSD's `nsd_stim_info_merged.csv`, which maps COCO's boxes into NSD's images.
        lettering: The words to draw.
        colour: The frame's color.
        width: The frame's width, as a fraction of the image's shorter side.
        seed: Seeds the words, their locations and the control locations.
        by: The target label that defines the ROIs. With `target`, each target is an ROI.
    """

    def __init__(
        self,
        ckpt_path: list[Path],
        images: Path,
        annotations: list[Path] | None = None,
        categories: list[str] | None = None,
        nsd_info: Path | None = None,
        lettering: Lettering = Lettering(),  # noqa: B008
        colour: str = BoundingBox.colour,
        width: float = BoundingBox.width,
        seed: int = 0,
        by: str = "roi",
    ) -> None:
        super().__init__(images, colour, width, seed)
        self._lettering = lettering
        if annotations and lettering != Lettering():
            raise InputError("--lettering has no effect with --annotations. Remove one of them.")
        if annotations:
            by_image = read_annotations(annotations, self.stimuli, nsd_info)
            self.set_annotations(_select_boxes(by_image, categories, _TEXT), "no_text")
        elif categories or nsd_info:
            raise InputError("--categories and --nsd_info require --annotations.")
        else:
            lettering.validate_settings()
            self._labels.insert(0, "draw")
            settings = {"size": lettering.size, "words": lettering.candidate_words}
            self._summary["edits"]["draw"] = settings
        self.load_encoders(ckpt_path, by)

    def _create_pairs(self, stimulus: Stimulus, image: Pixels) -> ImagePairs:
        if self.annotations:
            return super()._create_pairs(stimulus, image)
        rng = self._create_rng(stimulus)
        with_word, scrambled, box = self._lettering.draw_word(image, rng)
        pairs = {"draw": (image, with_word), "draw" + CONTROL_SUFFIX: (image, scrambled)}
        return {**pairs, **self._edit_boxes([box], with_word, rng)}


def _match_categories(annotations: dict[str, Annotation], content: str) -> list[str]:
    names, pattern = list_categories(annotations), _CATEGORY_PATTERNS[content]
    return [name for name in names if re.search(pattern, name.lower().replace("_", " "))]


def _estimate_faces(annotation: Annotation) -> Annotation:
    keypoints = (item.keypoints for item in annotation.objects or () if item.keypoints is not None)
    boxes = filter(None, map(estimate_face_box, keypoints))
    return replace(annotation, objects=[AnnotatedObject("face", box) for box in boxes])


def _select_boxes(
    annotations: dict[str, Annotation], categories: list[str] | None, content: str
) -> dict[str, Annotation]:
    """Keep the boxes of `categories`, else of those named for `content`, else of the only one."""
    available = list_categories(annotations)
    if selected := categories or _match_categories(annotations, content):
        annotations = filter_categories(annotations, selected)
    elif len(available) > 1 or "person" in map(str.lower, available):
        raise InputError(
            f"The annotations have no {content}, only objects of "
            f"{format_truncated_list(available, 100)}. Use another file, or set --categories."
        )

    def remove_segmentations(annotation: Annotation) -> Annotation:
        objects = [replace(item, segmentation=None) for item in annotation.objects or ()]
        return replace(annotation, objects=objects) if objects else annotation

    return {name: remove_segmentations(annotation) for name, annotation in annotations.items()}
