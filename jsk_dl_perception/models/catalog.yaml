# Each entry's `descriptor` is that of the downloaded file.
yolox-nano:
  summary: YOLOX-Nano, 416x416, COCO
  credit: Megvii
  licence: Apache-2.0
  url: https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.onnx
  sha256: c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d
  descriptor: {weights: yolox_nano.onnx, label_names: coco}
yolox-tiny:
  summary: YOLOX-Tiny, 416x416, COCO
  credit: Megvii
  licence: Apache-2.0
  url: https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_tiny.onnx
  sha256: 427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7
  descriptor: {weights: yolox_tiny.onnx, label_names: coco}
yolox-s:
  summary: YOLOX-S, 640x640, COCO
  credit: Megvii
  licence: Apache-2.0
  url: https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_s.onnx
  sha256: c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063
  descriptor: {weights: yolox_s.onnx, label_names: coco}
ssd-mobilenet-v1:
  summary: SSD MobileNet v1, 300x300, COCO
  credit: ONNX Model Zoo
  licence: Apache-2.0
  url: https://huggingface.co/onnxmodelzoo/ssd_mobilenet_v1_12/resolve/main/ssd_mobilenet_v1_12.onnx
  sha256: b8fba5e404077d4048d27fcd1667e85e27e192eb9bf51e696c46a3acd7d21058
  descriptor: {weights: ssd_mobilenet_v1_12.onnx, label_names: coco91, input: {size: [300, 300]}}
detr-resnet-50:
  summary: DETR ResNet-50, short side 800, COCO
  credit: Meta
  licence: Apache-2.0
  url: https://huggingface.co/facebook/detr-resnet-50/resolve/1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b/model.safetensors
  sha256: 830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81
  descriptor: {weights: detr_resnet_50.safetensors, label_names: coco91, head: detr}
