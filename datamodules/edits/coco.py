"""Reading COCO JSON files with instances, person keypoints or boxes."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.edits.boxes import FACE_KEYPOINTS, Box
from datamodules.edits.objects import AnnotatedObject, Annotation, Segmentation, Shape
from datamodules.errors import InputError, format_exception
from datamodules.limits import MAX_IMAGE_PIXELS

_COCO_KEYPOINT_COUNT = 17
_PARSE_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


class CocoFile:
    """A COCO file whose annotations are parsed on demand. `file_names` is keyed by image id."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: defaultdict[object, list[dict[str, Any]]] = defaultdict(list)
        try:
            content = json.loads(path.read_bytes())
            self._images = {image["id"]: image for image in content["images"]}
            self._categories = {entry["id"]: entry for entry in content.get("categories") or ()}
            self.file_names = {key: str(image["file_name"]) for key, image in self._images.items()}
            for entry in content["annotations"]:
                self._entries[entry["image_id"]].append(entry)
        except _PARSE_ERRORS as error:
            raise InputError(
                f"{path} is not in COCO format ({_format_parse_error(error)}). It needs 'images' "
                "with 'id' and 'file_name', and 'annotations' with 'image_id'."
            ) from error
        if len(self._images) < len(content["images"]):
            raise InputError(f"{path} has several images with the same 'id'. Make the ids unique.")

    def parse_annotation(self, image_id: object) -> Annotation:
        """Parse and validate the objects of one image."""
        image, name = self._images[image_id], self.file_names[image_id]
        try:
            has_size = image.get("height") and image.get("width")
            shape = (int(image["height"]), int(image["width"])) if has_size else None
            if shape and not 0 < min(shape) <= shape[0] * shape[1] <= MAX_IMAGE_PIXELS:
                raise ValueError(f"the image size is {shape[1]} x {shape[0]} px")
            objects = [self._parse_object(entry, shape) for entry in self._entries[image_id]]
        except _PARSE_ERRORS as error:
            raise InputError(
                f"{self.path}: the annotation of {name} is invalid ({_format_parse_error(error)})."
            ) from error
        return Annotation(name, self.path, objects, shape)

    def _parse_object(self, entry: dict[str, Any], shape: Shape | None) -> AnnotatedObject:
        category = self._categories.get(entry.get("category_id"), {})
        segmentation = _parse_segmentation(entry.get("segmentation"), shape)
        points = np.array(entry.get("keypoints") or [], float).reshape(-1, 3)
        names = category.get("keypoints") or FACE_KEYPOINTS * (len(points) == _COCO_KEYPOINT_COUNT)
        points_by_name = dict(zip(names, points, strict=False))
        face = np.array([points_by_name.get(name, np.zeros(3)) for name in FACE_KEYPOINTS])
        if not np.isfinite(face).all():
            raise ValueError("a keypoint is not a finite number")
        if entry.get("bbox"):
            box = Box.from_xywh(*entry["bbox"])
        elif segmentation is not None and shape is not None:
            mask = AnnotatedObject("", Box(0, 0, 0, 0), segmentation).render_mask(shape)
            box = Box.from_mask(mask) if mask.any() else Box(0, 0, 0, 0)
        elif len(labeled := points[points[:, 2] > 0, :2]):
            box = Box.from_xywh(*labeled.min(0), *np.ptp(labeled, 0))
        else:
            raise ValueError("an object has no bbox, segmentation or keypoints")
        name = str(category.get("name", entry.get("category_id", ""))).strip()
        has_face = points_by_name.keys() & set(FACE_KEYPOINTS)
        return AnnotatedObject(name, box, segmentation, face if has_face else None)


def _parse_segmentation(value: Any, shape: Shape | None) -> Segmentation | None:
    """Validate a segmentation, because pycocotools does not check its input."""
    if not value:
        return None
    if shape is None:
        raise ValueError("it has a segmentation, but the image has no 'width' and 'height'")
    if isinstance(value, dict):
        if tuple(value["size"]) != shape:
            raise ValueError(f"a mask's height and width are {value['size']}, not {list(shape)}")
        counts = value["counts"]
        counts = _decode_run_lengths(counts) if isinstance(counts, str) else counts
        if min(counts) < 0 or sum(counts) != shape[0] * shape[1]:
            raise ValueError("a mask's run lengths do not add up to the image's pixel count")
        return {"size": list(shape), "counts": counts}
    coordinate_lists = value if isinstance(value[0], list) else [value]
    polygons = [np.array(coordinates, float).reshape(-1, 2) for coordinates in coordinate_lists]
    if not all((abs(polygon) <= 2 * max(shape)).all() for polygon in polygons):
        raise ValueError(f"a polygon lies far outside the {shape[1]} x {shape[0]} px image")
    # pycocotools would interpret a two-point polygon as a box.
    return [polygon.ravel().tolist() for polygon in polygons if len(polygon) > 2] or None


def _decode_run_lengths(encoded: str) -> list[int]:
    """Decode COCO's compressed RLE: 5 bits per character, delta-coded from the fourth run on."""
    runs: list[int] = []
    value = shift = 0
    for bits in (ord(character) - ord("0") for character in encoded):
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            signed = value - (1 << shift) if bits & 16 else value
            runs.append(signed + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _format_parse_error(error: Exception) -> str:
    return f"missing key {error}" if isinstance(error, KeyError) else format_exception(error)
