"""The demo's other half: it shows a detector node some pictures, prints the answers and saves an overlay."""

from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.images.files import SourceFrame, find_sources, read_frames, save_image
from jsk_dl_perception.ros.messages import image_message, read_image
from jsk_dl_perception.ros.process import run
from jsk_dl_perception.ros.tools.request import ask, wait

_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png")


def _sample_photos() -> list[str]:
    package = find_spec("skimage")
    if package is None or package.origin is None:
        raise InputError("the demo's photos come with scikit-image; install it, or give source:=FILE")
    return [str(Path(package.origin).with_name("data") / name) for name in _PHOTOS]


class DemoCamera(Node):  # type: ignore[misc]
    """Sends each frame only after the last was answered, so that none is dropped however slow the model is."""

    def __init__(self) -> None:
        super().__init__("demo_camera")
        anything = ParameterDescriptor(dynamic_typing=True)
        source, self._output, frames = (
            str(self.declare_parameter(name, default, anything).value)
            for name, default in (("source", ""), ("output", "demo_overlay.jpg"), ("frames", 30))
        )
        if not frames.isdecimal() or int(frames) < 1:
            raise InputError(f"frames must be a whole number from 1 up, not {frames!r}")
        self._most_frames = int(frames)
        self._sources = find_sources([source] if source else _sample_photos())
        self._results: list[Detection2DArray] = []
        self._overlays: list[Image] = []
        self._camera = self.create_publisher(Image, "image", 1)
        self.create_subscription(Detection2DArray, "detections", self._results.append, 1)
        self.create_subscription(Image, "overlay", self._overlays.append, 1)

    def show(self) -> None:
        """Run every picture, and save the overlay with the most detections."""
        # No deadline: a download may take long, and the launch ends if the detector fails.
        wait(self, self._camera.get_subscription_count)
        most = -1
        path = expand_path(self._output)
        for source in self._sources:
            for picture in islice(read_frames(source), self._most_frames):
                count, overlay = self._ask(picture)
                if count > most:
                    most = count
                    save_image(path, overlay)
        print(f"Saved an overlay as {path}", flush=True)

    def _ask(self, picture: SourceFrame) -> tuple[int, Pixels]:
        header = Header(stamp=self.get_clock().now().to_msg(), frame_id="demo_camera")
        message = image_message(picture.pixels, header)
        inboxes = (self._results, self._overlays)
        result, overlay = ask(self, self._camera, message, inboxes, picture.title)
        best = [detection.results[0].hypothesis for detection in result.detections]
        print(f"{picture.title}: {', '.join(f'{h.class_id} {h.score:.2f}' for h in best) or 'nothing'}", flush=True)
        return len(best), read_image(overlay, memoryview(overlay.data)).pixels


def _show() -> int:
    DemoCamera().show()
    return 0


def main() -> int:
    """Run the demo camera."""
    return run("demo_camera", _show)
