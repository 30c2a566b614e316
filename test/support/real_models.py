"""The real models of the test data."""

from typing import NamedTuple


class RealModel(NamedTuple):
    #: Under the test data's models/.
    file: str
    label_names: str | list[str] | None
    #: On the test data's coco_val, as other tools measured it.
    reference_ap: float | None


MODELS = {
    "yolox_nano": RealModel("onnx/yolox_nano.onnx", "coco", 0.290),
    "yolov8n": RealModel("onnx/yolov8n.onnx", None, 0.383),
    "ssd_mobilenet_v1": RealModel("onnx/ssd_mobilenet_v1.onnx", "coco91", 0.199),
    "ssdlite_pedestrian": RealModel("onnx/ssdlite_pedestrian.onnx", ["person"], 0.192),
    "ultraface_rfb320": RealModel("onnx/ultraface_rfb320.onnx", ["face"], None),
    "yolov3-tiny": RealModel("darknet/yolov3-tiny.weights", "coco", 0.197),
    "yolo-fastest-1.1": RealModel("darknet/yolo-fastest-1.1.weights", "coco", 0.146),
}
