"""The base class of the edit studies: image selection, and the prediction pass."""

from abc import ABC
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from datamodules.edits.base import Masks, Pixels, measure_change
from datamodules.edits.memory import decode_full_size
from datamodules.edits.objects import Annotation
from datamodules.errors import InputError, format_truncated_list
from datamodules.images import InMemoryStimulus, Stimulus
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.threads import map_in_threads
from numerics.arrays import split_range
from ventralis.run import RunDirectory
from ventralis.studies.base import Study, StudyContext, StudyResult
from ventralis.studies.edits.encoder_collection import EncoderCollection
from ventralis.studies.edits.examples import EXAMPLES_FILE, render_contact_sheet

# Edit label -> (image before, image after). An edit that does not apply to an image is absent.
ImagePairs = Mapping[str, tuple[Pixels, Pixels]]
PairFactory = Callable[[Stimulus, Pixels], ImagePairs]
# Receives a batch's rows, and each model's (n_members, n_rows, n_targets) before and after.
BatchCallback = Callable[[pd.DataFrame, list[Tensor], list[Tensor]], None]
_IMAGES_PER_BATCH = 24
_EXAMPLE_COUNT = 3
_CHANGE_COLUMNS = ["image", "edit", "altered_pixels", "altered_share", "pixel_change"]


@dataclass(frozen=True)
class PredictedChanges:
    """Predicted response changes, with a row per image and edit."""

    rows: pd.DataFrame  # `_CHANGE_COLUMNS`, and `mean_abs_change` over targets
    by_predictor: Tensor  # (n_rows, n_predictors, n_regions) edited minus unedited

    def select_edit(self, label: str, names: Collection[str]) -> Tensor:
        """Return (len(names), n_predictors, n_regions) changes; NaN where the edit is absent."""
        rows = np.flatnonzero(self.rows["edit"] == label)
        indices = pd.Index(self.rows["image"].iloc[rows]).get_indexer(pd.Index(list(names)))
        values = self.by_predictor.new_full((len(names), *self.by_predictor.shape[1:]), torch.nan)
        values[indices >= 0] = self.by_predictor[rows[indices[indices >= 0]]]
        return values


