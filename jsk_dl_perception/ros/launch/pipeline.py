"""Reading the file of pipeline.launch.py, which lists cameras and the detectors on each. See docs/pipelines.md."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path, read_yaml
from jsk_dl_perception.settings import LAUNCHED, TOPICS
from jsk_dl_perception.unknown_settings import advice

FORMAT_VERSION = 1
#: The parsed values of only those settings that a file gives, so that the others can come from elsewhere.
GivenValues = dict[str, Any]
_YamlMapping = dict[str, Any]
_TOP_KEYS = ("format_version", "defaults", "cameras")
_SETTINGS = LAUNCHED | {"image": replace(TOPICS["depth"], name="image")}
_ROS_NAME = r"(?a)(?!\d)\w+"
_MERGE_KEY = "<<"
# The catalog's own module needs OpenCV.
_CATALOG_FILE = Path(__file__).parents[2] / "models/catalog.yaml"


@dataclass(frozen=True)
class NodeSpec:
    """One detector node of a pipeline."""

    camera: str
    #: None stands for the launch argument `name`.
    name: str | None
    #: Its settings, and its topic as `image`.
    values: GivenValues


def read_pipeline(path: Path) -> list[NodeSpec]:
    """Return the nodes that a file describes. Raises InputError, which lists every mistake in it."""
    parser = _Parser(path.parent)
    nodes = parser.parse_file(read_yaml(path))
    if parser.mistakes:
        raise InputError("\n  ".join([f"{path} cannot be used:", *map(str, parser.mistakes)]))
    return nodes


class _Mistake(NamedTuple):
    #: The keys that lead to it, such as `cameras.front.image`.
    where: str
    problem: str

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}" if self.where else self.problem


class _Parser:
    """Goes on after a mistake, so that the user sees all of them at once. Paths are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.mistakes: list[_Mistake] = []

    def parse_file(self, content: object) -> list[NodeSpec]:
        """Return the nodes in a file's content. They are of no use if there are mistakes."""
        top = self._mapping(content, "the file")
        if any(isinstance(section, dict) and "ros__parameters" in section for section in top.values()):
            self._report("", "it is a ROS parameter file; give it as params_file")
            return []
        version = top.get("format_version") or str(FORMAT_VERSION)
        if version != str(FORMAT_VERSION):
            self._report("format_version", f"it is {version!r}, but this release reads {FORMAT_VERSION}")
            return []
        for key in top:
            if key in _SETTINGS:
                self._report(key, "it belongs under defaults")
            elif key not in _TOP_KEYS:
                self._report(key, f"unknown key{did_you_mean(key, _TOP_KEYS)}")
        defaults = self._settings(self._mapping(top.get("defaults"), "defaults"), "defaults")
        nodes = []
        for camera, section in self._named_sections(top.get("cameras"), "cameras").items():
            nodes += self._camera_nodes(camera, section, defaults)
        return nodes

    def _camera_nodes(self, camera: str, section: _YamlMapping, defaults: GivenValues) -> list[NodeSpec]:
        where = f"cameras.{camera}"
        shared = defaults | self._settings(section, where, other_keys=["detectors"])
        if "detectors" in section:
            nodes = [
                NodeSpec(camera, name, shared | self._settings(own, f"{where}.detectors.{name}"))
                for name, own in self._named_sections(section["detectors"], f"{where}.detectors").items()
            ]
        else:
            nodes = [NodeSpec(camera, None, shared)]
        # After another mistake in this camera, the topic may only be mistyped.
        if not all(node.values.get("image") for node in nodes) and not self._has_mistake_in(where):
            self._report(f"{where}.image", "it is missing; give the camera's topic")
        return nodes

    def _mapping(self, content: object, where: str) -> _YamlMapping:
        """Return a mapping with YAML's nulls and merge key resolved, which a loader that keeps text leaves alone."""
        if not isinstance(content, dict):
            if _null_to_none(content):
                self._report(where, f"expected lines of `key: value`, not {str(content)[:60]}")
            return {}
        bases = content.get(_MERGE_KEY, [])
        merged: _YamlMapping = {}
        for base in reversed(bases if isinstance(bases, list) else [bases]):
            merged |= self._mapping(base, f"{where}.{_MERGE_KEY}")
        return merged | {key: _null_to_none(value) for key, value in content.items() if key != _MERGE_KEY}

    def _named_sections(self, content: object, where: str) -> dict[str, _YamlMapping]:
        """Return the cameras or the detectors, by name."""
        if not content:
            self._report(where, "there are none; give each a line `name:`, with its settings below")
        sections = {}
        for name, section in self._mapping(content, where).items():
            if name in _SETTINGS and not isinstance(section, dict):
                self._report(f"{where}.{name}", "expected a name with settings below it, but this is a setting")
                continue
            if not re.fullmatch(_ROS_NAME, name):
                self._report(f"{where}.{name}", "a ROS name has letters, digits and _, and no digit first")
            sections[name] = self._mapping(section, f"{where}.{name}")
        return sections

    def _settings(self, section: _YamlMapping, where: str, other_keys: Collection[str] = ()) -> GivenValues:
        """Parse a section's settings. It may also have `other_keys`, which are left to the caller."""
        values = {}
        for key, given in section.items():
            if key in _SETTINGS:
                try:
                    values[key] = self._parse_setting(key, given)
                except InputError as error:
                    self._report(f"{where}.{key}", str(error))
            elif key not in other_keys:
                known = [*_SETTINGS, *other_keys]
                hint = advice(key, known) or did_you_mean(key, known) or f"; known are {', '.join(known)}"
                self._report(f"{where}.{key}", f"unknown key{hint}")
        return values

    def _parse_setting(self, name: str, given: object) -> Any:
        value = _SETTINGS[name].parse(given)
        if name == "model":
            return self._resolve_model(value)
        if name == "label_names" and isinstance(value, str):
            path = expand_path(value, self._folder)
            return str(path) if os.path.isfile(path) else value
        if name == "ignore_mask" and value:
            path = expand_path(value, self._folder)
            if not os.path.isfile(path):
                raise InputError(f"{path} does not exist{did_you_mean(path.name, glob('*', root_dir=path.parent))}")
            return str(path)
        return value

    def _resolve_model(self, model: str) -> str:
        """Return a catalog name as it is, and a file's absolute path. Raises InputError if it is neither."""
        catalog = read_yaml(_CATALOG_FILE)
        if model in catalog:
            return model
        path = expand_path(model, self._folder)
        if not os.path.exists(path):
            hint = did_you_mean(path.name, [*catalog, *glob("*", root_dir=path.parent)])
            raise InputError(f"{path} does not exist, and is not in the catalog{hint}")
        return str(path)

    def _report(self, where: str, problem: str) -> None:
        self.mistakes.append(_Mistake(where, problem))

    def _has_mistake_in(self, where: str) -> bool:
        return any(f"{mistake.where}.".startswith(f"{where}.") for mistake in self.mistakes)


def _null_to_none(value: object) -> Any:
    return None if value in ("~", "null") else value
