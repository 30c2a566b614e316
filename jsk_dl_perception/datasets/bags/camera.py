"""What a bag holds beside a camera's colour images: depth, calibration and TF, read in step with the frames.

Messages are joined by their stamps, since a recorder may get one topic much later than another. The time of recording
decides only where stamps cannot. Both are in nanoseconds.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jsk_dl_perception.datasets.bags import realsense
from jsk_dl_perception.datasets.bags.bag import Bag
from jsk_dl_perception.datasets.bags.messages import CAMERA_INFO, IMAGE_TYPES, stamp_and_frame_id
from jsk_dl_perception.datasets.bags.storage import Topic
from jsk_dl_perception.datasets.bags.transforms import TransformReader
from jsk_dl_perception.settings import DepthTopics
from jsk_dl_perception.stamps import MAX_LATENESS

# So many depth images are kept, for colour that was recorded late or out of order.
_DEPTH_WINDOW = 30
# Stamps that are further apart are not from one clock.
_SAME_CLOCK = 5 * 10**9
#: The word that an image transport adds to a camera's topic.
TRANSPORT_SUFFIX = re.compile(r"/(compressed|compressedDepth|ffmpeg|foxglove)$")


@dataclass(frozen=True, eq=False)
class _Stamped:
    stamp: int
    time: int
    message: Any


@dataclass(frozen=True)
class FrameInputs:
    """What goes before one colour image. The messages are ROS 2's, as rosbags has them."""

    #: All that hold by now.
    static_transforms: list[Any]
    #: Those that no earlier frame had.
    transforms: list[Any]
    #: The calibration that holds on each topic.
    calibrations: dict[Topic, Any]
    #: The nearest depth image and the first one after the stamp, unless the last frame had them.
    depth_images: list[Any]
    #: The seconds between the image and the nearest depth image. None if there is none.
    depth_gap: float | None
    #: Whether the bag's TF joins the image to its depth and to the target frame.
    has_transforms: bool


class RecordedCamera:
    """Finds the topics that go with `image`, as a node does, and reads them.

    Raises InputError, which lists the bag's choices, for one that is named or that 3D needs, and is missing.
    """

    def __init__(self, bag: Bag, image: Topic, names: DepthTopics) -> None:
        self.image = image
        self.depth: Topic | None = None
        self.depth_camera_info: Topic | None = None
        #: What a user should know about how the bag is played.
        self.warnings: list[str] = []
        if names.depth:
            others = [topic for topic in bag.topics(IMAGE_TYPES) if topic != image]
            self.depth = bag.choose_topic(others, names.depth, kind="depth", option="depth:=TOPIC")
        self.camera_info = _find_camera_info(bag, image, names.camera_info, "camera_info", required=bool(self.depth))
        if not self.camera_info:
            self.warnings.append(f"no calibration is played, since none is beside {image.name}; set camera_info")
        if self.depth:
            found = _find_camera_info(bag, self.depth, names.depth_camera_info, "depth_camera_info", required=False)
            if names.depth_camera_info or found != self.camera_info:
                self.depth_camera_info = found

        stream = None
        if self.depth and realsense.is_realsense(self.depth) and realsense.is_realsense(image):
            stream = realsense.DepthStream(bag, self.depth, image)
            if not stream.transform:
                self.warnings.append("the bag has lost its extrinsics, so the two cameras are taken to be in one place")
        self.transforms = TransformReader(bag, image, [stream.transform] if stream and stream.transform else [])
        self._calibrations = {
            topic: _CalibrationReader(bag, topic) for topic in (self.camera_info, self.depth_camera_info) if topic
        }
        depth_messages = bag.messages(self.depth, stream.convert if stream else None) if self.depth else iter(())
        self._depth = _DepthReader(_stamped(depth_messages))
        self._last_depths: list[_Stamped] = []

    def inputs_for(self, stamp: int, time: int, frame_id: str, target_frame: str = "") -> FrameInputs:
        """Return the inputs of the next colour image, which has this stamp, time of recording and frame_id."""
        calibrations = {topic: info for topic, each in self._calibrations.items() if (info := each.at(stamp, time))}
        if not frame_id and self.camera_info in calibrations:
            frame_id = calibrations[self.camera_info].header.frame_id
        frames = [frame_id, target_frame]
        stamps = [stamp]
        depth_gap = None
        depths = self._depth.around(stamp, time)
        if depths:
            nearest = depths[0]
            frames.append(nearest.message.header.frame_id)
            depth_gap = abs(nearest.stamp - stamp) * 1e-9
            if target_frame and abs(nearest.stamp - stamp) < _SAME_CLOCK:
                stamps.append(nearest.stamp)
        # A node joins images without stamps by their arrival, so each needs its depth anew.
        new_depths = [depth.message for depth in depths if not stamp or depth not in self._last_depths]
        self._last_depths = depths
        static_transforms = self.transforms.static_at(time)
        transforms = self.transforms.read_past(frames, max(stamps), time)
        has_transforms = self.transforms.covers(frames, stamps)
        return FrameInputs(static_transforms, transforms, calibrations, new_depths, depth_gap, has_transforms)


