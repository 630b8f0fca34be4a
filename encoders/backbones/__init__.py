"""Frozen networks and the taps that features are read from."""

from encoders.backbones.backbone import Backbone
from encoders.backbones.spec import BackboneSpec, Precision, Tap, as_backbone_spec

__all__ = ["Backbone", "BackboneSpec", "Precision", "Tap", "as_backbone_spec"]
