"""Searching an edit's settings, and evaluating the best on held-out images and models."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from datamodules.edits.base import Edit, Pixels, check_fraction, limit_change
from datamodules.errors import InputError
from datamodules.images import Stimulus
from datamodules.regions import REGION_KEYS
from numerics.folds import assign_folds
from numerics.statistics import run_t_test
from ventralis.studies.base import StudyContext, StudyResult
from ventralis.studies.edits.base import EditStudy, ImagePairs, PredictedChanges
from ventralis.studies.edits.enhance import EditName, load_annotations, resolve_edit
from ventralis.studies.edits.search import SearchSpace
from ventralis.studies.edits.tables import build_effect_table
from ventralis.studies.significance import concat_with_q_values, get_test_columns, orient_change

_MIN_IMAGES = 4
# Per round: the cumulative fraction of `n_trials`, and the relative SD around the best trial.
_ROUNDS = ((0.5, 0.0), (0.75, 0.25), (1.0, 0.1))


class Optimize(EditStudy):
    """Search an edit's settings for the greatest predicted rise or fall in one ROI.

    The reported gain comes from the half of the images, and the half of the checkpoints or ensemble
    members, that are held out from the search.

    Args:
        ckpt_path: One or more fitted fMRI or spike models.
        images: The directory of images to edit.
        roi: The ROI whose response is optimized.
        annotations: COCO files, tables of boxes, or directories of mask images.
        direction: Whether to maximize or minimize the response.
        edit: The name of a built-in edit, or the `class_path` and `init_args` of any edit.
        search: Per setting, a range of two numbers or a list of choices. Defaults to the edit's
            `search` attribute.
        max_change: Attenuate each edit until its mean absolute pixel change is at most this
            fraction of the range from black to white.
        n_trials: The number of settings to evaluate.
        subject: Defaults to all subjects.
        hemisphere: Defaults to both hemispheres.
        categories: Edit only the objects of these categories.
        nsd_info: NSD's `nsd_stim_info_merged.csv`, which maps COCO's objects into NSD's images.
        seed: Seeds the image split and the trials.
        by: The target label that defines the ROIs. With `target`, each target is an ROI.
    """

    def __init__(
        self,
        ckpt_path: list[Path],
        images: Path,
        roi: str,
        annotations: list[Path] | None = None,
        direction: Literal["rise", "fall"] = "rise",
        edit: EditName | Edit = "overlay",
        search: dict[str, list[Any]] | None = None,
        max_change: float = 0.05,
        n_trials: int = 24,
        subject: str | None = None,
        hemisphere: str | None = None,
        categories: list[str] | None = None,
        nsd_info: Path | None = None,
        seed: int = 0,
        by: str = "roi",
    ) -> None:
        super().__init__(images)
        check_fraction("optimize", "max_change", max_change)
        if n_trials < 2:
            raise InputError(f"--n_trials must be at least 2, but is {n_trials}.")
        self._edit, self._direction = resolve_edit(edit), direction
        self._max_change, self._trial_count = max_change, n_trials
        self._space = SearchSpace(self._edit, self._edit.search if search is None else search, seed)
        load_annotations(self, [self._edit], annotations, categories, nsd_info)
        self.load_encoders(ckpt_path, by)
        self._region_index = self.encoders.regions.find_index(roi, subject, hemisphere)
        if len(names := list(self.stimuli)) < _MIN_IMAGES:
            raise InputError(
                f"--images has {len(names)} editable images, but the split into search and "
                f"held-out images needs at least {_MIN_IMAGES}."
            )
        folds = assign_folds(names, 2, f"optimize {seed}").numpy()
        predictors = self.encoders.weights[:, self._region_index].nonzero()[:, 0].tolist()
        self._images, self._predictors = {}, {}
        for fold, split in enumerate(("search", "unseen")):
            self._images[split] = np.compress(folds == fold, names).tolist()
            if predictors[fold::2]:
                self._predictors[split] = predictors[fold::2]

    def run(self, context: StudyContext) -> StudyResult:
        """Run the search, then predict the best and the initial settings for all images."""
        trials = self._run_trials(context)
        best_index = int(np.argmax([trial["gain"] for trial in trials]))
        best_edit = self._edit.replace_settings(trials[best_index]["settings"])
        edits = {"best": best_edit, "start": self._edit}
        create_pairs = partial(self._create_pairs, edits)
        self.write_examples(context, create_pairs, list(edits))
        changes = self.predict_changes(context, create_pairs, len(edits))
        unseen = {label: changes.select_edit(label, self._images["unseen"]) for label in edits}
        effects = build_effect_table(self.encoders, unseen, list(self._predictors.values())[-1])
        gains = self._build_gain_table(changes)
        image_splits = {name: split for split, names in self._images.items() for name in names}
        rows = changes.rows.assign(images=changes.rows["image"].map(image_splits))
        for split in self._predictors:
            rows[f"gain_{split}_models"] = self._compute_gain(changes.by_predictor, split).numpy()
        trial_table = pd.json_normalize(trials)
        tables = {
            "effects.csv": effects.query("n_models > 0"),
            "gains.csv": gains,
            "trials.csv": trial_table.assign(is_best=trial_table.index == best_index),
            "changes.csv": rows,
        }
        heldout = gains.query("edit == 'best'").iloc[-1]
        summary = {
            **{key: self.encoders.regions.table[key][self._region_index] for key in REGION_KEYS},
            "direction": self._direction,
            "edit": self._edit.label,
            **{label: edit.describe_settings() for label, edit in edits.items()},
            "search": self._space.ranges,
            "max_change": self._max_change,
            "n_trials": len(trials),
            **{key: float(heldout[key]) for key in ("gain", "ci_low", "ci_high", "p", "heldout_r")},
            "images": self._images,
            "models": {
                split: [self.encoders.predictor_names[index] for index in indices]
                for split, indices in self._predictors.items()
            },
        }
        return self.build_result(tables, summary, _format_search_summary(summary))

    def _run_trials(self, context: StudyContext) -> list[dict[str, Any]]:
        trials: list[dict[str, Any]] = []
        images = self._images["search"]
        for round_number, (fraction, relative_sd) in enumerate(_ROUNDS, 1):
            previous = [trial["settings"] for trial in trials]
            best = max(trials, key=lambda trial: trial["gain"])["settings"] if trials else None
            count = round(fraction * self._trial_count) - len(trials)
            if not (proposals := self._space.propose_settings(count, previous, best, relative_sd)):
                continue
            candidates = map(self._edit.replace_settings, proposals)
            edits = {str(index): edit for index, edit in enumerate(candidates)}
            create_pairs = partial(self._create_pairs, edits)
            changes = self.predict_changes(context, create_pairs, len(edits), images)
            pixel_changes = changes.rows.groupby("edit")["pixel_change"].mean()
            for label, settings in zip(edits, proposals, strict=True):
                gain = self._compute_gain(changes.select_edit(label, images), "search").mean()
                trial = {"round": round_number, "gain": float(gain)}
                trials.append({**trial, "pixel_change": pixel_changes[label], "settings": settings})
        return trials

    def _create_pairs(
        self, edits: Mapping[str, Edit], stimulus: Stimulus, image: Pixels
    ) -> ImagePairs:
        masks = self.render_masks(stimulus.name, image)
        return {
            label: (image, limit_change(image, edit.apply_to_image(image, masks), self._max_change))
            for label, edit in edits.items()
        }

    def _compute_gain(self, changes: Tensor, model_split: str) -> Tensor:
        """Reduce (n, n_predictors, n_regions) changes to the (n,) gain in `direction`."""
        means = self.encoders.average_predictors(changes, self._predictors[model_split])
        return means[:, self._region_index] * (1 if self._direction == "rise" else -1)

    def _build_gain_table(self, changes: PredictedChanges) -> pd.DataFrame:
        """Cross the image splits with the model splits. The search images get no test."""
        rows = []
        for image_split, model_split in product(self._images, self._predictors):
            names, predictors = self._images[image_split], self._predictors[model_split]
            best, start = changes.select_edit("best", names), changes.select_edit("start", names)
            heldout_r = self.encoders.get_accuracy_columns(predictors)["heldout_r"]
            by_edit = {"best": best, "start": start, "best_minus_start": best - start}
            for label, values in by_edit.items():
                test = run_t_test(self._compute_gain(values, model_split)[:, None])
                row = {"edit": label, "images": image_split, "models": model_split}
                table = pd.DataFrame({**row, **get_test_columns(test, "gain")})
                if image_split == "search":
                    table[["ci_low", "ci_high", "p", "d"]] = np.nan
                rows.append(table.assign(heldout_r=heldout_r[self._region_index]))
        return concat_with_q_values(rows).assign(basis="predicted")


def _format_search_summary(summary: Mapping[str, Any]) -> list[str]:
    change = orient_change(summary, "gain", summary["direction"])
    scope = "images and models" if "unseen" in summary["models"] else "images (there is one model)"
    settings = ", ".join(f"{name} {value}" for name, value in summary["best"].items())
    lines = [
        f"Best {summary['edit']}: {settings}",
        f"Predicted {change['direction']} in {summary['roi']} on unseen {scope}: "
        f"{change['gain']:.3g} (95% CI {change['ci_low']:.3g} to {change['ci_high']:.3g}; "
        f"held-out r {summary['heldout_r']:.2f})",
    ]
    if change["direction"] != summary["direction"]:
        lines.append(f"The search found no {summary['direction']} that holds on unseen images.")
    return lines
