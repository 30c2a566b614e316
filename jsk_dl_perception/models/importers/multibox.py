"""TEMPORARY."""

from jsk_dl_perception.models.importers.building_blocks import Priors as Table
from jsk_dl_perception.models.importers.building_blocks import decode_offsets as apply_offsets
from jsk_dl_perception.models.importers.building_blocks import grid_priors as tile_priors

__all__ = ["Table", "apply_offsets", "tile_priors"]
