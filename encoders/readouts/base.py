"""The interface of a closed-form readout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor


@dataclass
class Readout(ABC):
    """A fitted map from bands of features to one subject's targets.

    A subclass is a dataclass of tensors and plain values. Checkpoints store its fields by name.
    """

    @classmethod
    @abstractmethod
    def fit(cls, bands: Sequence[Tensor], responses: Tensor, groups: Tensor | None) -> Self:
        """Fit on the device of the tensors.

        Args:
            bands: Per band, (n, n_features) float32.
            responses: (n, n_targets), NaN where missing.
            groups: (n,) labels of rows that any inner cross-validation must keep together.
        """

    @abstractmethod
    def predict(self, bands: Sequence[Tensor]) -> Tensor:
        """Map (n, n_features) features per band to (n, n_targets) responses."""

    def to(self, device: torch.device) -> Self:
        """Return the same readout on `device`."""
        return type(self)(**move_data_to_device(vars(self), device))
