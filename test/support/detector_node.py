"""Talking to a node named `detector`."""

from diagnostic_msgs.msg import DiagnosticArray
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import SetParametersAtomically
from rclpy.parameter import Parameter
from vision_msgs.msg import Detection2DArray

from support.ros import image
from support.spotter import scene

RED = scene(("red", 80, 40))


def connected(peer, first=None, node=None, **parameters):
    node = node or peer.run(**parameters)
    first = first or image(RED)
    camera = peer.create_publisher(type(first), "image", 10)
    results = peer.listen(Detection2DArray, "detector/detections")
    peer.connect(camera, results, first)
    return node, camera, results


def ask(peer, camera, results, message):
    results.clear()
    camera.publish(message)
    return peer.until(lambda: results)[0]


def next_status(peer, condition=lambda *_: True, part="detection"):
    """The node's next diagnostic status that meets the condition, and its values."""
    reports = peer.listen(DiagnosticArray, "/diagnostics")

    def find():
        ours = [
            s for report in reports for s in report.status if s.name == f"{peer.get_namespace()[1:]}/detector: {part}"
        ]
        pairs = ((status, {pair.key: pair.value for pair in status.values}) for status in ours)
        return next((pair for pair in pairs if condition(*pair)), None)

    return peer.until(find)


def changes_of(**values):
    return [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]


def set_parameters(peer, **values):
    changes = changes_of(**values)
    return peer.call(SetParametersAtomically, "detector/set_parameters_atomically", parameters=changes).result


def transit(peer, name):
    """Whether the transition succeeded, and the state after it."""
    transition = Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
    success = peer.call(ChangeState, "detector/change_state", transition=transition).success
    return success, peer.call(GetState, "detector/get_state").current_state.label
