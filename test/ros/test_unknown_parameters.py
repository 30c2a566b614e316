"""A parameter or a launch argument that has no effect gets a warning, and one that has gets none."""

import re

import pytest
from rcl_interfaces.srv import ListParameters

from support.machine import wait_for

INCLUDING_FILE = """
<launch>
  <arg name="map" default="office.yaml"/>
  <group>
    <push-ros-namespace namespace="{namespace}"/>
    <include file="$(find-pkg-share jsk_dl_perception)/launch/detect.launch.py">
      <arg name="autostart" value="false"/>
      <arg name="use_tracking" value="true"/>
      <arg name="colour" value="red"/>
    </include>
  </group>
</launch>
"""


def warnings_in(output):
    return [line.rpartition("]: ")[2] for line in output.splitlines() if " not used" in line]


def test_parameters_from_the_command_line_and_from_files(peer, tmp_path):
    (tmp_path / "darknet.yaml").write_text(
        "/**: {ros__parameters: {yolo_model: {threshold: {value: 0.3}}, lazy: true}}"
    )
    (tmp_path / "other.yaml").write_text("yolo: {yolo_node: {ros__parameters: {score_thresh: 0.9}}}")
    (tmp_path / "own.yaml").write_text("/**/detector: {ros__parameters: {score_thresh: 0.9}}")
    given = {"gpu": 0, "max_detection": 3, "colour": "red", "image": "/camera", "use_debug": True, "use_sim_time": True}
    files = [word for name in ("darknet", "other", "own") for word in ("--params-file", tmp_path / f"{name}.yaml")]
    node = peer.start(*peer.command(autostart=False, **given), *files, "--", "--model_path", "m.npz")
    peer.call(ListParameters, "detector/list_parameters")
    full_name = f"{peer.get_namespace()}/detector"
    assert set(warnings_in(node.output)) == {
        "the parameter 'gpu' is not used; here it is called 'device'",
        "the parameter 'max_detection' is not used (did you mean 'max_detections'?)",
        "the parameter 'colour' is not used",
        "the parameter 'image' is not used; here the camera is the topic 'image': remap it with -r image:=TOPIC",
        "the parameter 'use_debug' is not used; docs/from-yolo-ros.md says what takes its place",
        "the parameter 'yolo_model.threshold.value' is not used; here it is called 'score_thresh'",
        f"{tmp_path}/other.yaml is not used: it is for /yolo/yolo_node, and this node is {full_name}",
        "'--model_path m.npz' is not used; here it is called 'model'. Give a parameter as --ros-args -p NAME:=VALUE",
    }


def test_an_including_files_own_arguments_get_no_warning(peer, tmp_path):
    (tmp_path / "robot.launch.xml").write_text(INCLUDING_FILE.format(namespace=peer.get_namespace()))
    launch = peer.start("ros2", "launch", tmp_path / "robot.launch.xml", "map:=lab.yaml", "threshold:=0.5")
    peer.call(ListParameters, "detector/list_parameters")
    assert set(warnings_in(launch.output)) == {
        "the launch argument 'threshold' is not used; here it is called 'score_thresh'",
        "the launch argument 'use_tracking' is not used; here it is called 'track'",
        "these launch arguments are not used by jsk_dl_perception: colour",
    }


@pytest.mark.parametrize(
    ("file", "argument", "advice"),
    [
        ("demo", "depth", "use detect.launch.py"),
        ("pipeline", "input_image_topic", r"\(our 'image'\).* in the config file"),
        ("ssd_and_yolo", "model", "ssd_model and yolo_model"),
    ],
)
def test_an_argument_of_another_launch_file(peer, file, argument, advice):
    # The bad value ends the launch before it starts a node.
    launch = peer.launch(f"{file}.launch.py", **{argument: "/x", "score_thresh": "high"})
    wait_for(lambda: launch.process.poll() is not None)
    (warning,) = warnings_in(launch.output)
    assert re.match(f"the launch argument '{argument}' is not used.*{advice}", warning)
