"""Detections in the message types of other packages and older distributions, read by the bag's own definitions."""

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.base import Nodetype

from support import bags
from support.bags import FOUND, TRUTH, stamp, truth
from support.scoring import refusal, result_of

SECOND, NANOSECOND = divmod(stamp(1), 10**9)
IMAGES_HEADER = {"stamp": {"sec": SECOND, "nanosec": NANOSECOND}, "frame_id": "camera"}
CORNERS = {"probability": 0.5, "xmin": 40, "xmax": 80, "ymax": 40}
BOX = "float64 probability; int64 xmin; int64 ymin; int64 xmax; int64 ymax; int16 id; string "
BOXES = "std_msgs/Header header; std_msgs/Header image_header; BoundingBox[] bounding_boxes"
# The package, whether it is ROS 1, the fields of its types with the topic's last, and a message.
CASES = {
    "yolo_ros": (
        "yolo_msgs",
        False,
        {
            **dict.fromkeys(("Point2D", "Vector2"), "float64 x; float64 y"),
            "Pose2D": "Point2D position; float64 theta",
            "BoundingBox2D": "Pose2D center; Vector2 size",
            "Detection": "int32 class_id; string class_name; float64 score; string id; BoundingBox2D bbox",
            "DetectionArray": "std_msgs/Header header; Detection[] detections",
        },
        {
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
    "darknet_ros on ROS 1": (
        "darknet_ros_msgs",
        True,
        {"BoundingBox": BOX + "Class", "BoundingBoxes": BOXES},
        {"image_header": IMAGES_HEADER, "bounding_boxes": [CORNERS | {"Class": "red"}]},
    ),
    "darknet_ros on ROS 2": (
        "darknet_ros_msgs",
        False,
        {"BoundingBox": BOX + "class_id", "BoundingBoxes": BOXES},
        {"image_header": IMAGES_HEADER, "bounding_boxes": [CORNERS | {"class_id": "red"}]},
    ),
    "vision_msgs on ROS 1": (
        "vision_msgs",
        True,
        {
            "BoundingBox2D": "geometry_msgs/Pose2D center; float64 size_x; float64 size_y",
            "ObjectHypothesisWithPose": "int64 id; float64 score; geometry_msgs/PoseWithCovariance pose",
            "Detection2D": "Header header; ObjectHypothesisWithPose[] results; BoundingBox2D bbox; "
            "sensor_msgs/Image source_img",
            "Detection2DArray": "Header header; Detection2D[] detections",
        },
        {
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


def filled(store, kind, given):
    """A message with zeros for what is not given."""
    fields = {}
    for name, (form, inner) in store.fielddefs[kind][1]:
        if form == Nodetype.NAME:
            fields[name] = filled(store, inner, given.get(name, {}))
        elif form == Nodetype.BASE:
            fields[name] = given.get(name, "" if inner[0] == "string" else 0)
        elif name in given:
            fields[name] = [filled(store, inner[0][1], each) for each in given[name]]
        else:
            fields[name] = np.zeros(inner[1], inner[0][1][0])
    return store.types[kind](**fields)


def recorded(path, case):
    package, ros1, types, content = CASES[case]
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    for name, fields in types.items():
        store.register(get_types_from_msg(fields.replace("; ", "\n"), kind := f"{package}/msg/{name}"))
    data = (store.serialize_ros1 if ros1 else store.serialize_cdr)(filled(store, kind, content), kind)
    path = path.with_suffix(".bag" * ros1)
    with rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=9) as writer:
        writer.write(writer.add_connection(FOUND, kind, typestore=store), 1, data)
    return path


@pytest.mark.parametrize("case", CASES)
def test_its_boxes_are_read_exactly(case, tmp_path):
    path = bags.humble(tmp_path / "run", bags.frames([1]) + truth([1]))
    found = recorded(tmp_path / "found", case)
    flags = "--label-names", "blue,red", "--iou-thresh", 1
    for source, labels, where in ((path, TRUTH, found), (found, f"{path}:{TRUTH}", FOUND)):
        assert (
            result_of("eval", source, "--labels", labels, "--detections", where, *flags)["metrics"]["working"]["f1"]
            == 1
        )


def test_a_bag_without_the_definition_says_so(tmp_path):
    path, database = bags.humble(tmp_path / "run", bags.frames([1]) + truth([1], FOUND), keep_open=True)
    database.execute("UPDATE topics SET type = 'yolo_msgs/msg/DetectionArray' WHERE name = ?", [FOUND])
    database.commit()
    database.close()
    assert "does not say what a yolo_msgs/msg/DetectionArray is" in refusal("eval", path, "--detections", FOUND)
