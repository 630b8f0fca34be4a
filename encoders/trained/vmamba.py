"""The VMamba encoder of Piskovskyi et al. (2024)."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor, nn

from datamodules.errors import InputError
from encoders.trained.heads import ColumnSelector, Head, LinearHead, get_label_column, group_columns
from encoders.trained.training import TrainedEncoder


class VMambaEncoder(TrainedEncoder):
    """A trunk with a head per hemisphere: layer norm, global average, linear.

    Args:
        backbone: The trunk, with one unpooled tap on its last map.
        phases: The training schedule.
        precision: Precision of the backbone while it is frozen.
    """

    def make_head(self, targets: pd.DataFrame, shared: bool) -> Head:
        """Build a head per hemisphere, or a single one if the data has no hemisphere labels."""
        shapes = self.backbone.shapes
        if [len(shape) for shape in shapes] != [3]:
            raise InputError(f"VMambaEncoder needs exactly one tap, on a map, not shapes {shapes}.")
        return HemisphereHeads(shapes[0][0], list(get_label_column(targets, "hemisphere")))

    def compute_loss(self, predicted: Tensor, measured: Tensor) -> Tensor:
        """Sum the hemispheres' mean squared errors."""
        head, mse = self.get_subject_model(self.model_key).head, super().compute_loss
        assert isinstance(head, HemisphereHeads)
        losses = [mse(select(predicted), select(measured)) for select in head.selectors]
        return torch.stack(losses).sum()


class HemisphereHeads(LinearHead):
    """A layer norm and a linear map per hemisphere.

    Attributes:
        selectors: Per hemisphere, the selector of its targets.
    """

    def __init__(self, width: int, hemispheres: Sequence[str]) -> None:
        super().__init__()
        self._columns, order = group_columns(hemispheres)
        self.selectors = nn.ModuleList(map(ColumnSelector, self._columns))
        self.restore_order = ColumnSelector(order)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self._columns)
        self.linears = nn.ModuleList(nn.Linear(width, len(index)) for index in self._columns)

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        """Return (n, n_targets) z-scores."""
        scores = [linear(self.embed_taps(taps, index)) for index, linear in enumerate(self.linears)]
        ordered: Tensor = self.restore_order(torch.cat(scores, 1))
        return ordered

    def embed_taps(self, taps: Sequence[Tensor], hemisphere_index: int = 0) -> Tensor:
        """Return (n, width) pooled features. All hemispheres' norms are equal before training."""
        normed: Tensor = self.norms[hemisphere_index](taps[0].flatten(2).mT)
        return normed.mean(1)

    def set_linear_weights(self, weights: Tensor, intercept: Tensor, embedded: Tensor) -> None:
        """Load each hemisphere's columns of the solution."""
        for linear, index in zip(self.linears, self._columns, strict=True):
            linear.load_state_dict({"weight": weights.T[index], "bias": intercept[index]})
