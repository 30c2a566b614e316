"""pipeline.launch.py and its file."""

import re
import shutil
import subprocess
import sys
from itertools import count

import pytest
import yaml
from rcl_interfaces.srv import GetParameters
from rclpy.parameter import parameter_value_to_python
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception import InputError
from jsk_dl_perception.ros.launch.pipeline import read_pipeline
from support import spotter as spotters
from support.machine import ROOT, processes
from support.ros import boxes, image_at, labels, track_ids
from support.spotter import scene

ROBOT = """
format_version: 1
defaults: {track: true, track_timeout: 600}
cameras:
  fast:
    image: image_raw
    priority: 10
    detectors:
      quick: {model: quick.onnx}
      heavy: {model: heavy.onnx, max_rate: 2}
  slow:
    image: image_raw
    model: heavy.onnx
    label_names: [rouge, vert, bleu]
    priority: -10
"""


@pytest.mark.extended
def test_a_fast_and_a_slow_camera_share_the_worker(peer, spotter, on_device, tmp_path):
    shutil.copy(spotter, tmp_path / "quick.onnx")
    spotters.write(tmp_path / "heavy.onnx", busywork=8, names=("rot", "grün", "blau"))
    (tmp_path / "robot.yaml").write_text(ROBOT)
    launch = peer.launch("pipeline.launch.py", config=tmp_path / "robot.yaml", **on_device)
    cameras = {name: peer.create_publisher(Image, f"{name}/image_raw", 5) for name in ("fast", "slow")}
    nodes = {"fast/quick": "red", "fast/heavy": "rot", "slow/detector": "bleu"}
    results = {node: peer.listen(Detection2DArray, f"{node}/detections") for node in nodes}
    # Equal stamps and frames, so only a frame's content can tell whose a result is. The square moves with the stamp.
    squares = {"fast": ("red", 40), "slow": ("blue", 64)}
    ticks = count()

    def box(camera, tick):
        side = squares[camera][1]
        return [tick % 8 * side, 0, (tick % 8 + 1) * side, side]

    def send_frames(names):
        tick = next(ticks)
        for name in names:
            if name == "slow" and tick % 9:
                continue
            colour, side = squares[name]
            cameras[name].publish(image_at(scene((colour, *box(name, tick)[:2]), size=(8 * side,) * 2), tick))
        peer.spin(1 / 30)
        return tick

    peer.until(lambda: send_frames(cameras) and all(results.values()), 120)
    first = send_frames(cameras)
    for _ in range(150):
        last = send_frames(cameras)
    counts = {node: sum(first < each.header.stamp.sec <= last for each in results[node]) for node in nodes}
    print(f"measured: of 150 fast frames and 16 or 17 slow ones, these were answered: {counts}")
    # Shares of the frames, and no times, so that a slow machine passes.
    assert counts["fast/quick"] > counts["fast/heavy"] >= 3 and counts["slow/detector"] >= 8
    assert len(processes("server")) == 1

    for stopped, going in (("fast", "slow"), ("slow", "fast")):
        topic = cameras[stopped].topic_name
        began = send_frames([going])
        peer.destroy_publisher(cameras[stopped])
        peer.until(
            lambda going=going, topic=topic: send_frames([going]) and f"nothing publishes {topic}" in launch.output
        )
        assert all(
            messages[-1].header.stamp.sec > began for node, messages in results.items() if node.startswith(going)
        )
        cameras[stopped] = peer.create_publisher(Image, topic, 5)
    for node, messages in results.items():
        stamps = [each.header.stamp.sec for each in messages]
        assert [(labels(each), boxes(each)) for each in messages] == [
            ([nodes[node]], [box(node[:4], n)]) for n in stamps
        ]
        assert stamps == sorted(set(stamps)) and all(track_ids(each) != [""] for each in messages)
    priority, rate = peer.call(GetParameters, "fast/heavy/get_parameters", names=["priority", "max_rate"]).values
    assert (priority.integer_value, rate.double_value) == (10, 2)
    assert launch.stop() == 0 and launch.output.count("finished cleanly") == 3


def test_a_mistake_starts_nothing(peer, tmp_path):
    (tmp_path / "robot.yaml").write_text("cameras: {a: {image: /a}, b: {image: /b, max_rat: 5}}")
    for config, message in [
        (tmp_path / "robot.yaml", "cameras.b.max_rat: unknown key (did you mean 'max_rate'?)"),
        ("realsens", "not 'realsens' (did you mean 'realsense'?)"),
        (None, "config must be a file or one of cpu_board, realsense, tabletop, usb_camera, zed"),
    ]:
        launch = peer.launch("pipeline.launch.py", config=config)
        assert launch.process.wait(60) == 1 and message in launch.output and "process started" not in launch.output


def read(tmp_path, text):
    (tmp_path / "robot.yaml").write_text(text)
    return read_pipeline(tmp_path / "robot.yaml")


