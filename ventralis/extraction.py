"""Exporting the features that the models are fitted on."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from datamodules.image_inputs import Images, load_stimuli
from encoders.backbones import BackboneSpec, Precision, as_backbone_spec
from encoders.features import FeaturePipeline


def extract_features(
    images: Images,
    backbone: BackboneSpec | Mapping[str, Any] | str | nn.Module,
    precision: Precision = "auto",
) -> dict[str, NDArray[np.float32]]:
    """Return a backbone's features through the cache, computed on a GPU if there is one.

    Args:
        images: A directory, paths, PIL images, or a uint8 array of (n, height, width, 3).
        backbone: A `BackboneSpec`, a dict with a config's keys, a network's name or a module.
        precision: `auto` is bfloat16 where the hardware has it, else float32.

    Returns:
        An (n_images, ...) array per tap, in the taps' order. Maps are (n_images, channels, rows,
        columns). The key is the layer's name, plus `:POOL` if several taps share the layer.
    """
    stimuli = load_stimuli(images)
    pipeline = FeaturePipeline([as_backbone_spec(backbone)], precision)
    pipeline.to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    (source,) = pipeline.sources
    names = [output.name for output in source.list_outputs()]
    counts, arrays = Counter(names), {}
    taps = pipeline.read_taps(stimuli, pipeline.features)
    for index, (name, values) in enumerate(zip(names, taps, strict=True)):
        key = name if counts[name] == 1 else f"{name}:{source.spec.taps[index].pool}"
        arrays[f"{key}:{index}" if key in arrays else key] = values.numpy()
    return arrays
