"""Talking to a node named `detector`."""

from diagnostic_msgs.msg import DiagnosticArray
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from support.ros import image
from support.spotter import scene

RED = scene(("red", 80, 40))


def connected(peer, **parameters):
    node = peer.run(**parameters)
    camera, results = peer.create_publisher(Image, "image", 10), peer.listen(Detection2DArray, "detector/detections")
    peer.connect(camera, results, image(RED))
    return node, camera, results


def ask(peer, camera, results, message):
    results.clear()
    camera.publish(message)
    return peer.until(lambda: results)[0]


def next_status(peer, condition=lambda *_: True):
    """The node's next diagnostic status that meets the condition, and its values."""
    reports = peer.listen(DiagnosticArray, "/diagnostics")

    def find():
        ours = [
            s
            for report in reports
            for s in report.status
            if s.name == f"{peer.get_namespace()[1:]}/detector: detection"
        ]
        pairs = ((status, {pair.key: pair.value for pair in status.values}) for status in ours)
        return next((pair for pair in pairs if condition(*pair)), None)

    return peer.until(find)
