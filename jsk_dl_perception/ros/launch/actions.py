"""The launch files' arguments, and the nodes that they start."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ament_index_python.packages import get_package_share_directory
from launch.actions import DeclareLaunchArgument, RegisterEventHandler, Shutdown
from launch.event_handlers import OnProcessIO
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from jsk_dl_perception.errors import InputError, did_you_mean
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.ros.launch.announcement import read_announcement
from jsk_dl_perception.ros.launch.environment import PACKAGE, node_environment
from jsk_dl_perception.ros.launch.pipeline import read_pipeline
from jsk_dl_perception.ros.launch.respawn import Respawn
from jsk_dl_perception.settings import LAUNCHED, TOPICS

#: The detector's arguments that have no use beside a feeder, which sends the frames and waits for each answer.
NOT_WITH_FEEDER = ("image", "autostart", "on_demand")
WHY_NOT_WITH_FEEDER = "this file sends the frames itself; for a camera, use detect.launch.py"


def optional_argument(name: str, description: str, default: str = "") -> DeclareLaunchArgument:
    """Declare a launch argument that need not be given."""
    return DeclareLaunchArgument(name, default_value=default, description=description)


def detector_arguments(without: Iterable[str] = ()) -> list[DeclareLaunchArgument]:
    """Declare the arguments that `detector_node` reads."""
    arguments = [
        optional_argument("image", "The camera's topic, raw or compressed.", "image"),
        optional_argument("name", "The node's name.", "detector"),
        optional_argument("namespace", "The node's namespace."),
        optional_argument("params_file", "A ROS parameter file. Launch arguments win over it."),
        *(optional_argument(name, setting.help) for name, setting in LAUNCHED.items()),
    ]
    return [argument for argument in arguments if argument.name not in without]


def detector_node(
    executable: str, arguments: Mapping[str, str], defaults: Mapping[str, object] | None = None, **options: Any
) -> Node:
    """Return the action that starts a detector node. `options` go to launch_ros's `Node`.

    Only the launch arguments that are not empty are forwarded. They win over `defaults`, and both over `params_file`.
    Raises InputError for a bad argument.
    """
    values = dict(defaults or {})
    values |= {name: setting.parse(arguments[name]) for name, setting in LAUNCHED.items() if arguments.get(name)}
    files = [_parameter_file(arguments["params_file"])] if arguments.get("params_file") else []
    return Node(
        package=PACKAGE,
        executable=executable,
        name=arguments.get("name") or executable,
        namespace=arguments.get("namespace") or None,
        parameters=[*files, {name: _parameter_value(value) for name, value in values.items()}],
        remappings=[("image", arguments.get("image") or "image")],
        additional_env=node_environment(os.environ),
        output="screen",
        **options,
    )


def _parameter_file(argument: str) -> str:
    path = str(expand_path(argument))
    if not os.path.isfile(path):
        # launch_ros would only warn, and run with the defaults.
        raise InputError(f"params_file {path} does not exist")
    return path


def _parameter_value(value: object) -> object:
    """Return a value in a form that launch will not read as YAML once more. None becomes the empty string."""
    if isinstance(value, list):
        return ParameterValue(value, value_type=list[str])
    if value is None or isinstance(value, str):
        return ParameterValue(value or "", value_type=str)
    return value


def pipeline_nodes(arguments: Mapping[str, str]) -> list[Node]:
    """Return a node for each detector of each camera in the file `config`. Raises InputError for a bad file."""
    nodes = []
    for spec in read_pipeline(_find_pipeline(arguments["config"])):
        namespace = f"{arguments['namespace'].rstrip('/')}/{spec.camera}" if arguments["namespace"] else spec.camera
        own = {"namespace": namespace, "name": spec.name or arguments["name"], "image": spec.values["image"]}
        parameters = {name: value for name, value in spec.values.items() if name in LAUNCHED}
        on_exit = Respawn(f"{spec.camera}.{own['name'] or 'detector'}")
        nodes.append(detector_node("detector", {**arguments, **own}, defaults=parameters, on_exit=on_exit))
    return nodes


def _find_pipeline(config: str) -> Path:
    folder = Path(get_package_share_directory(PACKAGE), "config/pipelines")
    shipped = {file.stem: file for file in sorted(folder.glob("*.yaml"))}
    path = shipped.get(config) or expand_path(config)
    if not config or not path.exists():
        hint = did_you_mean(config, shipped)
        raise InputError(f"config must be a file or one of {', '.join(shipped)}, not {config!r}{hint}")
    return path


def detector_with_feeder(
    arguments: Mapping[str, str],
    *,
    title: str,
    feeder: str,
    parameters: Iterable[str],
    outputs: Mapping[str, str],
    announces_topics: bool = False,
) -> list[Any]:
    """Return a detector node, and the node `feeder` that sends it frames. The launch ends with either of them.

    `title` names the launch in messages and in the image's topic. `parameters` are the arguments that go to the feeder,
    and `outputs` maps each topic that it subscribes to to the detector's own name for it. If it `announces_topics`,
    the detector starts on those that it prints.
    """
    image_topic = f"{title}/image"
    detector_name = arguments["name"] or "detector"
    remappings = [(topic, f"{detector_name}/{output}") for topic, output in outputs.items()]
    on_exit = partial(_end_launch, title)
    feeder_node = Node(
        package=PACKAGE,
        executable=feeder,
        namespace=arguments["namespace"] or None,
        parameters=[{name: _parameter_value(arguments[name]) for name in (*parameters, "pixel_range")}],
        remappings=[("image", image_topic), *remappings],
        additional_env=node_environment(os.environ),
        output="screen",
        on_exit=on_exit,
    )

    def detector_on(topics: Mapping[str, str]) -> Node:
        fixed = {"autostart": "true", "on_demand": "false"}
        return detector_node("detector", {**arguments, **dict.fromkeys(TOPICS, ""), **topics, **fixed}, on_exit=on_exit)

    # It is made in either case, so that a bad argument starts nothing.
    detector = detector_on({"image": image_topic})
    if announces_topics:
        return [_on_announcement(feeder_node, detector_on), feeder_node]
    return [detector, feeder_node]


def _on_announcement(feeder: Node, start: Callable[[Mapping[str, str]], Node]) -> RegisterEventHandler:
    """Return the action that starts a node on the topics that the feeder prints."""
    output = bytearray()

    def on_stdout(event: Any) -> Node | None:
        was_announced = read_announcement(output) is not None
        output.extend(event.text)
        topics = read_announcement(output)
        return start(topics) if topics and not was_announced else None

    return RegisterEventHandler(OnProcessIO(target_action=feeder, on_stdout=on_stdout))


def _end_launch(title: str, event: Any, context: Any) -> Shutdown | None:
    """End the launch because one of its processes has ended."""
    if context.is_shutdown:
        return None
    if event.returncode:
        # Only an exception gives the launch a non-zero status.
        raise RuntimeError(f"the {title} failed: {event.process_name} ended with status {event.returncode}")
    return Shutdown(reason=f"the {title} is over")