def _find_camera_info(bag: Bag, image: Topic, name: str | None, setting: str, required: bool) -> Topic | None:
    """Return the topic of that name, or else the one beside the image, which may be missing unless it is required."""
    candidates = bag.topics([CAMERA_INFO])
    if not name:
        namespace = TRANSPORT_SUFFIX.sub("", image.name).rpartition("/")[0]
        name = realsense.camera_info_topic(image) if realsense.is_realsense(image) else f"{namespace}/camera_info"
        if not required and all(topic.name.strip("/") != name.strip("/") for topic in candidates):
            return None
    return bag.choose_topic(candidates, name, kind=setting, option=f"{setting}:=TOPIC")


def _stamped(messages: Iterator[tuple[int, Any]]) -> Iterator[_Stamped]:
    return (_Stamped(stamp_and_frame_id(message)[0], time, message) for time, message in messages)


class _CalibrationReader:
    """Follows a CameraInfo topic. Its first message holds from the start, whenever it was recorded."""

    def __init__(self, bag: Bag, topic: Topic) -> None:
        self._messages = _stamped(bag.messages(topic, lambda info, _: realsense.with_ros_lens_model(info)))
        self._current = next(self._messages, None)
        self._next = next(self._messages, None)

    def at(self, stamp: int, time: int) -> Any:
        """Return the calibration of an image with this stamp and time of recording. None if none can be read."""
        while following := self._next:
            has_stamps = stamp and following.stamp and abs(following.stamp - stamp) < _SAME_CLOCK
            is_later = following.stamp > stamp if has_stamps else following.time > time
            if is_later:
                break
            self._current = following
            self._next = next(self._messages, None)
        return self._current.message if self._current else None


class _DepthReader:
    """Follows a depth topic, of which it holds only the images round the present one."""

    def __init__(self, messages: Iterator[_Stamped]) -> None:
        self._messages = messages
        self._next = next(messages, None)
        self._window: deque[_Stamped] = deque(maxlen=_DEPTH_WINDOW)

    def around(self, stamp: int, time: int) -> list[_Stamped]:
        """Return the depth image nearest to a colour image, if any. If it is older, the one after it follows.

        That one tells a node that it need not wait for a nearer one.
        """

        def distance(depth: _Stamped) -> tuple[int, int]:
            return abs(depth.stamp - stamp), abs(depth.time - time)

        while self._next:
            nearest = min(self._window, key=distance, default=None)
            if nearest and distance(self._next) > distance(nearest):
                # What was recorded earlier is read too, or one stamp out of order would hold up all the others.
                is_full = len(self._window) == _DEPTH_WINDOW
                would_drop_nearest = is_full and nearest is self._window[0] and distance(nearest)[0] < MAX_LATENESS
                if self._next.time > time or would_drop_nearest:
                    break
            self._window.append(self._next)
            self._next = next(self._messages, None)
        if not self._window:
            return []
        nearest = min(self._window, key=distance)
        later = [depth for depth in (*self._window, self._next) if depth and 0 < depth.stamp - stamp <= MAX_LATENESS]
        return [nearest, min(later, key=distance)] if later and nearest.stamp < stamp else [nearest]
