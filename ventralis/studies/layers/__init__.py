"""The comparison of networks, layers and feature sets in Zhang et al. 2024."""

from ventralis.studies.layers.study import Layers

__all__ = ["Layers"]
