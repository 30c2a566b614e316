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
owlvit-base-patch32:
  summary: OWL-ViT B/32, 768x768, any words
  credit: Google
  licence: Apache-2.0
  url: https://huggingface.co/google/owlvit-base-patch32/resolve/cbc355fb364588351c5d51c7f74465e8e7ec6f72/model.safetensors
  sha256: 4dbe0399f0b7d7c8dddf1535a98769cc30743bebc877aea681998c8d984ce52b
  descriptor: {weights: owlvit_base_patch32/model.safetensors, config: owlvit_base_patch32/config.json}
  companions:
    config.json: b5934e0d2933194b8a85f93674e577feaa1a1ba2dc1d143b2d5e5305ff7a9d7c
    merges.txt: 9fd691f7c8039210e0fced15865466c65820d09b63988b0174bfe25de299051a
    vocab.json: e089ad92ba36837a0d31433e555c8f45fe601ab5c221d4f607ded32d9f7a4349
