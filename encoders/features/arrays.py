"""Features that the data supplies as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules.batches import ImageBatch
from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from encoders.backbones import BackboneSpec
from encoders.features.source import FeatureSource, SourceOutput


class ArraySource(FeatureSource):
    """Stacks the rows in `Stimulus.features`. Each array is a band, and none is cached.

    Args:
        shapes: By band, the shape of one image's features.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__(BackboneSpec("arrays"))
        self.shapes = {band: tuple(shape) for band, shape in shapes.items()}

    def list_outputs(self) -> list[SourceOutput]:
        """Describe each array."""
        return [SourceOutput(band, shape, band) for band, shape in self.shapes.items()]

    def extract(self, batch: ImageBatch, device: torch.device) -> list[Tensor]:
        """Return the batch's rows of each array."""
        return [self.read_band(batch.stimuli, band).to(device) for band in self.shapes]

    def get_fingerprint(self, output_index: int) -> dict[str, Any]:
        """Return the array's name and shape."""
        return vars(self.list_outputs()[output_index])

    def read_band(self, stimuli: Sequence[Stimulus], band: str) -> Tensor:
        """Return one array's (len(stimuli), *shape) rows."""
        self.check_stimuli(stimuli)
        rows = [stimulus.features[band] for stimulus in stimuli]
        return torch.stack(rows) if rows else torch.zeros(0, *self.shapes[band])

    def check_stimuli(self, stimuli: Sequence[Stimulus]) -> None:
        """Raise `InputError` unless every image has a row of each array in the expected shape."""
        for stimulus in stimuli:
            for band, shape in self.shapes.items():
                if band not in stimulus.features:
                    available = format_truncated_list(stimulus.features) or "none"
                    raise InputError(
                        f"The model needs the feature array '{band}', but the image "
                        f"'{stimulus.name}' has {available}. Supply it as `features` in Python, "
                        "or with `data.features`."
                    )
                if (actual := tuple(stimulus.features[band].shape)) != shape:
                    raise InputError(
                        f"The model was fitted on '{band}' features of shape {shape} per image, "
                        f"but '{stimulus.name}' has {actual}."
                    )
