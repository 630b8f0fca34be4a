"""Sources of features, and the pipeline that caches them."""

from encoders.features.arrays import ArraySource
from encoders.features.pipeline import FeaturePipeline
from encoders.features.source import Feature, FeatureSource, SourceOutput
from encoders.features.source_list import FEATURE_SOURCES

__all__ = [
    "FEATURE_SOURCES",
    "ArraySource",
    "Feature",
    "FeaturePipeline",
    "FeatureSource",
    "SourceOutput",
]
