"""The player of replay.launch.py: it sends a detector node every frame of a recording, and may save the results."""

import re
import sys
import time
from array import array
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rclpy.publisher import Publisher
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CompressedImage, Image, PointCloud2
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray, Detection3DArray, LabelInfo

from jsk_dl_perception.errors import DetectorError, InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.encodings import to_colour
from jsk_dl_perception.ros.launch.announcement import announcement
from jsk_dl_perception.ros.messages import image_message
from jsk_dl_perception.ros.outputs import LATCHED, RESULT_QUEUE_DEPTH
from jsk_dl_perception.ros.process import run_with_ros
from jsk_dl_perception.ros.tools.feeder import Feeder, find_answer
from jsk_dl_perception.settings import TOPICS, DepthTopics, PixelRange, Setting

if TYPE_CHECKING:
    from jsk_dl_perception.datasets.bags.messages import Write
    from jsk_dl_perception.datasets.playback import Playback, RecordedFrame
    from jsk_dl_perception.ros.tools.camera_player import CameraPlayer

_RATE = Setting("rate", "float", default=0.0, description="", limits=(0, 1000))
# The detector's other topics that can be saved, with their types.
_SAVABLE_TOPICS = {"instance_map": Image, "class_map": Image, "keypoints": PointCloud2}
_SAVABLE_3D_TOPICS = {"detections_3d": Detection3DArray, "keypoints_3d": PointCloud2, "points": PointCloud2}
# For how long after a frame's detections they are waited for.
_TOPIC_TIMEOUT_SECONDS = 15.0


class _Inbox(NamedTuple):
    """The messages that have come on one of the detector's topics."""

    topic: str
    messages: list[Any]