@pytest.mark.parametrize(
    ("text", "mistakes"),
    [
        ("", ["cameras: there are none"]),
        ("camras: {a: {image: /a}}", ["camras: unknown key (did you mean 'cameras'?)", "cameras: there are none"]),
        ("device: cpu\ncameras: {a: {image: /a}}", ["device: it belongs under defaults"]),
        ("format_version: 2\nnew: 1", ["format_version: it is '2', but this release reads 1"]),
        ("/**: {ros__parameters: {device: cpu}}", ["it is a ROS parameter file; give it as params_file"]),
        ("cameras: [a, b]", ["cameras: expected lines of `key: value`"]),
        ("cameras: {image: /a}", ["cameras.image: expected a name with settings below it"]),
        ("cameras: {a: }", ["cameras.a.image: it is missing"]),
        ("cameras: {front-left: {image: /a}}", ["cameras.front-left: a ROS name has letters, digits and _"]),
        ("cameras: {a: {image: a b}}", ["cameras.a.image: image must be a topic's name, not 'a b'"]),
        ("cameras: {a: {image: /a, roi: [9, 0, 4, 4]}}", ["cameras.a.roi: roi must be [x1, y1, x2, y2]"]),
        ("cameras: {a: {image: /a, ignore_mask: arm.png}}", ["arm.png does not exist"]),
        ("cameras: {a: {image: /a, detector: {}}}", ["cameras.a.detector: unknown key (did you mean 'detectors'?)"]),
        ("cameras: {a: {image: /a, detectors: }}", ["cameras.a.detectors: there are none"]),
        ("cameras: {a: {image: /a, model: yolox-nanu}}", ["not in the catalog (did you mean 'yolox-nano'?)"]),
        ("cameras: {a: {image: /a, model: robot.yml}}", ["not in the catalog (did you mean 'robot.yaml'?)"]),
        (
            "defaults: {priority: high}\ncameras: {a: {image: /a, detectors: {b: {clases: cup, xyzzy: 1}}}}",
            [
                "defaults.priority: priority must be a whole number from -10 to 10, not 'high'",
                "cameras.a.detectors.b.clases: unknown key (did you mean 'classes'?)",
                "cameras.a.detectors.b.xyzzy: unknown key; known are model, ",
            ],
        ),
    ],
)
def test_every_mistake_is_named_with_its_key(tmp_path, text, mistakes):
    with pytest.raises(InputError, match=re.escape(f"{tmp_path}/robot.yaml cannot be used")) as caught:
        read(tmp_path, text)
    lines = str(caught.value).splitlines()[1:]
    assert len(lines) == len(mistakes) and all(part in line for part, line in zip(mistakes, lines, strict=True))


def test_the_nearer_setting_wins_and_paths_start_at_the_file(tmp_path):
    (tmp_path / "names.txt").touch()
    text = """
    defaults: {max_rate: 1, lazy: yes, label_names: coco}
    cameras:
      a: &a {image: /a, max_rate: 2, classes: [no, 007]}
      b: {<<: *a, classes: ~, detectors: {x: , y: {max_rate: 3, label_names: names.txt}}}
    """
    common = {"image": "/a", "max_rate": 2, "lazy": True, "label_names": "coco", "classes": None}
    assert [(node.camera, node.name, node.values) for node in read(tmp_path, text)] == [
        ("a", None, common | {"classes": ["no", "007"]}),
        ("b", "x", common),
        ("b", "y", common | {"max_rate": 3, "label_names": str(tmp_path / "names.txt")}),
    ]


def test_each_kind_of_value_reaches_the_node(peer, tmp_path):
    (tmp_path / "arm.png").touch()
    given = "roi: [8, 16, 320, 240], ignore_mask: arm.png, max_depth: 2, agnostic_nms: yes, publish_tf: true"
    (tmp_path / "robot.yaml").write_text(
        f"defaults: {{min_depth: 0.2}}\ncameras: {{a: {{image: /a, min_depth: ~, box_3d: upright, {given}}}}}"
    )
    peer.launch("pipeline.launch.py", config=tmp_path / "robot.yaml", autostart="false", tile_size=640, on_demand="on")
    expected = {
        "roi": [8, 16, 320, 240],
        "ignore_mask": str(tmp_path / "arm.png"),
        "min_depth": "",
        "max_depth": 2.0,
        "agnostic_nms": True,
        "publish_tf": True,
        "box_3d": "upright",
        "tile_size": 640,
        "on_demand": True,
    }
    values = peer.call(GetParameters, "a/detector/get_parameters", names=list(expected)).values
    assert dict(zip(expected, map(parameter_value_to_python, values), strict=True)) == expected


def test_the_shipped_files_and_the_manuals_are_read_without_the_pip_packages(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL)[1]
    (tmp_path / "models").mkdir()
    (tmp_path / "models/tools.onnx").touch()
    (tmp_path / "robot.yaml").write_text(example)
    script = (
        "import pathlib, sys; sys.modules.update(dict.fromkeys(['cv2', 'lap', 'onnx', 'rich']))\n"
        "from jsk_dl_perception.ros.launch.actions import read_pipeline\n"
        "print([len(read_pipeline(pathlib.Path(name))) for name in sys.argv[1:]])"
    )
    files = [*(ROOT / "config/pipelines").iterdir(), tmp_path / "robot.yaml"]
    assert subprocess.check_output([sys.executable, "-c", script, *files], text=True) == "[1, 1, 1, 1, 1, 3]\n"


def test_the_rviz_file_shows_the_realsense_pipeline():
    (node,) = read_pipeline(ROOT / "config/pipelines/realsense.yaml")
    view = yaml.safe_load((ROOT / "config/detections.rviz").read_text())["Visualization Manager"]
    topics = [display["Topic"]["Value"] for display in view["Displays"] if "Topic" in display]
    assert topics == [f"/{node.camera}/detector/{topic}" for topic in ("image", "markers", "points")]
    assert view["Global Options"]["Fixed Frame"] == node.values["target_frame"]
