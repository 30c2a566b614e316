"""The flags, outputs and exit statuses of the commands, as released."""

import csv
import signal
import subprocess
import sys
from xml.etree import ElementTree

import cv2
import pytest
from compatibility.released import (
    NAMES,
    ON_CPU,
    STORED,
    assert_includes,
    console_scripts,
    flags_in,
    help_texts,
    needs_eval,
    stored,
)

FLAGS = stored("outputs/flags.json")
COMMANDS = [name for name in FLAGS if name != "train_ssd.py"]


def assert_as_released(actual, name):
    assert_includes(actual, stored(f"outputs/{name}.json"), name)


def messages_in(path):
    """The type and the decoded messages of each topic of a bag."""
    from rosbags.highlevel import AnyReader

    with AnyReader([path]) as reader:
        topics = {connection.topic: (connection.msgtype, []) for connection in reader.connections}
        for connection, _, data in reader.messages():
            topics[connection.topic][1].append(reader.deserialize(data, connection.msgtype))
    return topics


def labels_of(message):
    return [detection.results[0].hypothesis.class_id for detection in message.detections]


@pytest.fixture(scope="module", autouse=True)
def worker(workspace):
    """Hold a detector open in a process that is started as the commands are, so that they share its worker."""
    code = """
import sys
from jsk_dl_perception import Detector
with Detector("model.onnx", device="cpu"):
    print("ready", flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=workspace.folder, env=workspace.environment, **pipes
    ) as held:
        assert held.stdout.readline()
        yield


@pytest.fixture(scope="module")
def helps(workspace):
    return help_texts(workspace, COMMANDS)


@pytest.fixture(scope="module")
def evaluation(workspace):
    files = "--csv classes.csv --save-coco coco.json --save-bag found.mcap --report report.html"
    return workspace.json(f"eval images {ON_CPU} --labels labels.json --min-ap 0.1 {files}")


def test_executables():
    released = {"jsk-dl", "train_ssd.py", "detector", "ssd_object_detector", "yolo_object_detector"}
    assert released <= console_scripts().keys()


def test_version(workspace):
    assert workspace.script("jsk-dl", "--version").stdout.startswith("jsk-dl ")


@needs_eval
@pytest.mark.parametrize("command", COMMANDS)
def test_flags(helps, command):
    assert_includes(flags_in(helps[command]), FLAGS[command], command)


def test_flags_of_train_ssd(workspace):
    assert_includes(flags_in(workspace.script("train_ssd.py", "--help").stdout), FLAGS["train_ssd.py"])


def test_detect_goes_on_after_a_broken_image(workspace):
    (workspace.folder / "broken.png").write_text("no image")
    result = workspace.json(f"detect images/a.png broken.png images/b.png {ON_CPU} -o annotated", status=2)
    assert_as_released(result, "detect")
    assert "detections" not in result["frames"][1]
    assert cv2.imread(str(workspace.folder / "annotated/b.png")).shape == (96, 128, 3)


def test_detect_with_tracks(workspace):
    assert_as_released(workspace.json(f"detect images {ON_CPU} --track --mot tracks.txt"), "detect_track")
    rows = []
    for path in (workspace.folder / "tracks.txt", STORED / "outputs/tracks.txt"):
        rows.append([list(map(float, line.split(","))) for line in path.read_text().splitlines()])
    assert_includes(*rows)


def test_bench(workspace):
    assert_as_released(workspace.json(f"bench images {ON_CPU} --seconds 0.1"), "bench")


def test_inspect(workspace):
    assert_as_released(workspace.json("inspect model.onnx"), "inspect")


def test_doctor(workspace):
    result = workspace.json("doctor --device cuda:99", status=1)
    released = stored("outputs/doctor.json")
    names = [each["stage"] for each in released["stages"]]
    assert {each["status"] for each in result["stages"]} <= {"ok", "warning", "failed", "skipped"}
    assert result["problem"]["stage"] in ("driver", "device")
    assert isinstance(result["libraries"], list)
    result["stages"] = [each for each in result["stages"] if each["stage"] in names]
    assert_includes(result, released)


def test_the_catalog(workspace):
    listed = {each["name"]: each for each in workspace.json("models")["models"]}
    assert_includes(listed, {each["name"]: each for each in stored("outputs/models.json")["models"]})


def test_the_cache_follows_xdg(workspace):
    result = workspace.json("models", JSK_DL_CACHE_DIR="", XDG_CACHE_HOME=str(workspace.folder / "xdg"))
    assert "/tmp/x/xdg/jsk_dl_perception/models/yolox_nano.onnx" in [each["path"] for each in result["models"]]


@needs_eval
def test_quantize(workspace):
    assert_as_released(workspace.json("quantize images --model model.onnx -o int8.onnx"), "quantize")
    assert (workspace.folder / "int8.onnx").is_file()


@needs_eval
def test_eval(evaluation):
    assert_as_released(evaluation, "eval")


@needs_eval
def test_the_files_of_eval(workspace, evaluation):
    assert_as_released(workspace.read("coco.json"), "eval_coco")
    tables = []
    for path in (workspace.folder / "classes.csv", STORED / "outputs/classes.csv"):
        rows = csv.DictReader(path.read_text().splitlines())
        tables.append(
            [{key: text if key == "name" else text and float(text) for key, text in row.items()} for row in rows]
        )
    assert_includes(*tables)
    assert "<html" in (workspace.folder / "report.html").read_text()
    topics = messages_in(workspace.folder / "found.mcap")
    assert topics["/detector/label_info"][0] == "vision_msgs/msg/LabelInfo"
    kind, messages = topics["/detector/detections"]
    assert kind == "vision_msgs/msg/Detection2DArray"
    assert [labels_of(message) for message in messages] == [["red", "red", "green", "red", "green", "blue"]] * 5


@needs_eval
def test_eval_of_recorded_detections_below_the_gate(workspace):
    for name in ("frames.mcap", "detections.mcap"):
        (workspace.folder / name).write_bytes((STORED / name).read_bytes())
    line = "eval frames.mcap --labels /ground_truth/detections --detections detections.mcap --min-ap 0.99"
    assert_as_released(workspace.json(line, status=1), "eval_recorded")


@needs_eval
def test_compare(workspace):
    line = f"compare images {ON_CPU} --labels labels.json --nms-thresh 0.7 --nms-thresh 0.05"
    assert_as_released(workspace.json(line), "compare")


@needs_eval
def test_extract_as_coco(workspace):
    workspace.run(f"extract images {ON_CPU} -o coco --every 3")
    assert_as_released(workspace.read("coco/instances.json"), "extract")
    assert (workspace.folder / "coco/images/d.png").read_bytes() == (workspace.folder / "images/d.png").read_bytes()


@needs_eval
def test_extract_as_voc(workspace):
    workspace.run(f"extract images {ON_CPU} -o voc --every 3 --format voc")
    folder = workspace.folder / "voc"
    assert sorted(path.name for path in (folder / "JPEGImages").iterdir()) == ["a.png", "d.png"]
    assert (folder / "class_names.txt").read_text() == (STORED / "outputs/class_names.txt").read_text()
    written = ElementTree.parse(folder / "Annotations/a.xml")
    released = ElementTree.parse(STORED / "outputs/voc.xml")
    assert written.findtext("source/annotation").startswith("model-labelled")
    paths = ["folder", "filename", "size/width", "size/height", "size/depth"]
    paths += [f"object/{key}" for key in ("name", "difficult", "score")]
    paths += [f"object/bndbox/{key}" for key in ("xmin", "ymin", "xmax", "ymax")]
    for path in paths:
        assert [each.text for each in written.findall(path)] == [each.text for each in released.findall(path)], path


@needs_eval
def test_pack(workspace):
    workspace.run("pack images --labels labels.json -o packed.mcap")
    topics = messages_in(workspace.folder / "packed.mcap")
    kind, images = topics["/camera/image_raw/compressed"]
    assert kind == "sensor_msgs/msg/CompressedImage"
    stamps = [(image.header.frame_id, image.header.stamp.sec, image.header.stamp.nanosec) for image in images]
    assert stamps == [(f"{name}.png", 1, index * 10**8) for index, name in enumerate("abcde")]
    assert images[0].data.tobytes() == (workspace.folder / "images/a.png").read_bytes()
    kind, labels = topics["/ground_truth/detections"]
    assert kind == "vision_msgs/msg/Detection2DArray"
    assert [labels_of(message) for message in labels] == [["red", "red", "green", "red", "blue"]] * 5
    box = labels[0].detections[2].bbox
    assert (box.center.position.x, box.center.position.y, box.size_x, box.size_y) == (88, 56, 22, 22)
    kind, (info,) = topics["/ground_truth/label_info"]
    assert kind == "vision_msgs/msg/LabelInfo"
    assert tuple(each.class_name for each in info.class_map) == NAMES


@pytest.mark.parametrize("line", ["unknown", "models download unknown", f"detect images {ON_CPU} --score-thresh 2"])
def test_bad_input_is_status_2(workspace, line):
    workspace.run(line, status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_is_status_130(workspace, number):
    command = [sys.executable, "-m", "jsk_dl_perception", "bench", "images", *ON_CPU.split(), "--seconds", "60"]
    with subprocess.Popen(command, cwd=workspace.folder, env=workspace.environment, stderr=subprocess.PIPE) as process:
        try:
            # The first line of its log shows that it handles signals.
            assert process.stderr.readline()
            process.send_signal(number)
            assert process.wait(60) == 130
        finally:
            process.kill()
