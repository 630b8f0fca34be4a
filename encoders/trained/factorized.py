"""The factorized encoder of Lane and Kiar (2023), sixth in Algonauts 2023."""

from collections.abc import Callable, Sequence
from math import prod

import pandas as pd
import torch
from torch import Tensor, nn

from encoders.backbones import BackboneSpec, Precision
from encoders.trained.heads import ColumnSelector, Head, HeadInputs, factorize_targets
from encoders.trained.model import SHARED_MODEL_KEY
from encoders.trained.phases import Phase
from encoders.trained.training import TrainedEncoder
from numerics.design import DesignMatrix

# The decoder's components come from at most this many rows, which bounds time and memory.
_MAX_PCA_ROWS = 10_000
_MEAN_MOMENTUM = 0.01


class FactorizedEncoder(TrainedEncoder):
    """Feature projection times learned spatial pooling, mapped to the responses' components.

    Args:
        backbone: The trunk, with a tap on each block that is used.
        phases: The training schedule.
        width: Size of the latent vector.
        components: Number of principal components of the responses in the frozen decoder.
        dropout: Dropout probability of the taps' values.
        centre: Subtract the taps' running means first. The published model does not; with few
            images it helps, since dropout then adds no noise to the features' constant part.
        precision: Precision of the backbone while it is frozen.
    """

    def __init__(
        self,
        backbone: BackboneSpec,
        phases: list[Phase],
        width: int = 1024,
        components: int = 2048,
        dropout: float = 0.9,
        centre: bool = False,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(backbone, phases, precision)
        self.width, self.components, self.dropout, self.centre = width, components, dropout, centre

    def make_head(self, targets: pd.DataFrame, shared: bool) -> Head:
        """Build a head in which targets with the same name share a decoder column."""
        settings = self.width, self.components, self.dropout, self.centre
        return FactorizedHead(self.backbone.shapes, targets, *settings)

    @property
    def group_targets(self) -> list[str]:
        """The distinct target names, if one model was trained on all subjects."""
        return factorize_targets(self.targets)[0] if SHARED_MODEL_KEY in self.parts else []

    def compute_outputs(self, inputs: HeadInputs) -> dict[str, Tensor]:
        """Add the prediction of the shared map alone, in the subjects' mean units."""
        if SHARED_MODEL_KEY not in self.parts:
            return super().compute_outputs(inputs)
        model = self.get_subject_model(SHARED_MODEL_KEY)
        assert isinstance(model.head, FactorizedHead)
        group = torch.zeros(0, len(self.group_targets))
        if len(inputs if isinstance(inputs, Tensor) else inputs[0]):
            inputs = model.compute_taps(inputs, self.backbone)
            group = model.head.predict_group(inputs).cpu()
        moments = pd.DataFrame(torch.stack([self.mean, self.scale], 1).numpy())
        moments = moments.groupby(self.targets["target"], sort=False).mean()
        mean, scale = torch.tensor(moments.to_numpy()).T
        return super().compute_outputs(inputs) | {"group_prediction": mean + scale * group}


class _Block(nn.Module):
    """Each latent value has separate channel weights and spatial pooling weights."""

    mean: Tensor
    n_batches: Tensor

    def __init__(self, shape: tuple[int, ...], width: int, dropout: float, centre: bool) -> None:
        super().__init__()
        position_count = prod(shape[1:])
        self.dropout, self.centre = dropout, centre
        self.register_buffer("mean", torch.zeros(position_count, shape[0]))
        self.register_buffer("n_batches", torch.zeros(()))
        self.project = nn.Linear(shape[0], width, bias=False)
        self.pool = nn.Parameter(torch.empty(position_count, width))
        self.norm = nn.BatchNorm1d(width)
        nn.init.trunc_normal_(self.project.weight, std=0.02)
        nn.init.normal_(self.pool, 1 / position_count, 0.1 / position_count)

    def forward(self, maps: Tensor) -> Tensor:
        tokens = maps.reshape(*maps.shape[:2], -1).mT
        if self.centre and self.training:
            weight = self.n_batches.add_(1).reciprocal().clamp(min=_MEAN_MOMENTUM)
            self.mean.lerp_(tokens.detach().mean(0), weight)
        tokens = tokens - self.mean if self.centre else tokens
        tokens = nn.functional.dropout(tokens, self.dropout, self.training)
        latent: Tensor = self.norm((self.project(tokens) * self.pool).sum(1))
        return latent


class FactorizedHead(Head):
    """Averages the blocks, applies a shared and a per-subject map, then a frozen decoder."""

    decoder: Tensor

    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        targets: pd.DataFrame,
        width: int,
        components: int,
        dropout: float,
        centre: bool,
    ) -> None:
        super().__init__()
        names, self._columns = factorize_targets(targets)
        self.selectors = nn.ModuleList(map(ColumnSelector, self._columns))
        components = min(components, len(names))
        self.blocks = nn.ModuleList(_Block(shape, width, dropout, centre) for shape in shapes)
        self.shared = nn.Linear(width, components, bias=False)
        # The per-subject maps. Checkpoints contain this attribute's name.
        self.own = nn.ModuleList(nn.Linear(width, components) for _ in self._columns)
        self.register_buffer("decoder", torch.zeros(components, len(names)))
        nn.init.trunc_normal_(self.shared.weight, std=0.02)
        for parameter in self.own.parameters():
            nn.init.zeros_(parameter)

    def initialize_from_data(self, sample: Callable[[int], list[Tensor]]) -> None:
        """Set the decoder to the principal axes of all subjects' zero-mean training responses."""
        blocks = [
            scores.new_zeros(len(scores), self.decoder.shape[1]).index_copy_(1, columns, scores)
            for scores, columns in zip(
                sample(_MAX_PCA_ROWS // len(self.own)), self._columns, strict=True
            )
        ]
        axes = DesignMatrix(torch.cat(blocks)).compute_principal_axes(max_axes=len(self.decoder))
        components = axes.projection.compute_feature_weights(torch.eye(len(axes.eigenvalues))).T
        self.decoder[: len(components)] = components

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        """Return the subjects' targets, concatenated along the columns."""
        latent = self._compute_latent(taps)
        shared, pairs = self.shared(latent), zip(self.own, self.selectors, strict=True)
        scores = [select((shared + linear(latent)) @ self.decoder) for linear, select in pairs]
        return torch.cat(scores, 1)

    def predict_group(self, taps: Sequence[Tensor]) -> Tensor:
        """Return (n, distinct targets) predictions of the shared map alone."""
        scores: Tensor = self.shared(self._compute_latent(taps)) @ self.decoder
        return scores

    def _compute_latent(self, taps: Sequence[Tensor]) -> Tensor:
        latents = [block(tap) for block, tap in zip(self.blocks, taps, strict=True)]
        return torch.stack(latents).mean(0)
