"""The DataModule for responses, features and images in memory."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from datamodules.image_inputs import Images
from datamodules.readers import SubjectSelector
from datamodules.readers.memory import TableLike, read_arrays
from datamodules.recording import Trials
from datamodules.responses import ResponseDataModule


class ArrayDataModule(ResponseDataModule):
    """Responses with features, images or both, from arrays that each have a row per trial.

    The trials of one image are averaged, and stay in one fold. They are the rows with the same
    pixels in `images`; without `images`, the rows with the same name in `trials`; and without
    names, the rows with the same `features`. The arguments are never modified.

    Args:
        responses: An (n_trials, n_targets) array, tensor or DataFrame, with NaN for missing
            values. A DataFrame's columns name the targets, and a vector is one target.
        features: Arrays by band name, each of shape (n_trials, ...).
        images: A uint8 array of shape (n_trials, height, width, 3), a path or PIL image per
            trial, or a directory with the files that `trials` names.
        trials: Each trial's image name, or a DataFrame or dict with any columns of `trials.csv`:
            image, subject, session, fold, split, or a column for `group_by`.
        targets: The targets' names, or a DataFrame or dict with the columns of `targets.csv`.
        folds: The number of cross-validation folds. Not used if `trials` has a `fold` column or
            `val` images.
        seed: With the image names, determines the folds.
        group_by: A column of `trials`. None of its values is divided by the folds, the validation
            set or the choice of alpha.
        subjects: Use only these subjects. By default all, or those that a model was fitted on.
        remove_session_offsets: Subtract each target's offset in each value of a `session` column.
        batch_size: Images per batch, except in gradient steps.
    """

    requires_root = False
    unsaved_arguments = ("responses", "features", "images", "trials", "targets")

    def __init__(
        self,
        responses: ArrayLike,
        features: Mapping[str, ArrayLike] | None = None,
        images: Images | None = None,
        trials: TableLike | None = None,
        targets: TableLike | None = None,
        folds: int = 5,
        seed: int = 0,
        group_by: str | None = None,
        subjects: list[str] | None = None,
        remove_session_offsets: bool = True,
        batch_size: int = 128,
    ) -> None:
        super().__init__(
            subjects=subjects,
            folds=folds,
            seed=seed,
            batch_size=batch_size,
            group_by=group_by,
            remove_session_offsets=remove_session_offsets,
        )
        self._array_trials, self._array_lines = read_arrays(
            responses, features, images, trials, targets, self._label_columns
        )
        self.images = self._array_trials.stimuli

    def describe(self) -> list[str]:
        """Also list the bands, and say how repeats were identified."""
        return super().describe() + self._array_lines

    def _read_trials(self, root: Path, select_subjects: SubjectSelector) -> Trials:
        subjects = self._array_trials.subjects
        names = select_subjects([subject.name for subject in subjects])
        selected = [subject for subject in subjects if subject.name in names]
        return replace(self._array_trials, subjects=selected)
