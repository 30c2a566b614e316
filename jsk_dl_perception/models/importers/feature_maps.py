"""TEMPORARY."""

from jsk_dl_perception.models.importers.building_blocks import (
    FeatureMap,
)

__all__ = ["FeatureMap"]
