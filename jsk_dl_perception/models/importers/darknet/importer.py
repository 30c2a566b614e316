"""TEMPORARY."""

from jsk_dl_perception.models.importers.darknet import (
    build_darknet,
)

__all__ = ["build_darknet"]
