"""The player of replay.launch.py: it shows a detector node every frame of a recording, and may save the answers."""

import time
from array import array
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, LabelInfo

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.ros.detector.outputs import LATCHED
from jsk_dl_perception.ros.messages import image_message
from jsk_dl_perception.ros.process import run
from jsk_dl_perception.ros.tools.request import ask, wait
from jsk_dl_perception.settings import Setting

if TYPE_CHECKING:
    from jsk_dl_perception.datasets.playback import Playback, RecordedFrame

_RATE = Setting("rate", "float", 0.0, "", limits=(0, 1000))
_DETECTIONS = "vision_msgs/msg/Detection2DArray"
_LABELS = "vision_msgs/msg/LabelInfo"


class Player(Node):  # type: ignore[misc]
    """Sends each frame only after the last was answered."""

    def __init__(self) -> None:
        super().__init__("player")
        anything = ParameterDescriptor(dynamic_typing=True)
        self._source, self._topic, self._output, rate = (
            str(self.declare_parameter(name, "", anything).value) for name in ("source", "topic", "output", "rate")
        )
        if not self._source:
            raise InputError("give source:=PATH, a bag, a video or a folder of images")
        self._rate = _RATE.parse(rate)
        self._played = 0
        self._skipped = 0
        self._results: list[Detection2DArray] = []
        self._labels: list[LabelInfo] = []
        # Subscriptions are announced in order, so once the second has its message, the detector knows of the first.
        self._answers = self.create_subscription(Detection2DArray, "detections", self._results.append, 10)
        self._names = self.create_subscription(LabelInfo, "label_info", self._labels.append, LATCHED)

    def play(self) -> None:
        """Play to the end. After a stop or a failure the output holds the answers so far."""
        # Imported here, so that a missing extra is logged like any other error.
        from jsk_dl_perception.datasets.bags.writing import bag_writer
        from jsk_dl_perception.datasets.playback import open_playback
        from jsk_dl_perception.datasets.recordings import find_recording

        with ExitStack() as opened:
            playback = opened.enter_context(open_playback(find_recording(self._source), self._topic or None))
            write = opened.enter_context(bag_writer(expand_path(self._output))) if self._output else lambda *_: None
            try:
                self._play(playback, write)
            finally:
                if self._played:
                    opened.close()
        for loss in playback.losses:
            self.get_logger().warning(f"partial: {loss}")
        saved = f"; the detections are in {expand_path(self._output)}" * bool(self._output)
        print(f"Played {self._played} frames, and skipped {self._skipped} that cannot be read{saved}", flush=True)

    def _play(self, playback: "Playback", write: Any) -> None:
        compressed = playback.topic and playback.topic.type.endswith("CompressedImage")
        camera = self.create_publisher(CompressedImage if compressed else Image, "image", 1)
        last = None
        # No deadline: a download may take long, and the launch ends if the detector fails.
        wait(self, lambda: self._labels and camera.get_subscription_count())
        for index, shot in enumerate(playback.shots()):
            try:
                message = _message(shot)
            except InputError as error:
                self.get_logger().warning(f"frame {index} is skipped: {error}")
                self._skipped += 1
                continue
            if self._rate and last:
                time.sleep(max(0, last[0] + (shot.time - last[1]) * 1e-9 / self._rate - time.monotonic()))
            last = time.monotonic(), shot.time
            (answer,) = ask(self, camera, message, [self._results], f"frame {index}")
            if not self._played:
                write(self._names.topic_name, _LABELS, shot.time, serialize_message(self._labels[-1]))
            write(self._answers.topic_name, _DETECTIONS, shot.time, serialize_message(answer))
            self._played += 1
        if not self._played:
            raise InputError(f"no frame of {playback.recording.path} can be read")


def _message(shot: "RecordedFrame") -> Image | CompressedImage:
    """A bag's message goes out as it was recorded. It is decoded first, since a bad frame would get no answer."""
    frame = shot.frame()
    held = shot.content
    header = Header(frame_id=shot.tag.encode(errors="replace").decode())
    header.stamp.sec, header.stamp.nanosec = divmod(shot.stamp, 10**9)
    if not hasattr(held, "header"):
        return image_message(frame.pixels, header)
    data = array("B", held.data.tobytes())
    if hasattr(held, "format"):
        return CompressedImage(header=header, format=held.format, data=data)
    layout = {key: getattr(held, key) for key in ("height", "width", "encoding", "is_bigendian", "step")}
    return Image(header=header, data=data, **layout)


def _play() -> int:
    Player().play()
    return 0


def main() -> int:
    """Run the player."""
    return run("player", _play)
