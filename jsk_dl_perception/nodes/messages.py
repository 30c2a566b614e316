"""Between ROS messages and the package's own types."""

from array import array
from collections.abc import Sequence

from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Detection2D, Detection2DArray, LabelInfo, ObjectHypothesisWithPose, VisionClass

from ..detector import Detections
from ..images.compressed import decode_message
from ..images.encodings import Frame, Pixels, UnknownEncodingError, to_frame, unpack
from .bridge import through_cv_bridge


def read_image(message: Image | CompressedImage) -> Frame:
    """The message's pixels."""
    if isinstance(message, CompressedImage):
        return decode_message(message.data, message.format)
    shape = message.width, message.height, message.step
    try:
        return to_frame(unpack(message.data, message.encoding, *shape, bool(message.is_bigendian)), message.encoding)
    except UnknownEncodingError as refusal:
        return through_cv_bridge(message, refusal)


def image_message(pixels: Pixels, header: Header) -> Image:
    """A message of bgr8 pixels."""
    height, width, _ = pixels.shape
    # Humble checks any other kind of sequence byte by byte, which takes longer than detection.
    data = array("B", pixels.tobytes())
    return Image(header=header, height=height, width=width, encoding="bgr8", step=3 * width, data=data)


def detections_message(found: Detections, header: Header) -> Detection2DArray:
    """The array and each detection in it carry the frame's header."""
    detections = []
    for (left, top, right, bottom), score, label in zip(
        found.boxes.tolist(), found.scores.tolist(), found.labels, strict=True
    ):
        result = ObjectHypothesisWithPose()
        result.hypothesis.class_id, result.hypothesis.score = label, score
        detection = Detection2D(header=header, results=[result])
        box = detection.bbox
        box.center.position.x, box.center.position.y = (left + right) / 2, (top + bottom) / 2
        box.size_x, box.size_y = right - left, bottom - top
        detections.append(detection)
    return Detection2DArray(header=header, detections=detections)


def labels_message(names: Sequence[str], threshold: float, header: Header) -> LabelInfo:
    """Each class id with its name."""
    classes = [VisionClass(class_id=index, class_name=name) for index, name in enumerate(names)]
    return LabelInfo(header=header, class_map=classes, threshold=threshold)
