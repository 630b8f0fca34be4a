"""Reading COCO files, box tables and mask directories, and joining them to images by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from datamodules.edits.boxes import Box
from datamodules.edits.coco import CocoFile
from datamodules.edits.nsd_crops import NsdCrops, parse_nsd_id
from datamodules.edits.objects import AnnotatedObject, Annotation
from datamodules.errors import InputError, format_truncated_list
from datamodules.io.image_files import IMAGE_SUFFIXES, find_images
from datamodules.io.tables import normalize_text, read_table

_XYWH_COLUMNS = ["x", "y", "width", "height"]
_CORNER_COLUMNS = ["xmin", "ymin", "xmax", "ymax"]


def read_annotations(
    sources: Sequence[Path], names: Collection[str], nsd_info: Path | None = None
) -> dict[str, Annotation]:
    """Return the annotations of the images `names`, omitting images that have none.

    `sources` are COCO `.json` files, tables of boxes, or directories of mask images. `nsd_info` is
    `nsd_stim_info_merged.csv`, if the images are NSD's crops of COCO images.
    """
    crops = NsdCrops(nsd_info, names) if nsd_info else None
    annotations: dict[str, Annotation] = {}
    example_names: list[str] = []
    for source in sources:
        if not source.exists():
            raise InputError(f"{source} does not exist. Check `annotations`.")
        if source.suffix.lower() == ".json":
            coco = CocoFile(source)
            source_names = list(coco.file_names.values())
            matched = crops.crop_annotations(coco) if crops else _match_coco_images(coco, names)
        else:
            entries = _read_mask_directory(source) if source.is_dir() else _read_box_table(source)
            source_names = list(entries)
            indices = match_names(names, source_names, source)
            matched = {name: entries[source_names[index]] for name, index in indices.items()}
        example_names += source_names[:3]
        if duplicates := sorted(matched.keys() & annotations.keys()):
            raise InputError(
                f"{annotations[duplicates[0]].source} and {source} both annotate "
                f"{format_truncated_list(duplicates)}. Remove one from `annotations`."
            )
        annotations |= matched
    if not annotations:
        is_nsd = crops is None and any(parse_nsd_id(name) is not None for name in names)
        hint = " For NSD's images, set `nsd_info` to nsd_stim_info_merged.csv." if is_nsd else ""
        raise InputError(
            f"No image has an annotation. The images are named {format_truncated_list(names, 3)}, "
            f"but {format_truncated_list(sources)} lists names like "
            f"{format_truncated_list(example_names, 6) or 'none'}.{hint}"
        )
    return {name: annotations[name] for name in names if name in annotations}


def list_categories(annotations: Mapping[str, Annotation]) -> list[str]:
    """Return the categories that occur in `annotations`, sorted."""
    return sorted({item.category for entry in annotations.values() for item in entry.objects or ()})


def resolve_categories(requested: Iterable[str], available: Collection[str]) -> list[str]:
    """Return the `requested` categories as spelled in `available`, matching case-insensitively."""
    spellings = {name.casefold(): name for name in available} | {name: name for name in available}
    resolved = {name: spellings.get(name) or spellings.get(name.casefold()) for name in requested}
    if unknown := [repr(name) for name, spelling in resolved.items() if spelling is None]:
        raise InputError(
            f"No image has the category {format_truncated_list(unknown)}. Found: "
            f"{format_truncated_list(sorted(filter(None, available)), 100) or 'no categories'}."
        )
    if not resolved:
        raise InputError("`categories` is empty. Name at least one category.")
    return list(dict.fromkeys(map(str, resolved.values())))


def filter_categories(
    annotations: Mapping[str, Annotation], categories: Iterable[str]
) -> dict[str, Annotation]:
    """Return `annotations` with only the objects of `categories`."""
    kept = resolve_categories(categories, list_categories(annotations))
    return {name: annotation.select_categories(kept) for name, annotation in annotations.items()}


def match_names(names: Iterable[str], source_names: Sequence[str], source: Path) -> dict[str, int]:
    """Map each of `names` that the file `source` lists to its index in `source_names`.

    Names may differ in leading directories and in the image suffix, if the best match is unique.
    """
    entries_by_stem = defaultdict(list)
    for index, source_name in enumerate(source_names):
        parents, stem, suffix = _split_image_name(source_name)
        entries_by_stem[stem].append((index, parents, suffix))
    candidates = []
    for name in names:
        image_parents, stem, image_suffix = _split_image_name(name)
        for index, parents, suffix in entries_by_stem.get(stem, ()):
            if all(a == b for a, b in zip(parents[::-1], image_parents[::-1], strict=False)):
                depth = min(len(parents), len(image_parents))
                score = depth, parents == image_parents, suffix == image_suffix
                candidates.append((score, name, index))
    indices: dict[str, int] = {}
    # The accepted candidate, under both its name and its index
    accepted: dict[str | int, tuple[tuple[int, bool, bool], str, int]] = {}
    for score, name, index in sorted(candidates, key=lambda candidate: candidate[0])[::-1]:
        conflicts = [accepted[key] for key in (name, index) if key in accepted]
        if not conflicts:
            indices[name] = index
            accepted[name] = accepted[index] = score, name, index
        elif all(conflict[0] == score for conflict in conflicts):
            _, other_name, other_index = conflicts[0]
            entries = sorted({source_names[index], source_names[other_index]})
            raise InputError(
                f"The match between {format_truncated_list(entries)} in {source} and the image "
                f"{format_truncated_list(sorted({name, other_name}))} is ambiguous. List each "
                "image once, with its directory and suffix."
            )
    return indices


def _split_image_name(name: str) -> tuple[list[str], str, str]:
    """Return the parent directories, the stem and the image suffix."""
    *parents, file_name = re.split(r"[/\\]", normalize_text(name).strip())
    suffix = next(filter(file_name.lower().endswith, IMAGE_SUFFIXES), "")
    stem = file_name[: len(file_name) - len(suffix)]
    return [parent for parent in parents if parent not in ("", ".")], stem, suffix


def _match_coco_images(coco: CocoFile, names: Iterable[str]) -> dict[str, Annotation]:
    image_ids = list(coco.file_names)
    indices = match_names(names, list(coco.file_names.values()), coco.path)
    return {name: coco.parse_annotation(image_ids[index]) for name, index in indices.items()}


def _read_mask_directory(directory: Path) -> dict[str, Annotation]:
    paths = find_images(directory)
    renamed = {re.sub(r"[-_]mask(?=\.\w+$)", "", name): path for name, path in paths.items()}
    paths = renamed if len(renamed) == len(paths) else paths
    return {name: Annotation(name, path, None) for name, path in paths.items()}


def _read_box_table(path: Path) -> dict[str, Annotation]:
    table = read_table(path, "image", [*_XYWH_COLUMNS, *_CORNER_COLUMNS, "category"])
    has_corners = set(_CORNER_COLUMNS) <= set(table.columns)
    if not has_corners and not set(_XYWH_COLUMNS) <= set(table.columns):
        raise InputError(
            f"{path} needs the columns {', '.join(_XYWH_COLUMNS)} or {', '.join(_CORNER_COLUMNS)}, "
            f"in pixels from the top left. It has {format_truncated_list(table.columns, 12)}."
        )
    boxes = table.parse_numbers(_CORNER_COLUMNS if has_corners else _XYWH_COLUMNS)
    table.check_pixel_coordinates(boxes)
    if has_corners:
        boxes[:, 2:] -= boxes[:, :2]
    objects = defaultdict(list)
    images = table.get_labels("image")
    categories = table.get_column("category") if "category" in table else [""] * len(table)
    for (line, name), category, box in zip(images.items(), categories, boxes, strict=True):
        if np.isnan(box).any() or box[2:].min() <= 0:
            raise table.create_error(line, "the box lacks a coordinate or has no area. Correct it.")
        objects[name].append(AnnotatedObject(category, Box.from_xywh(*box)))
    return {name: Annotation(name, path, image_objects) for name, image_objects in objects.items()}
