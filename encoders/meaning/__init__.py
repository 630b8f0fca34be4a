"""Scene meaning maps from frozen features and linear heads."""

from encoders.meaning.model import MeaningEncoder

__all__ = ["MeaningEncoder"]
