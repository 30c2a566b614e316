"""The camera of demo.launch.py: it sends a detector node some pictures, prints the results and saves an overlay."""

from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from sensor_msgs.msg import Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2DArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.files import expand_path
from jsk_dl_perception.images.encodings import Pixels
from jsk_dl_perception.images.files import SourceFrame, find_sources, read_frames, save_image
from jsk_dl_perception.ros.messages import image_message, image_to_frame
from jsk_dl_perception.ros.process import run_with_ros
from jsk_dl_perception.ros.tools.feeder import Feeder
from jsk_dl_perception.writing import protect_inputs

_SAMPLE_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png")


class DemoCamera(Feeder):
    """Feeds a detector the pictures of `source`. Raises InputError for a bad parameter."""

    def __init__(self) -> None:
        super().__init__("demo_camera")
        source = self.text_parameter("source")
        self._output = self.text_parameter("output", "demo_overlay.jpg")
        frames = self.text_parameter("frames", 30)
        if not frames.isdecimal() or int(frames) < 1:
            raise InputError(f"frames must be a whole number from 1 up, not {frames!r}")
        self._max_frames = int(frames)
        self._sources = find_sources([source] if source else _sample_photos())
        protect_inputs(each.path for each in self._sources)
        self._results: list[Detection2DArray] = []
        self._overlays: list[Image] = []
        self._camera = self.create_publisher(Image, "image", 1)
        self.create_subscription(Detection2DArray, "detections", self._results.append, 1)
        self.create_subscription(Image, "overlay", self._overlays.append, 1)

    def run(self) -> int:
        """Send every picture, save the overlay with the most detections, and return the exit status."""
        # No deadline: a download may take long, and the launch ends if the detector fails.
        self.spin_until(self._camera.get_subscription_count)
        most_detections = -1
        path = expand_path(self._output)
        for source in self._sources:
            for picture in islice(read_frames(source, self.pixel_range), self._max_frames):
                count, overlay = self._detect(picture)
                if count > most_detections:
                    most_detections = count
                    save_image(path, overlay)
        print(f"Saved an overlay as {path}", flush=True)
        return 0

    def _detect(self, picture: SourceFrame) -> tuple[int, Pixels]:
        """Send a picture and print its detections. Return their number and the overlay."""
        header = Header(stamp=self.get_clock().now().to_msg(), frame_id="demo_camera")
        message = image_message(picture.pixels, header)
        result, overlay = self.request(self._camera, message, [self._results, self._overlays], picture.title)
        hypotheses = [detection.results[0].hypothesis for detection in result.detections]
        summary = ", ".join(f"{each.class_id} {each.score:.2f}" for each in hypotheses)
        print(f"{picture.title}: {summary or 'nothing'}", flush=True)
        return len(hypotheses), image_to_frame(overlay, memoryview(overlay.data)).pixels


def _sample_photos() -> list[str]:
    package = find_spec("skimage")
    if package is None or package.origin is None:
        raise InputError("the demo's photos come with scikit-image; install it, or give source:=FILE")
    return [str(Path(package.origin).with_name("data") / name) for name in _SAMPLE_PHOTOS]


def main() -> int:
    """Run the `demo_camera` node, and return its exit status."""
    return run_with_ros("demo_camera", lambda: DemoCamera().run())
