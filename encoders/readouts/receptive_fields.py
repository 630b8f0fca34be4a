"""Receptive fields: copies of a band of features, each weighted by a Gaussian over the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from encoders.features import Feature
from numerics.maps import create_center_bias_map


@dataclass(frozen=True)
class Band:
    """Taps that are fitted by one ridge regression.

    Attributes:
        name: The band's name in output columns.
        taps: The features, concatenated in this order.
        gain: (n_features,) factors on the features, if the band has a receptive field.
    """

    name: str
    taps: Sequence[Feature]
    gain: Tensor | None = None

    def apply_gain(self, features: Tensor) -> Tensor:
        """Multiply (n, n_features) features by the receptive field, if there is one."""
        return features if self.gain is None else features * self.gain.to(features)


def create_receptive_field_bands(name: str, taps: Sequence[Feature], grid_size: int) -> list[Band]:
    """Create one band per Gaussian of a square grid with a spacing of one SD.

    `grid_size=1` gives a single band without a receptive field.
    """
    if grid_size == 1:
        return [Band(name, taps)]
    bands, sd = [], 1 / (grid_size + 1)
    for row, column in product(range(1, grid_size + 1), repeat=2):
        gains = [_compute_gain(tap.shape, sd, (row * sd, column * sd)) for tap in taps]
        bands.append(Band(f"{name}:{row},{column}", taps, torch.cat(gains)))
    return bands


def _compute_gain(shape: tuple[int, ...], sd: float, center: tuple[float, float]) -> Tensor:
    """Return the flattened Gaussian over a tap's cells; ones for a tap without spatial axes."""
    if len(shape) < 3:
        return torch.ones(shape).flatten()
    return create_center_bias_map(shape[-2:], (sd, sd), center).expand(shape).flatten()
