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


def start_and_connect(peer, first=None, node=None, **parameters):
    """Start a node unless one is given, and send it `first` until it answers. Return it, a camera and its results."""
    node = node or peer.run(**parameters)
    first = first or image(RED)
    camera = peer.create_publisher(type(first), "image", 10)
    results = peer.listen(Detection2DArray, "detector/detections")
    peer.connect(camera, results, first)
    return node, camera, results


def result_for(peer, camera, results, message):
    """Publish a frame, and return the next result."""
    results.clear()
    camera.publish(message)
    return peer.until(lambda: results)[0]


def next_status(peer, condition=lambda *_: True, part="detection"):
    """Return the node's next diagnostic status that meets the condition, and its values."""
    reports = peer.listen(DiagnosticArray, "/diagnostics")
    name = f"{peer.get_namespace()[1:]}/detector: {part}"

    def find():
        for report in reports:
            for status in report.status:
                values = {pair.key: pair.value for pair in status.values}
                if status.name == name and condition(status, values):
                    return status, values
        return None

    return peer.until(find)


def parameter_messages(**values):
    return [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]


def set_parameters(peer, **values):
    """Set parameters atomically, and return the SetParametersResult."""
    changes = parameter_messages(**values)
    return peer.call(SetParametersAtomically, "detector/set_parameters_atomically", parameters=changes).result


def change_state(peer, name):
    """Request a lifecycle transition. Return whether it succeeded, and the state after it."""
    transition = Transition(id=getattr(Transition, f"TRANSITION_{name.upper()}"))
    success = peer.call(ChangeState, "detector/change_state", transition=transition).success
    return success, peer.call(GetState, "detector/get_state").current_state.label
