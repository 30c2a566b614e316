"""The models that can be asked for by name, and their place in the cache."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..paths import expand, read_yaml
from .descriptor import Descriptor, parse_descriptor


def cache_folder() -> Path:
    """Where downloaded models are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jsk_dl_perception")
    return expand(os.environ.get("JSK_DL_CACHE_DIR") or default) / "models"


@dataclass(frozen=True)
class Entry:
    """One model of the catalog."""

    name: str
    summary: str
    credit: str
    licence: str
    url: str
    sha256: str
    descriptor: dict[str, Any]

    @property
    def path(self) -> Path:
        """The model's file in the cache, whether or not it is there yet."""
        return Path(self.describe().weights)

    def describe(self) -> Descriptor:
        """The descriptor of the cached file."""
        return parse_descriptor(self.descriptor, cache_folder())


CATALOG = {name: Entry(name, **entry) for name, entry in read_yaml(Path(__file__).with_name("catalog.yaml")).items()}
