"""Detections that other nodes recorded, also in the message types of other packages and older distributions."""

from typing import NamedTuple

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.base import Nodetype

from support import bags
from support.bags import DETECTIONS, GROUND_TRUTH, boxes, frames, ground_truth, square, stamp
from support.scoring import refusal, result_of

SECOND, NANOSECOND = divmod(stamp(1), 10**9)
IMAGES_HEADER = {"stamp": {"sec": SECOND, "nanosec": NANOSECOND}, "frame_id": "camera"}
CORNERS = {"probability": 0.5, "xmin": 40, "xmax": 80, "ymax": 40}
BOX = "float64 probability; int64 xmin; int64 ymin; int64 xmax; int64 ymax; int16 id; string "
BOXES = "std_msgs/Header header; std_msgs/Header image_header; BoundingBox[] bounding_boxes"


class Case(NamedTuple):
    """Another package's message types, and one message."""

    package: str
    is_ros1: bool
    #: The fields of each type. The topic's type comes last.
    types: dict[str, str]
    message: dict


CASES = {
    "yolo_ros": Case(
        package="yolo_msgs",
        is_ros1=False,
        types={
            **dict.fromkeys(("Point2D", "Vector2"), "float64 x; float64 y"),
            "Pose2D": "Point2D position; float64 theta",
            "BoundingBox2D": "Pose2D center; Vector2 size",
            "Detection": "int32 class_id; string class_name; float64 score; string id; BoundingBox2D bbox",
            "DetectionArray": "std_msgs/Header header; Detection[] detections",
        },
        message={
            "header": IMAGES_HEADER,
            "detections": [
                {
                    "class_name": "red",
                    "score": 0.5,
                    "bbox": {"center": {"position": {"x": 60, "y": 20}}, "size": {"x": 40, "y": 40}},
                }
            ],
        },
    ),
    "darknet_ros on ROS 1": Case(
        package="darknet_ros_msgs",
        is_ros1=True,
        types={"BoundingBox": BOX + "Class", "BoundingBoxes": BOXES},
        message={"image_header": IMAGES_HEADER, "bounding_boxes": [CORNERS | {"Class": "red"}]},
    ),
    "darknet_ros on ROS 2": Case(
        package="darknet_ros_msgs",
        is_ros1=False,
        types={"BoundingBox": BOX + "class_id", "BoundingBoxes": BOXES},
        message={"image_header": IMAGES_HEADER, "bounding_boxes": [CORNERS | {"class_id": "red"}]},
    ),
    "vision_msgs on ROS 1": Case(
        package="vision_msgs",
        is_ros1=True,
        types={
            "BoundingBox2D": "geometry_msgs/Pose2D center; float64 size_x; float64 size_y",
            "ObjectHypothesisWithPose": "int64 id; float64 score; geometry_msgs/PoseWithCovariance pose",
            "Detection2D": "Header header; ObjectHypothesisWithPose[] results; BoundingBox2D bbox; "
            "sensor_msgs/Image source_img",
            "Detection2DArray": "Header header; Detection2D[] detections",
        },
        message={
            "detections": [
                {
                    "header": IMAGES_HEADER,
                    "results": [{"id": 0, "score": 0.1}, {"id": 1, "score": 0.5}],
                    "bbox": {"center": {"x": 60, "y": 20}, "size_x": 40, "size_y": 40},
                }
            ]
        },
    ),
}


def make_message(store, kind, given):
    """Return a message with zeros for what is not given."""
    fields = {}
    for name, (form, inner) in store.fielddefs[kind][1]:
        if form == Nodetype.NAME:
            fields[name] = make_message(store, inner, given.get(name, {}))
        elif form == Nodetype.BASE:
            fields[name] = given.get(name, "" if inner[0] == "string" else 0)
        elif name in given:
            fields[name] = [make_message(store, inner[0][1], each) for each in given[name]]
        else:
            fields[name] = np.zeros(inner[1], inner[0][1][0])
    return store.types[kind](**fields)


def write_bag(path, case):
    """Write a bag that holds the case's message and its definition."""
    store = get_typestore(Stores.ROS1_NOETIC if case.is_ros1 else Stores.ROS2_HUMBLE)
    for name, fields in case.types.items():
        message_type = f"{case.package}/msg/{name}"
        store.register(get_types_from_msg(fields.replace("; ", "\n"), message_type))
    serialize = store.serialize_ros1 if case.is_ros1 else store.serialize_cdr
    data = serialize(make_message(store, message_type, case.message), message_type)
    if case.is_ros1:
        path = path.with_suffix(".bag")
    with rosbag1.Writer(path) if case.is_ros1 else rosbag2.Writer(path, version=9) as writer:
        writer.write(writer.add_connection(DETECTIONS, message_type, typestore=store), 1, data)
    return path


@pytest.mark.parametrize("case", CASES)
def test_boxes_of_other_types_are_read_exactly_by_the_bags_own_definitions(case, tmp_path):
    path = bags.humble(tmp_path / "run", frames([1]) + ground_truth([1]))
    found = write_bag(tmp_path / "found", CASES[case])
    flags = "--label-names", "blue,red", "--iou-thresh", 1
    for source, labels, where in ((path, GROUND_TRUTH, found), (found, f"{path}:{GROUND_TRUTH}", DETECTIONS)):
        result = result_of("eval", source, "--labels", labels, "--detections", where, *flags)
        assert result["metrics"]["working"]["f1"] == 1


def test_a_bag_without_the_definition_says_so(tmp_path):
    path, database = bags.humble(tmp_path / "run", frames([1]) + ground_truth([1], DETECTIONS), keep_open=True)
    database.execute("UPDATE topics SET type = 'yolo_msgs/msg/DetectionArray' WHERE name = ?", [DETECTIONS])
    database.commit()
    database.close()
    assert "does not say what a yolo_msgs/msg/DetectionArray is" in refusal("eval", path, "--detections", DETECTIONS)


def test_frames_that_another_node_dropped_are_skipped_unless_it_is_silent_on_empty_ones(tmp_path):
    found = [(DETECTIONS, stamp(9), boxes(stamp(n), ("1", square(n), 0.9))) for n in (0, 2)]
    path = bags.ros1(tmp_path / "run", frames(range(4)) + ground_truth(range(4)) + found)
    arguments = "eval", path, "--labels", GROUND_TRUTH, "--detections", DETECTIONS, "--label-names", "blue,red"
    result = result_of(*arguments)
    assert (result["frames"]["skipped"], result["metrics"]["working"]["recall"]) == (2, 1)
    assert result_of(*arguments, "--unanswered-is-empty")["metrics"]["working"]["recall"] == 0.5
    assert "name them with --label-names" in refusal(*arguments[:-2])
    assert "--model has no effect" in refusal(*arguments, "--model", "yolox-s")
    late = bags.humble(tmp_path / "late", [*frames([0]), (DETECTIONS, 1, boxes(stamp(0) + 5))])
    assert "must copy each image's header" in refusal("eval", late, "--detections", DETECTIONS)
