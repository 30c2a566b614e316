"""The file of pipeline.launch.py: cameras, and the detectors on each. It is read in ROS's own Python."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from typing import Any

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path, read_yaml
from jsk_dl_perception.settings import LAUNCHED, TOPICS

FORMAT_VERSION = 1
_SETTINGS = LAUNCHED | {"image": replace(TOPICS["depth"], name="image")}
_NAME = r"(?a)(?!\d)\w+"
# The catalog's own module needs OpenCV.
_CATALOG = Path(__file__).parents[2] / "models/catalog.yaml"


@dataclass(frozen=True)
class Planned:
    """One node. Without a `name` it has the launch's."""

    camera: str
    name: str | None
    values: dict[str, Any]


def read_pipeline(path: Path) -> list[Planned]:
    """The nodes that a file describes. Raises InputError with every mistake in it."""
    reader = _Reader(path.parent)
    planned = reader.file(read_yaml(path))
    if reader.mistakes:
        raise InputError("\n  ".join([f"{path} cannot be used:", *reader.mistakes]))
    return planned


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.mistakes: list[str] = []

    @contextmanager
    def _at(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.mistakes.append(f"{key}: {error}")

    def file(self, content: object) -> list[Planned]:
        top = self._map(content, "the file")
        if any(isinstance(part, dict) and "ros__parameters" in part for part in top.values()):
            self.mistakes.append("it is a ROS parameter file; give it as params_file")
            return []
        if (version := top.get("format_version") or str(FORMAT_VERSION)) != str(FORMAT_VERSION):
            self.mistakes.append(f"format_version: it is {version!r}, but this release reads {FORMAT_VERSION}")
            return []
        for key in (key for key in top if key not in ("format_version", "defaults", "cameras")):
            hint = did_you_mean(key, ("format_version", "defaults", "cameras"))
            self.mistakes.append(f"{key}: {'it belongs under defaults' if key in _SETTINGS else 'unknown key' + hint}")
        defaults = self._settings(self._map(top.get("defaults"), "defaults"), "defaults")
        cameras = self._named(top.get("cameras"), "cameras")
        return [node for name, entry in cameras.items() for node in self._camera(name, entry, defaults)]

    def _camera(self, camera: str, entry: dict[str, Any], defaults: dict[str, Any]) -> Iterator[Planned]:
        where = f"cameras.{camera}"
        shared = defaults | self._settings(entry, where, ["detectors"])
        own: dict[Any, dict[str, Any]] = {None: {}}
        if "detectors" in entry:
            detectors = self._named(entry["detectors"], f"{where}.detectors")
            own = {name: self._settings(its, f"{where}.detectors.{name}") for name, its in detectors.items()}
        nodes = [Planned(camera, name, shared | values) for name, values in own.items()]
        if not all(node.values.get("image") for node in nodes) and not any(where in each for each in self.mistakes):
            self.mistakes.append(f"{where}.image: it is missing; give the camera's topic")
        yield from nodes

    def _map(self, content: object, where: str) -> dict[str, Any]:
        if not isinstance(content, dict):
            if _given(content):
                self.mistakes.append(f"{where}: expected lines of `key: value`, not {str(content)[:60]}")
            return {}
        # YAML's merge key, which a loader that keeps every value as text leaves alone.
        merged = content.get("<<", [])
        found: dict[str, Any] = {}
        for other in reversed(merged if isinstance(merged, list) else [merged]):
            found |= self._map(other, f"{where}.<<")
        return found | {key: _given(value) for key, value in content.items() if key != "<<"}

    def _named(self, content: object, where: str) -> dict[str, dict[str, Any]]:
        if not content:
            self.mistakes.append(f"{where}: there are none; give each a line `name:`, with its settings below")
        found = {}
        for name, entry in self._map(content, where).items():
            if name in _SETTINGS and not isinstance(entry, dict):
                self.mistakes.append(f"{where}.{name}: expected a name with settings below it, but this is a setting")
                continue
            if not re.fullmatch(_NAME, name):
                self.mistakes.append(f"{where}.{name}: a ROS name has letters, digits and _, and no digit first")
            found[name] = self._map(entry, f"{where}.{name}")
        return found

    def _settings(self, entry: dict[str, Any], where: str, others: Collection[str] = ()) -> dict[str, Any]:
        values = {}
        for key in (key for key in entry if key not in others):
            with self._at(f"{where}.{key}"):
                if key not in _SETTINGS:
                    known = [*_SETTINGS, *others]
                    raise InputError("unknown key" + (did_you_mean(key, known) or f"; known are {', '.join(known)}"))
                values[key] = self._placed(key, _SETTINGS[key].parse(entry[key]))
        return values

    def _placed(self, key: str, value: Any) -> Any:
        """A path in the file is relative to the file."""
        if key not in ("model", "label_names") or not isinstance(value, str):
            return value
        catalog = read_yaml(_CATALOG) if key == "model" else {}
        if value in catalog:
            return value
        if os.path.exists(path := expand_path(value, self._folder)):
            return str(path)
        if key == "label_names":
            return value
        hint = did_you_mean(path.name, [*catalog, *glob("*", root_dir=path.parent)])
        raise InputError(f"{path} does not exist, and is not in the catalog{hint}")


def _given(value: object) -> Any:
    return None if value in ("~", "null") else value
