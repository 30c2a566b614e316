"""What the launch files share. `ros2 launch` runs it in ROS's own Python, which may lack the pip packages."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ament_index_python.packages import get_package_share_directory
from launch.actions import DeclareLaunchArgument, Shutdown
from launch.logging import get_logger
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.ros.launch.pipeline import read_pipeline
from jsk_dl_perception.settings import LAUNCHED, TOPICS, typo_warnings

PACKAGE = "jsk_dl_perception"
_PROFILE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_USERS_OWN = (_PROFILE, "FASTDDS_DEFAULT_PROFILES_FILE", "FASTDDS_BUILTIN_TRANSPORTS")
# With these glibc keeps a frame's memory for the next one, and does not fault in new pages each time.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "268435456"}


def argument(name: str, description: str, default: str = "") -> DeclareLaunchArgument:
    """A launch argument that need not be given."""
    return DeclareLaunchArgument(name, default_value=default, description=description)


def detector_arguments(without: Iterable[str] = ()) -> list[DeclareLaunchArgument]:
    """The arguments that `detector_node` reads."""
    arguments = [
        argument("image", "The camera's topic, raw or compressed.", "image"),
        argument("name", "The node's name.", "detector"),
        argument("namespace", "The node's namespace."),
        argument("params_file", "A ROS parameter file. Launch arguments win over it."),
        *(argument(name, setting.help) for name, setting in LAUNCHED.items()),
    ]
    return [declared for declared in arguments if declared.name not in without]


def node_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """What to add to a node's environment. Nothing that the user has set is replaced."""
    added = {name: value for name, value in _MALLOC.items() if name not in variables}
    if not any(map(variables.get, _USERS_OWN)) and not Path("DEFAULT_FASTRTPS_PROFILES.xml").exists():
        # ROS adds its localhost transports to a profile's, so a profile with open UDP would undo the limit.
        local = variables.get("ROS_LOCALHOST_ONLY") == "1"
        local |= (
            variables.get("ROS_DISTRO") != "humble" and variables.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST"
        )
        name = "fastdds_localhost.xml" if local else "fastdds.xml"
        added[_PROFILE] = os.path.join(get_package_share_directory(PACKAGE), "config", name)
    return added


def as_given(value: Any) -> Any:
    """A parameter value that launch will not read as YAML once more."""
    if isinstance(value, list):
        return ParameterValue(value, value_type=list[str])
    return ParameterValue(value, value_type=str) if isinstance(value, str) else value


def detector_node(
    executable: str, given: Mapping[str, str], planned: Mapping[str, Any] | None = None, **options: Any
) -> Node:
    """A detector node. Only the values in `given` that are not empty are forwarded, and they win over `planned`."""
    values = {name: value for name, value in (planned or {}).items() if name in LAUNCHED}
    values |= {name: setting.parse(given[name]) for name, setting in LAUNCHED.items() if given.get(name)}
    for warning in typo_warnings(given):
        get_logger(PACKAGE).warning(warning)
    files = [str(expand_path(given["params_file"]))] if given.get("params_file") else []
    if files and not os.path.isfile(files[0]):
        # launch_ros would only warn, and run with the defaults.
        raise InputError(f"params_file {files[0]} does not exist")
    return Node(
        package=PACKAGE,
        executable=executable,
        name=given.get("name") or executable,
        namespace=given.get("namespace") or None,
        parameters=[*files, {name: as_given("" if value is None else value) for name, value in values.items()}],
        remappings=[("image", given.get("image") or "image")],
        additional_env=node_environment(os.environ),
        output="screen",
        **options,
    )


def pipeline_nodes(given: Mapping[str, str]) -> list[Node]:
    """A node for each detector of each camera in the file `config`."""
    folder = Path(get_package_share_directory(PACKAGE), "config/pipelines")
    config = given["config"]
    shipped = {file.stem: file for file in sorted(folder.glob("*.yaml"))}
    if not (path := shipped.get(config) or expand_path(config)).exists() or not config:
        hint = did_you_mean(config, shipped)
        raise InputError(f"config must be a file or one of {', '.join(shipped)}, not {config!r}{hint}")
    # A topic belongs to one camera. A launch file that includes this one may have its own of that name.
    common = {key: value for key, value in given.items() if key not in TOPICS}
    nodes = []
    for each in read_pipeline(path):
        namespace = f"{given['namespace'].rstrip('/')}/{each.camera}" if given["namespace"] else each.camera
        own = {"namespace": namespace, "name": each.name or given["name"], "image": each.values["image"]}
        nodes.append(detector_node("detector", common | own, each.values))
    return nodes


def detector_with_camera(
    what: str, executable: str, given: Mapping[str, str], parameters: Iterable[str], hears: Mapping[str, str]
) -> list[Node]:
    """A detector, and a node that feeds it. The launch ends with either. `hears` maps topics to the detector's."""

    def finish(event: Any, context: Any) -> Shutdown | None:
        if context.is_shutdown:
            return None
        if event.returncode:
            # Only an exception gives the launch a non-zero status.
            raise RuntimeError(f"the {what} failed: {event.process_name} ended with status {event.returncode}")
        return Shutdown(reason=f"the {what} is over")

    name = given["name"] or "detector"
    camera = Node(
        package=PACKAGE,
        executable=executable,
        namespace=given["namespace"] or None,
        parameters=[{key: as_given(given[key]) for key in parameters}],
        remappings=[("image", given["image"]), *((own, f"{name}/{its}") for own, its in hears.items())],
        additional_env=node_environment(os.environ),
        output="screen",
        on_exit=finish,
    )
    return [detector_node("detector", {**given, "autostart": "true"}, on_exit=finish), camera]


environment = node_environment  # TEMPORARY
