weights: ./model.onnx
head: yolov8
input:
  size: [64, 64]
  channels: rgb  # assumed
  mean: [0, 0, 0]  # assumed
  std: [255, 255, 255]  # assumed
  resize: letterbox  # assumed
  pad: 114  # assumed
class_count: 3
label_names:
- red
- green
- blue
