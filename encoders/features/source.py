"""The interface of everything that maps images to features."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from datamodules.batches import ImageBatch
from encoders.backbones import BackboneSpec, Precision


@dataclass(frozen=True)
class SourceOutput:
    """One of the tensors that a source extracts.

    Attributes:
        name: Such as a layer's name.
        shape: Of one image's features.
        band: The group of outputs that it is fitted with.
        is_shared_band: Whether other outputs with the same `band` belong to that group.
    """

    name: str
    shape: tuple[int, ...]
    band: str
    is_shared_band: bool = False


@dataclass(frozen=True)
class Feature:
    """One output of one source.

    Attributes:
        source_index: The source's index in the pipeline.
        tap_index: The output's index in the source.
        band: The group of outputs that it is fitted with.
        shape: Of one image's features.
    """

    source_index: int
    tap_index: int
    band: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        """The number of values per image."""
        return prod(self.shape)


class FeatureSource(ABC):
    """Maps a batch of images to feature tensors. Several threads may call `extract` at once.

    Args:
        spec: The entry in the model's `backbones` that names this source.
        precision: The model's setting.
    """

    def __init__(self, spec: BackboneSpec, precision: Precision = "auto") -> None:
        self.spec, self.precision = spec, precision

    @abstractmethod
    def list_outputs(self) -> list[SourceOutput]:
        """Describe the tensors that `extract` returns."""

    @abstractmethod
    def extract(self, batch: ImageBatch, device: torch.device) -> list[Tensor]:
        """Return an (n_images, *shape) tensor on `device` for each output."""

    @abstractmethod
    def get_fingerprint(self, output_index: int) -> dict[str, Any]:
        """Return all that an output depends on besides the image, as JSON values.

        It keys the cache, and a checkpoint refuses features with another fingerprint.
        """

    def get_dtype(self, device: torch.device) -> torch.dtype:
        """Return the precision of the computation on `device`."""
        return torch.float32

    def get_min_itemsize(self, output_index: int, device: torch.device) -> int:
        """Return a lower bound of the bytes per value of an output, for checks of disk space."""
        return self.get_dtype(device).itemsize

    def describe(self, device: torch.device) -> dict[str, str]:
        """Return the source's entry in `metrics.json`."""
        precision = str(self.get_dtype(device)).removeprefix("torch.")
        name = self.spec.name
        return {"name": name, "weights": "none", "weights_sha256": "", "precision": precision}