class Player(Feeder):
    """Feeds a detector the frames of `source`. Raises InputError for a bad parameter."""

    def __init__(self) -> None:
        super().__init__("player")
        self._source = self.text_parameter("source")
        self._topic = self.text_parameter("topic")
        self._output = self.text_parameter("output")
        if not self._source:
            raise InputError("give source:=PATH, a bag, a video or a folder of images")
        self._rate: float = _RATE.parse(self.text_parameter("rate"))
        self._camera_topics = DepthTopics(**{name: self.text_parameter(name) or None for name in TOPICS})
        self._target_frame = self.text_parameter("target_frame")
        self._played = 0
        self._skipped = 0
        # When the last frame was sent, on the steady clock, and when it was recorded, in nanoseconds.
        self._last_times: tuple[float, int] | None = None
        also_save = self._topics_to_save()
        self._saved_too = [self._listen(_SAVABLE_TOPICS[name], name) for name in also_save if name in _SAVABLE_TOPICS]
        wanted_3d = dict.fromkeys(["detections_3d", *also_save]) if self._camera_topics.depth else {}
        #: The first has the 3D detections.
        self._results_3d = [
            self._listen(_SAVABLE_3D_TOPICS[name], name) for name in wanted_3d if name in _SAVABLE_3D_TOPICS
        ]
        self._results = self._listen(Detection2DArray, "detections")
        # Subscriptions are announced in order, so once these have their messages, the detector knows of the others.
        self._names = [self._listen(LabelInfo, "label_info", LATCHED)]
        if {"keypoints", "keypoints_3d"} & set(also_save):
            self._names.append(self._listen(LabelInfo, "keypoint_info", LATCHED))

    def run(self) -> int:
        """Play to the end, and return the exit status. After a stop or a failure the output has the results so far."""
        # Imported here, so that a missing extra is logged like any other error.
        from jsk_dl_perception.datasets.bags.messages import bag_writer
        from jsk_dl_perception.datasets.playback import open_playback
        from jsk_dl_perception.datasets.recordings import find_recording

        with ExitStack() as opened:
            recording = find_recording(self._source)
            depth = self._camera_topics.depth
            playback = opened.enter_context(open_playback(recording, self._topic or None, depth_topic=depth))
            camera = self._open_camera(playback)
            write = opened.enter_context(bag_writer(expand_path(self._output))) if self._output else None
            try:
                self._play(playback, camera, write)
            finally:
                # Closed here, the writer does not see the error, for which it would discard the bag.
                if self._played:
                    opened.close()
        for loss in playback.losses:
            self.get_logger().warning(f"partial: {loss}")
        summary = f"Played {self._played} frames, and skipped {self._skipped} that cannot be read"
        if camera and depth:
            camera.finish()
            summary += f"; {camera.located} got a 3D result"
        if self._output:
            summary += f"; the detections are in {expand_path(self._output)}"
        print(summary, flush=True)
        return 0

    def _topics_to_save(self) -> list[str]:
        names = list(dict.fromkeys(re.findall(r"[\w/~]+", self.text_parameter("save"))))
        known = [*_SAVABLE_TOPICS, *(_SAVABLE_3D_TOPICS if self._camera_topics.depth else ())]
        if unknown := [name for name in names if name not in known]:
            hint = ", which needs depth:=TOPIC" if unknown[0] in _SAVABLE_3D_TOPICS else ""
            raise InputError(f"save takes {', '.join(known)}, and not {unknown[0]!r}{hint}")
        if names and not self._output:
            raise InputError("save needs output:=PATH, the bag to save in")
        return names

    def _listen(self, message_type: Any, topic: str, qos: Any = RESULT_QUEUE_DEPTH) -> _Inbox:
        messages: list[Any] = []
        return _Inbox(self.create_subscription(message_type, topic, messages.append, qos).topic_name, messages)

    def _open_camera(self, playback: "Playback") -> "CameraPlayer | None":
        """Return the player of the bag's depth, calibration and TF, if they are asked for. Raises InputError."""
        names = self._camera_topics
        if not names.depth and not self._target_frame:
            return None
        if not (playback.bag and playback.topic):
            if names.depth:
                raise InputError(f"depth needs a bag, and {playback.recording.path} is none")
            self.get_logger().warning(f"{playback.recording.path} is no bag, so no calibration or TF is played")
            return None
        from jsk_dl_perception.datasets.bags.camera import RecordedCamera
        from jsk_dl_perception.ros.tools.camera_player import CameraPlayer

        recorded = RecordedCamera(playback.bag, playback.topic, names)
        for warning in recorded.warnings:
            self.get_logger().warning(warning)
        return CameraPlayer(self, recorded, self._results_3d[0].messages if names.depth else [])

    def _play(self, playback: "Playback", camera: "CameraPlayer | None", write: "Write | None") -> None:
        topics = camera.topics() if camera else {"image": self.resolve_topic_name("image")}
        is_compressed = playback.topic and playback.topic.type.endswith("CompressedImage")
        colour = self.create_publisher(CompressedImage if is_compressed else Image, topics["image"], 1)
        if self._camera_topics.depth or self._target_frame:
            # The launch file starts the detector on these.
            sys.stdout.write(announcement(topics))
            sys.stdout.flush()
        # No deadline: a download may take long, and the launch ends if the detector fails.
        self.spin_until(lambda: all(inbox.messages for inbox in self._names) and colour.get_subscription_count())
        if camera:
            camera.connect(self._results.topic, colour)
        for index, recorded in enumerate(playback.frames()):
            try:
                message = _to_message(recorded, self.pixel_range)
            except InputError as error:
                self.get_logger().warning(f"frame {index} is skipped: {error}")
                self._skipped += 1
                continue
            self._limit_rate(recorded.time)
            inputs = camera.send_inputs(recorded) if camera else None
            answers = self._answers(colour, message, f"frame {index}")
            if camera and inputs and camera.await_result(message, inputs):
                answers |= self._collect(self._results_3d, message, f"frame {index}")
            if write:
                self._save(write, answers, recorded.time)
            self._played += 1
        if not self._played:
            raise InputError(f"no frame of {playback.recording.path} can be read")

    def _limit_rate(self, recorded_at: int) -> None:
        """Sleep until the frame that was recorded at this time is due."""
        if self._rate and self._last_times:
            last_sent_at, last_recorded_at = self._last_times
            due_at = last_sent_at + (recorded_at - last_recorded_at) * 1e-9 / self._rate
            time.sleep(max(0, due_at - time.monotonic()))
        self._last_times = (time.monotonic(), recorded_at)

    def _answers(self, colour: Publisher, frame: Any, title: str) -> dict[str, Any]:
        """Send a frame, and return its message on each topic. Raises DetectorError if one does not come."""
        for inbox in (*self._saved_too, *self._results_3d[1:]):
            inbox.messages.clear()
        (detections,) = self.request(colour, frame, [self._results.messages], title)
        return {self._results.topic: detections} | self._collect(self._saved_too, frame, title)

    def _collect(self, inboxes: list[_Inbox], frame: Any, title: str) -> dict[str, Any]:
        """Return the frame's message on each of these topics. Raises DetectorError if one does not come."""
        answers = {}
        for topic, messages in inboxes:
            self.spin_until(partial(find_answer, messages, frame), _TOPIC_TIMEOUT_SECONDS)
            answers[topic] = find_answer(messages, frame)
            if answers[topic] is None:
                raise DetectorError(f"{title} got no message on {topic}; only a model with masks or keypoints has it")
        return answers

    def _save(self, write: "Write", answers: dict[str, Any], recorded_at: int) -> None:
        """Write a frame's messages to the bag, and the names of the classes and the keypoints before the first."""
        names = {} if self._played else {inbox.topic: inbox.messages[-1] for inbox in self._names}
        for topic, message in (names | answers).items():
            package = type(message).__module__.partition(".")[0]
            write(topic, f"{package}/msg/{type(message).__name__}", recorded_at, serialize_message(message))


def _to_message(recorded: "RecordedFrame", pixel_range: PixelRange) -> Image | CompressedImage:
    """Return a frame's message. A bag's image goes out as it was recorded. Raises InputError for a bad frame."""
    # A bag's message is decoded too, since a bad frame would get no answer.
    frame = recorded.decode(pixel_range)
    # A file's name may hold bytes that are no text.
    header = Header(frame_id=recorded.tag.encode(errors="replace").decode())
    header.stamp.sec, header.stamp.nanosec = divmod(recorded.stamp, 10**9)
    original = recorded.content
    if not hasattr(original, "header"):
        return image_message(to_colour(frame, "bgr"), header)
    data = array("B", original.data.tobytes())
    if hasattr(original, "format"):
        return CompressedImage(header=header, format=original.format, data=data)
    layout = {name: getattr(original, name) for name in ("height", "width", "encoding", "is_bigendian", "step")}
    return Image(header=header, data=data, **layout)


def main() -> int:
    """Run the `player` node, and return its exit status."""
    return run_with_ros("player", lambda: Player().run())
