"""Darknet's obj.data, which names a data set's files."""

import os
from collections.abc import Mapping
from pathlib import Path

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import read_text


def read_options(path: Path) -> dict[str, str]:
    """Its keys and values. Of two equal keys, Darknet takes the first."""
    pairs = (line.partition("=") for line in reversed(read_text(path).split("\n")))
    return {key.strip(): value.partition("#")[0].strip() for key, _, value in pairs}


def named_file(path: Path, options: Mapping[str, str], key: str) -> Path | None:
    """The file that a key names, or None without that key."""
    if not (written := options.get(key, "").replace("\\", "/")):
        return None
    # The path starts wherever Darknet was run, which is usually above this file, and often on another machine.
    places = [*(folder / written for folder in path.parents), path.parent / written.rpartition("/")[2]]
    if not (found := next(filter(os.path.isfile, places), None)):
        raise InputError(f"{path} names {written[:200]}, which is not there; put that file beside it")
    return found