class EditStudy(Study, ABC):
    """Edits the images in `stimuli`, and predicts the response changes with fitted encoders."""

    encoders: EncoderCollection

    def __init__(self, images: Path) -> None:
        self.stimuli = {stimulus.name: stimulus for stimulus in open_stimuli(find_images(images))}
        self.annotations: dict[str, Annotation] = {}
        self._image_directory = images
        self._excluded_images: dict[str, list[str]] = {}
        self._example_labels: list[str] = []

    def exclude_images(self, names: Sequence[str], reason: str) -> None:
        """Remove `names` from `stimuli`, or raise `InputError` if no image would remain."""
        if len(names) == len(self.stimuli):
            raise InputError(
                f"Every image in {self._image_directory} is excluded: {reason.replace('_', ' ')} "
                f"in {format_truncated_list(names, 3)}. Check --annotations."
            )
        self._excluded_images[reason] = [self.stimuli.pop(name).name for name in names]

    def set_annotations(self, annotations: dict[str, Annotation], reason: str) -> None:
        """Check the annotated image sizes, and exclude images without an object under `reason`."""
        self.annotations = annotations
        unannotated = [name for name in self.stimuli if name not in annotations]
        self.exclude_images(unannotated, "no_annotation")

        def inspect_image(name: str) -> tuple[str, str | None, bool]:
            height, width, _ = decode_full_size(self.stimuli[name]).shape
            mismatch = annotations[name].describe_size_mismatch((height, width))
            is_empty = not mismatch and not len(annotations[name].render_masks((height, width)))
            return name, mismatch, is_empty

        results = list(map_in_threads(inspect_image, list(self.stimuli)))
        if mismatches := [f"{name} {mismatch}" for name, mismatch, _ in results if mismatch]:
            raise InputError(
                f"The annotations of {len(mismatches)} of {len(results)} images are for another "
                f"image size: {format_truncated_list(mismatches, 3)}. Use the annotated images, or "
                "rescale the annotations. For NSD's crops, set --nsd_info."
            )
        self.exclude_images([name for name, _, is_empty in results if is_empty], reason)

    def load_encoders(self, ckpt_path: Sequence[Path], by: str) -> None:
        """Load the models, and exclude duplicate images, which are not independent samples."""
        digests = pd.Series({name: image.pixel_digest for name, image in self.stimuli.items()})
        self.exclude_images(list(digests.index[digests.duplicated()]), "copy_of_another")
        self.encoders = EncoderCollection(ckpt_path, by)

    def render_masks(self, name: str, image: Pixels) -> Masks:
        """Return the read-only object masks of the image `name`."""
        height, width, _ = image.shape
        if name not in self.annotations:
            return np.zeros((0, height, width), bool)
        masks = self.annotations[name].render_masks((height, width))
        masks.flags.writeable = False
        return masks

    def predict_changes(
        self,
        context: StudyContext,
        create_pairs: PairFactory,
        edit_count: int,
        names: Sequence[str] | None = None,
        on_batch: BatchCallback | None = None,
    ) -> PredictedChanges:
        """Predict the edits of the images `names` (default: all), keeping only region means."""
        self.encoders.move_to_device(context.device)
        stimuli = [self.stimuli[name] for name in names or self.stimuli]

        def predict_batch(batch: slice) -> tuple[pd.DataFrame, Any]:
            records, inputs = [], []
            for stimulus in stimuli[batch]:
                pairs = create_pairs(stimulus, decode_full_size(stimulus))
                # The edits share their original array, which is hashed only once.
                arrays = {id(pixels): pixels for pair in pairs.values() for pixels in pair}
                wrap = partial(InMemoryStimulus.from_pixels, stimulus)
                versions = {key: wrap(pixels) for key, pixels in arrays.items()}
                for label, pair in pairs.items():
                    altered_count, pixel_change = measure_change(*pair)
                    fraction = 3 * altered_count / pair[0].size
                    records.append((stimulus.name, label, altered_count, fraction, pixel_change))
                    inputs += [versions[id(pixels)] for pixels in pair]
            rows = pd.DataFrame(records, columns=_CHANGE_COLUMNS)
            predictions = self.encoders.predict(inputs)
            before, after = ([values[:, start::2] for values in predictions] for start in (0, 1))
            if on_batch is not None:
                on_batch(rows, before, after)
            changes = [new - old for new, old in zip(after, before, strict=True)]
            magnitudes = torch.cat([change.nanmean(0).abs() for change in changes], 1)
            rows["mean_abs_change"] = magnitudes.nanmean(1).numpy()
            return rows, self.encoders.average_regions(changes).float().numpy()

        batches = split_range(len(stimuli), max(1, _IMAGES_PER_BATCH // (edit_count + 1)))
        tables, means = zip(*context.map_items(predict_batch, batches, "Edits"), strict=True)
        by_predictor = torch.from_numpy(np.concatenate(means))
        return PredictedChanges(pd.concat(tables, ignore_index=True), by_predictor)

    def write_examples(
        self, context: StudyContext, create_pairs: PairFactory, labels: list[str]
    ) -> None:
        """Write `examples.png`: a row per image, with the original and the edits `labels`."""
        self._example_labels = labels
        if context.distributed.rank != 0:
            return
        rows = []
        for stimulus in list(self.stimuli.values())[:_EXAMPLE_COUNT]:
            pairs = create_pairs(stimulus, image := decode_full_size(stimulus))
            rows.append([image, *(pairs[label][1] if label in pairs else None for label in labels)])
        RunDirectory(context.run_dir).write_file(EXAMPLES_FILE, render_contact_sheet(rows))

    def build_result(
        self,
        tables: dict[str, pd.DataFrame],
        summary: dict[str, Any],
        lines: list[str],
        skipped_edits: Mapping[str, list[str]] | None = None,
    ) -> StudyResult:
        """Add the shared metrics. `skipped_edits` maps a reason to the images that lack an edit."""
        exclusions: dict[str, Any] = {}
        for key, by_reason in (("image", self._excluded_images), ("edit", skipped_edits or {})):
            by_reason = {reason: names for reason, names in by_reason.items() if names}
            exclusions[f"{key}s"] = {reason: len(names) for reason, names in by_reason.items()}
            exclusions[f"{key}_names"] = by_reason
        if unscored_count := self.encoders.count_unscored_targets():
            exclusions["targets"] = {"no_heldout_r": unscored_count}
        models = self.encoders.models
        trained_on = frozenset().union(*(model.trained_on for model in models))
        is_trained_on = [bool(image.identities & trained_on) for image in self.stimuli.values()]
        metrics = {
            "effects_are": "predicted, not measured",
            "n_images": len(self.stimuli),
            "n_trained_on": sum(is_trained_on),
            "examples": self._example_labels,
            "model": self.encoders.describe_models(),
            "left_out": exclusions,
        }
        is_simulated = any(model.simulated for model in models)
        return StudyResult(tables, metrics | summary, is_simulated, lines)
