"""The encoder of Zhang et al. 2024: a truncated SVD of one layer, and a ridge per window."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from datamodules.base import ImageDataModule
from datamodules.errors import InputError
from datamodules.images import Stimulus
from datamodules.spikes import SpikeDataModule
from datamodules.spikes.settings import PRECEDING_WINDOW_COUNT
from encoders.accumulator import ResponseAccumulator
from encoders.backbones import BackboneSpec, Precision, Tap, as_backbone_spec
from encoders.backbones.resnet_layers import list_resnet_layers
from encoders.closed_form import ClosedFormEncoder
from encoders.cross_validation import Regression
from encoders.distributed import DistributedContext
from encoders.features import FeaturePipeline
from encoders.spikes import feature_sets
from encoders.spikes.feature_sets import TIME_STEPS, FeatureSet
from encoders.spikes.regression import TrajectoryRegression
from encoders.spikes.scores import SpikeAccumulator
from numerics.design import DesignMatrix

_UNRECORDED_IMAGE_MESSAGE = (
    "A + PreFR model needs each unit's rates just before the window, so it cannot predict an "
    "image that was never recorded. Score recorded images with `test`, or fit again with "
    "`model.preceding` set to false."
)


class TrajectoryEncoder(ClosedFormEncoder):
    """Predicts each unit in each window from the leading SVD components of one layer.

    Args:
        backbone: A ResNet or a SEW-ResNet. Any other network must list its `taps`.
        layer: The number of the tap to use, from 1. A ResNet18 has 17.
        feature_set: `CNN`; or for a spiking network `T-avg`, `Ts` or `T1` to `T4`.
        preceding: Use 8 of the regressors for the unit's rates just before the window (+ PreFR).
            Such a model scores recorded images, but cannot predict new ones.
        dimensions: The total number of regressors.
        alpha: The ridge penalty, on unscaled features and on rates in spikes/s.
        precision: The backbone's precision. A spiking network always runs in float32.
    """

    datamodule_class = SpikeDataModule

    def __init__(
        self,
        backbone: BackboneSpec,
        layer: int = 14,
        feature_set: FeatureSet = "CNN",
        preceding: bool = False,
        dimensions: int = 40,
        alpha: float = 1.0,
        precision: Precision = "auto",
    ) -> None:
        backbone = as_backbone_spec(backbone)
        taps = get_layer_taps(backbone)
        if not 1 <= layer <= len(taps):
            raise InputError(f"`model.layer` is {layer}, but the layers are 1 to {len(taps)}.")
        if feature_set not in TIME_STEPS:
            names = ", ".join(TIME_STEPS)
            raise InputError(f"`model.feature_set` is {feature_set}, but must be one of {names}.")
        if not alpha > 0:
            raise InputError(f"`model.alpha` is {alpha:g}, but must exceed 0.")
        if feature_sets.count_components(feature_set, dimensions, preceding) < 1:
            name = feature_sets.format_name(feature_set, preceding)
            raise InputError(f"`model.dimensions` is {dimensions}: {name} has no component left.")
        super().__init__(FeaturePipeline([replace(backbone, taps=[taps[layer - 1]])], precision))
        self._taps, self.layer, self.feature_set = backbone.taps, layer, feature_set
        self.preceding, self.dimensions, self.alpha = preceding, dimensions, alpha
        # By image digest, the (n_columns, 8) preceding rates of the recording that is being scored
        self._preceding_rates: dict[str, Tensor] = {}

    def get_settings(self) -> dict[str, Any]:
        """Return the hyperparameters as plain values, with the backbone's defaults resolved."""
        spec = replace(self.pipeline.backbones[0].spec, taps=self._taps)
        return super().get_settings() | {"backbone": spec.to_settings()}

    def describe(self) -> dict[str, Any]:
        """Add the names of the layer and the feature set."""
        return super().describe() | {
            "layer": self.pipeline.backbones[0].spec.taps[0].layer,
            "feature_set": feature_sets.format_name(self.feature_set, self.preceding),
        }

    def load_backbones(self, device: torch.device) -> None:
        """Also check that the feature set matches the network."""
        super().load_backbones(device)
        has_time_steps = feature_sets.has_time_steps(self.pipeline.features[0].shape)
        if has_time_steps == (self.feature_set == "CNN"):
            raise InputError(
                f"`model.feature_set` is {self.feature_set}, which does not match "
                f"'{self.pipeline.backbones[0].spec.name}'. Use CNN for a network without time "
                "steps, and any other set for a spiking network."
            )

    def bind_covariates(self, stage: str, data: ImageDataModule, columns: list[Tensor]) -> None:
        """Store the preceding rates of the images to score; reject images that have none."""
        if not self.preceding:
            return
        if stage == "predict":
            raise InputError(_UNRECORDED_IMAGE_MESSAGE)
        assert isinstance(data, SpikeDataModule)
        by_subject = data.get_preceding_rates()  # In a fit, fails before features are computed
        if stage != "fit":
            digests = [stimulus.digest for stimulus in data.stimuli]
            rates = torch.full((len(digests), len(self.targets), PRECEDING_WINDOW_COUNT), torch.nan)
            subjects = zip(data.recording.subjects, columns, by_subject, strict=True)
            for subject, subject_columns, subject_rates in subjects:
                rates[subject.rows[:, None], subject_columns] = subject_rates
            self._preceding_rates = dict(zip(digests, rates, strict=True))

    def prepare_inputs(self, stimuli: Sequence[Stimulus]) -> list[Tensor]:
        """Return the features of each time step, followed by any preceding rates."""
        if self.preceding and any(s.digest not in self._preceding_rates for s in stimuli):
            raise InputError(_UNRECORDED_IMAGE_MESSAGE)
        inputs = self._split_time_steps(super().prepare_inputs(stimuli)[0])
        if self.preceding:
            rates = [self._preceding_rates[stimulus.digest] for stimulus in stimuli]
            empty = torch.zeros(0, 1, PRECEDING_WINDOW_COUNT)
            inputs.append(torch.stack(rates) if rates else empty)
        return inputs

    def compute_outputs(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        """Return the prediction from the layer plus that from any preceding rates."""
        if not self.preceding:
            return super().compute_outputs(inputs)
        predicted = super().compute_outputs(inputs[:-1])["prediction"]
        weights = torch.cat([readout.own_weights for readout in self.readouts])
        return {"prediction": predicted + (inputs[-1].to(weights) * weights).sum(2).to(predicted)}

    def create_regression(
        self, subject_index: int, stimuli: Sequence[Stimulus], distributed: DistributedContext
    ) -> Regression:
        """Build the regression problem for `recording.subjects[subject_index]` from `stimuli`."""
        data, device = self.datamodule, self.float64_device
        assert isinstance(data, SpikeDataModule)
        subject = data.recording.subjects[subject_index]
        covariates = subject.responses.new_empty(*subject.responses.shape, 0)
        scale = torch.ones(len(subject.targets), 1)
        if self.preceding:
            scale = data.get_preceding_scales()[subject_index]
            covariates = data.get_preceding_rates()[subject_index] * scale
        features = self.pipeline.read_features(stimuli, self.pipeline.features).to(device)
        targets = distributed.get_shard_slice(len(subject.targets), self.time_axis.stride)
        return TrajectoryRegression(
            subject,
            [DesignMatrix(values, centre=False) for values in self._split_time_steps(features)],
            covariates[:, targets].to(device),
            targets,
            feature_sets.count_components(self.feature_set, self.dimensions, self.preceding),
            self.alpha,
            distributed,
            scale[targets],
        )

    def _split_time_steps(self, features: Tensor) -> list[Tensor]:
        shape, steps = self.pipeline.features[0].shape, TIME_STEPS[self.feature_set]
        return [feature_sets.select_time_step(features, shape, step) for step in steps]

    def _predict_fold(
        self,
        regression: Regression,
        subject_index: int,
        masks: tuple[Tensor, Tensor],
        heldout: ResponseAccumulator,
    ) -> None:
        """Also predict the fold from the preceding rates alone."""
        super()._predict_fold(regression, subject_index, masks, heldout)
        if self.preceding:
            assert isinstance(heldout, SpikeAccumulator)
            assert isinstance(regression, TrajectoryRegression)
            heldout.control = heldout.control or self._create_accumulator(heldout.image_mask)
            control_regression = copy(regression)  # Shares the cached solver
            control_regression.designs = []
            super()._predict_fold(control_regression, subject_index, masks, heldout.control)


def get_layer_taps(backbone: BackboneSpec) -> list[Tap]:
    """Return the listed taps or else the paper's layers, without averaging over time steps."""
    taps = backbone.taps or [Tap(layer, "none") for layer in list_resnet_layers(backbone.name)]
    return [replace(tap, time="keep", band=None) for tap in taps]
