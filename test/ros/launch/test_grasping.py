"""The code in docs/grasping.md. MoveIt is not installed, so its message is a stand-in with the same fields."""

import re
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import rclpy
from geometry_msgs.msg import Point, Pose, Quaternion, Vector3
from shape_msgs.msg import SolidPrimitive
from std_msgs.msg import Header
from vision_msgs.msg import BoundingBox3D, Detection3D, Detection3DArray

from jsk_dl_perception.ros.launch.pipeline import read_pipeline
from support.machine import ROOT
from support.ros import header


@dataclass(slots=True)
class CollisionObject:
    ADD = b"\0"
    REMOVE = b"\1"

    header: Header
    id: str
    operation: bytes
    pose: Pose = field(default_factory=Pose)
    primitives: list = field(default_factory=list)
    primitive_poses: list = field(default_factory=list)


def detection(track, x):
    centre = Pose(position=Point(x=x, z=0.8), orientation=Quaternion(z=0.6, w=0.8))
    return Detection3D(id=track, bbox=BoundingBox3D(center=centre, size=Vector3(x=0.1, y=0.05, z=0.2)))


def test_tracks_are_added_moved_and_removed(peer, monkeypatch):
    (spec,) = read_pipeline(ROOT / "config/pipelines/tabletop.yaml")
    assert spec.values["box_3d"] == "upright" and spec.values["track"]
    detector = peer.create_publisher(Detection3DArray, f"{spec.camera}/detector/detections_3d", 10)
    sent = []
    node = SimpleNamespace(
        create_subscription=peer.create_subscription, create_publisher=lambda *_: SimpleNamespace(publish=sent.append)
    )
    monkeypatch.setitem(sys.modules, "moveit_msgs.msg", SimpleNamespace(CollisionObject=CollisionObject))
    # The test's node is running already.
    for name in ("init", "create_node", "spin"):
        monkeypatch.setattr(rclpy, name, lambda *_: node)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/grasping.md").read_text(), re.DOTALL)[1], {})

    peer.until(detector.get_subscription_count)
    for detections in [[detection("1", 0.1), detection("2", 0.2), detection("", 0.3)], [detection("2", 0.4)], []]:
        detector.publish(Detection3DArray(header=header(5, "base_link"), detections=detections))
    peer.until(lambda: len(sent) >= 5)
    add, remove = CollisionObject.ADD, CollisionObject.REMOVE
    steps = [(add, "object_1"), (add, "object_2"), (remove, "object_1"), (add, "object_2"), (remove, "object_2")]
    assert [(each.operation, each.id) for each in sent] == steps
    box = SolidPrimitive(type=SolidPrimitive.BOX, dimensions=[0.1, 0.05, 0.2])
    identity = Pose(orientation=Quaternion(w=1.0))
    pose = detection("2", 0.4).bbox.center
    assert sent[3] == CollisionObject(header(5, "base_link"), "object_2", add, pose, [box], [identity])
