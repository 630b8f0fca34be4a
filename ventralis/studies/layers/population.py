"""Cross-validated fits of one layer and feature set to all units at once."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.spikes import SpikeDataModule
from datamodules.splits import NEVER_HELD_OUT
from encoders.cross_validation import predict_folds
from encoders.spikes.scores import compute_error_references, group_units_by_area
from numerics.fold_scores import correlate_within_folds
from numerics.pearson import compute_mean_and_sd
from numerics.ridge_covariates import CovariateRidge
from numerics.trajectories import compute_error_percent


@dataclass(frozen=True)
class UnitScores:
    """Held-out scores on the CPU, NaN where a unit is constant or silent.

    Attributes:
        window_r: (n_units, n_windows).
        measures: `error_percent`, `r` and `mean_rate_r`, each (n_units,).
    """

    window_r: Tensor
    measures: dict[str, Tensor]


class Population:
    """The units of all subjects, with their responses and cross-validation folds.

    Attributes:
        units: A row per unit.
        areas: The unit indices of each area, and of all units.
        measured: (n_images, n_columns), NaN where missing.
        fold_masks: By fold number, (n_images,) masks of the training and the test images.
        is_reported: (n_images,) mask of the images that some fold holds out.
        solvers: By fold number, and by whether they use the preceding rates.
        variances: By fold number, each unit's training variance, summed over its windows.
        preferred_categories: Per unit, the reference of its error percentage.
    """

    def __init__(
        self, data: SpikeDataModule, preceding: bool, alpha: float, device: torch.device
    ) -> None:
        subjects, rows = data.recording.subjects, range(len(data.stimuli))
        self.data, self.axis = data, data.recording.time_axis
        self.device, self.alpha = device, alpha
        self.units = self.axis.collapse_columns(data.recording.targets)
        self.areas = group_units_by_area(self.units)
        self.measured = torch.cat([subject.get_responses(rows) for subject in subjects], 1)
        folds = data.split.fold
        self.fold_masks = {int(folds[masks[1]][0]): masks for masks in data.split.fold_masks}
        self.is_reported = folds != NEVER_HELD_OUT
        categories = [data.categories[row] for row in self.is_reported.nonzero()[:, 0].tolist()]
        self._reference_areas, self.preferred_categories = compute_error_references(
            self.axis, self.measured[self.is_reported], categories
        )
        covariates = {False: self.measured.new_empty(*self.measured.shape, 0, device=device)}
        if preceding:
            covariates[True] = _stack_preceding_rates(data).to(device)
        self.solvers: dict[int, dict[bool, CovariateRidge]] = {}
        self.variances = {}
        for fold, (train, _) in self.fold_masks.items():
            # Only session offsets make the training responses differ between folds.
            if not self.solvers or any(subject.sessions for subject in subjects):
                centered = (item.recenter_for_training(train[item.rows]) for item in subjects)
                responses = torch.cat([item.get_responses(rows) for item in centered], 1).to(device)
                solvers = {key: CovariateRidge(responses, covariates[key]) for key in covariates}
            self.solvers[fold] = solvers
            variance = compute_mean_and_sd(responses[train.to(device)])[1].square()
            variance = self.axis.get_trajectories(variance).nansum(1)
            self.variances[fold] = variance.where(variance > 0, torch.nan)

    def cross_validate(
        self, features: Mapping[int, Tensor], preceding: bool
    ) -> tuple[Tensor, Tensor]:
        """Predict the folds whose (n_images, n_features) features are given, by fold number.

        Returns:
            (n_images, n_columns) predictions, NaN in other folds; and (len(features), n_areas)
            training errors: the mean fraction of a unit's variance that generalized
            cross-validation leaves unexplained.
        """
        regression = _LayerRegression(self, features, preceding)
        predicted = torch.full_like(self.measured, torch.nan)
        fold_masks = (self.fold_masks[fold] for fold in features)
        for block in predict_folds(regression, torch.arange(len(predicted)), 0, fold_masks):
            predicted[block.rows] = block.predicted
        return predicted, torch.stack(regression.training_errors)

    def score_units(self, predicted: Tensor, units: list[int] | slice = slice(None)) -> UnitScores:
        """Score `units` in (n_images, n_columns) predictions, with the same rules as a fit."""
        axis, is_scored = self.axis, self.data.is_scored
        if is_scored is not None:
            predicted = predicted.where(is_scored.repeat_interleave(axis.stride, 1), torch.nan)
        predicted, measured = (
            values.view(len(values), len(self.units), -1)[:, units].flatten(1)
            for values in (predicted, self.measured)
        )
        r = correlate_within_folds(predicted, measured, self.data.split.fold).float()
        trajectories = axis.get_trajectories(predicted), axis.get_trajectories(measured)
        error = compute_error_percent(*trajectories, self._reference_areas[units])
        measures = {
            "error_percent": error if self.data.has_true_zero else error.fill_(torch.nan),
            "r": axis.get_trajectories(r).nanmean(1),
            "mean_rate_r": axis.get_target_values(r),
        }
        return UnitScores(axis.get_trajectories(r), measures)


def _stack_preceding_rates(data: SpikeDataModule) -> Tensor:
    """Return all subjects' scaled (n_images, n_columns, 8) preceding rates; NaN if not recorded."""
    parts, pairs = [], zip(data.get_preceding_rates(), data.get_preceding_scales(), strict=True)
    for subject, (rates, scale) in zip(data.recording.subjects, pairs, strict=True):
        padded = rates.new_full((len(data.stimuli), *rates.shape[1:]), torch.nan)
        parts.append(padded.index_copy_(0, subject.rows, rates * scale))
    return torch.cat(parts, 1)


class _LayerRegression:
    """Fits each fold with that fold's features, and records its (n_areas,) training errors."""

    targets = slice(None)

    def __init__(
        self, population: Population, features: Mapping[int, Tensor], preceding: bool
    ) -> None:
        self._population, self._features, self._preceding = population, features, preceding
        self.training_errors: list[Tensor] = []

    def predict_left_out(self, train_mask: Tensor, test_mask: Tensor) -> Tensor:
        population, device = self._population, self._population.device
        fold = int(population.data.split.fold[test_mask][0])
        solver = population.solvers[fold][self._preceding]
        features = self._features[fold].to(device)
        fit = solver.fit(features, train_mask.to(device), population.alpha)
        errors = population.axis.get_trajectories(fit.gcv_error).nansum(1)
        errors /= population.variances[fold]
        area_errors = [errors[units].nanmean() for units in population.areas.values()]
        self.training_errors.append(torch.stack(area_errors).cpu())
        predicted = fit.predict(features[test_mask], solver.covariates[test_mask])
        return predicted.to(population.measured)
