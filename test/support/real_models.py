"""The real models of the test data, with their reference AP on its coco_val."""

# The file, its names, and its AP.
MODELS = {
    "yolox_nano": ("onnx/yolox_nano.onnx", "coco", 0.290),
    "yolov8n": ("onnx/yolov8n.onnx", None, 0.383),
    "ssd_mobilenet_v1": ("onnx/ssd_mobilenet_v1.onnx", "coco91", 0.199),
    "ssdlite_pedestrian": ("onnx/ssdlite_pedestrian.onnx", ["person"], 0.192),
    "ultraface_rfb320": ("onnx/ultraface_rfb320.onnx", ["face"], None),
    "yolov3-tiny": ("darknet/yolov3-tiny.weights", "coco", 0.197),
    "yolo-fastest-1.1": ("darknet/yolo-fastest-1.1.weights", "coco", 0.146),
}
