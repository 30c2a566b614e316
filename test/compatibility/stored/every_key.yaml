weights: model.onnx
head: yolov8
class_count: 3
label_names: [first, second, third]
input:
  size: [64, 64]
  channels: bgr
  mean: [1, 2, 3]
  std: 250
  resize: letterbox_top_left
  pad: 100
