"""Finds the images that have identical pixels."""

from collections import defaultdict
from collections.abc import Sequence
from operator import methodcaller

from datamodules.images import Stimulus
from datamodules.io.image_records import ImageRecord, ImageRecordCache
from datamodules.workers import map_on_all_cores


def load_pixel_digests(stimuli: Sequence[Stimulus]) -> None:
    """Set each `pixel_digest` that `open_images` deferred, and cache those of files."""
    if pending := [stimulus for stimulus in stimuli if "pixel_digest" not in vars(stimulus)]:
        digests = list(map_on_all_cores(methodcaller("compute_pixel_digest"), pending))
        records = {}
        for stimulus, digest in zip(pending, digests, strict=True):
            vars(stimulus)["pixel_digest"] = digest
            if stimulus.is_jpeg:
                records[stimulus.digest] = ImageRecord(digest)
        if records:
            ImageRecordCache().write_records(records)


def link_copies(stimuli: Sequence[Stimulus]) -> list[Stimulus]:
    """Return `stimuli`, each with `copies` set to the others that have the same pixels."""
    load_pixel_digests(stimuli)
    groups = defaultdict(list)
    for stimulus in stimuli:
        groups[stimulus.pixel_digest].append(stimulus)
    linked = []
    for stimulus in stimuli:
        copies = tuple(other for other in groups[stimulus.pixel_digest] if other is not stimulus)
        is_changed = copies or stimulus.copies
        linked.append(stimulus.replace_fields(copies=copies) if is_changed else stimulus)
    return linked


def merge_copies(stimuli: Sequence[Stimulus]) -> tuple[list[Stimulus], dict[str, int], list[str]]:
    """Keep the first of each set of copies, which could otherwise be assigned to different folds.

    Returns:
        The distinct images, each input name's index among them, and the names of the others.
    """
    distinct: dict[str, tuple[int, Stimulus]] = {}
    indices, copy_names = {}, []
    for stimulus in link_copies(stimuli):
        index, original = distinct.setdefault(stimulus.pixel_digest, (len(distinct), stimulus))
        indices[stimulus.name] = index
        if original is not stimulus:
            copy_names.append(stimulus.name)
    return [stimulus for _, stimulus in distinct.values()], indices, copy_names
