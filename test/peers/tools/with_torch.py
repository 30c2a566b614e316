"""Seeds a model, exports it as its users would, and saves what its own tool finds.

    with_torch.py CASE FOLDER PHOTO...

It runs in the peers' environment and imports nothing of the package. It writes FOLDER/model.onnx, and FOLDER/rows.npz
with one array for each photo: x1, y1, x2, y2, score, foreground class id.
"""

import os
import sys
from functools import partial

import cv2
import numpy as np
import torch

THRESHOLD = 0.2
# In place of a layer's mean: the one at which a few of its logits pass the threshold.
FEW = object()
# The mean and the spread of the step by which a layer of a settled RT-DETR's decoder moves a box, in logits. Each layer
# samples the maps where the last one points. Trained steps lead to an object and damp an error. Seeded ones lead
# anywhere: at the usual spread they multiply it, until noise of one grey level changes most boxes in FP32 too.
SETTLED_STEP = (0, 0.01)
WEIGHTED = (torch.nn.Conv2d, torch.nn.Linear)


def standardise(model, run, special):
    """Scale each layer to its own output on real photos. Untouched, a seeded network's signal fades to nothing.

    `special` maps a layer to the mean and the spread that its output gets in place of 0 and 1.
    """

    def rescale(layer, inputs, output):
        hooks.pop(layer).remove()
        mean, spread = special.get(layer, (0.5, 0.5) if isinstance(layer, torch.nn.BatchNorm2d) else (0, 1))
        values = output.movedim(-1 if isinstance(layer, torch.nn.Linear) else 1, 0).flatten(1)
        # Centring each channel of a few values would leave little but rounding errors.
        is_centred = layer in special or (output.ndim == 4 and values.shape[1] > 32)
        centre = values.mean(1) if is_centred else values.new_zeros(len(values))
        if layer.bias is not None:
            values = values - centre[:, None]
        gain = spread / values.std().clamp(min=1e-12)
        if mean is FEW:
            mean = -1 - gain * values.flatten().topk(24).values[-1]
        layer.weight.mul_(gain)
        if layer.bias is not None:
            layer.bias.copy_((layer.bias - centre) * gain + torch.as_tensor(mean))
        return layer.forward(*inputs)

    kinds = (*WEIGHTED, torch.nn.BatchNorm2d)
    layers = [layer for name, layer in model.named_modules() if isinstance(layer, kinds) and "dfl" not in name]
    hooks = {layer: layer.register_forward_hook(rescale) for layer in layers}
    for layer in layers:
        if isinstance(layer, WEIGHTED):
            torch.nn.init.normal_(layer.weight)
    run()
    for hook in hooks.values():
        hook.remove()


def as_tensor(bgr):
    """Return a photo as RGB from 0 to 1, with its channels first."""
    return torch.from_numpy(bgr[..., ::-1].transpose(2, 0, 1) / np.float32(255))


def ultralytics_head_statistics(network, settled=False):
    """Return the `special` of `standardise` with which one of Ultralytics' networks finds a few sound boxes."""
    special = {}
    for name, layer in network.model[-1].named_modules():
        is_last = isinstance(layer, WEIGHTED) and layer.bias is not None and "proto" not in name
        if is_last and ("cv3" in name or "dec_score" in name):
            special[layer] = (FEW, 1.5)
        elif is_last and "cv2" in name:
            special[layer] = (3, 0.7)
        elif settled and name.startswith("dec_bbox_head") and name.endswith("layers.2"):
            special[layer] = SETTLED_STEP
        elif "bbox_head" in name or "sampling_offsets" in name:
            # Each of six layers samples where the last one points, so at full strength rounding errors would grow.
            special[layer] = (0, 0.1)
    return special


def ultralytics_model(architecture, photos, classes=80, size=(640, 640), rect=False, settled=False, **export):
    """Export one of Ultralytics' models with the arguments `export`, and return its rows for each photo."""
    import ultralytics

    tool = (ultralytics.RTDETR if "detr" in architecture else ultralytics.YOLO)(f"{architecture}.yaml")
    network = type(tool.model)(f"{architecture}.yaml", nc=classes, verbose=False).eval()
    network.names = {index: f"thing {index}" for index in range(classes)}
    network.task = tool.task
    network.args = {"task": tool.task}
    batch = torch.stack([as_tensor(cv2.resize(photo, size[::-1])) for photo in photos])
    standardise(network, lambda: network(batch), ultralytics_head_statistics(network, settled))
    tool.model = network
    tool.save("model.pt")
    load = partial(type(tool), "model.pt")
    load().export(format="onnx", imgsz=size, **export, **({"conf": THRESHOLD} if export.get("nms") else {}))
    predict_options = {"nms": False} if export.get("nms") is False else {}
    # RT-DETR's export is itself off the PyTorch model by more than a pixel, so there the tool runs the export.
    predictor = ultralytics.YOLO("model.onnx") if "detr" in architecture else load()
    results = predictor.predict(
        photos, imgsz=size, rect=rect, conf=THRESHOLD, device="cpu", verbose=False, **predict_options
    )
    return [result.boxes.data.numpy() for result in results]


def torchvision_model(architecture, photos, size=None, dynamic=False, **options):
    """Export one of torchvision's detectors, made with `options`, and return its rows for each photo."""
    from torchvision.models import detection

    network = getattr(detection, architecture)(weights=None, weights_backbone=None, num_classes=4, **options).eval()
    images = [as_tensor(photo) for photo in photos]
    if hasattr(network, "roi_heads"):
        predictor = network.roi_heads.box_predictor
        proposer = network.rpn.head
        special = {predictor.cls_score: ([4.0, 0, 0, 0], 1.2), predictor.bbox_pred: (0, 0.5)}
        special[proposer.bbox_pred] = (0, 0.1)
    else:
        special = {}
        for head, mean in ((network.head.classification_head, [4.5, 0, 0, 0]), (network.head.regression_head, [0.0])):
            for layer in (each[-1] if isinstance(each, torch.nn.Sequential) else each for each in head.module_list):
                special[layer] = (mean * (layer.out_channels // len(mean)), 1)
    standardise(network, lambda: network(images), special)
    example = as_tensor(cv2.resize(photos[0], size))[None] if size else [images[0]]
    torch.onnx.export(
        network,
        (example,),
        "model.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["image"],
        dynamic_axes={"image": {1: "height", 2: "width"}} if dynamic else None,
    )
    found = [network([image])[0] for image in images]
    return [np.column_stack([each["boxes"], each["scores"], each["labels"] - 1]) for each in found]


def transformers_model(architecture, photos, size, dynamic=False, mask=False, settled=False):
    """Export `detr`, `rt_detr`, `rt_detr_v2` or a model of the hub, and return its rows for each photo."""
    import transformers

    special = None
    if "/" in architecture:
        network = transformers.DetrForObjectDetection.from_pretrained(architecture).eval()
        processor = transformers.DetrImageProcessor(do_resize=False)
    elif architecture == "detr":
        backbone = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
        config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2, num_labels=3)
        network = transformers.DetrForObjectDetection(config).eval()
        special = {network.class_labels_classifier: ([0, 0, 0, 2.0], 1)}
        special |= {layer: (0, 2) for name, layer in network.named_modules() if name.endswith(("q_proj", "k_proj"))}
        processor = transformers.DetrImageProcessor(do_resize=False)
    else:
        config = transformers.AutoConfig.for_model(architecture, decoder_layers=6 if settled else 2, num_labels=3)
        network = transformers.AutoModelForObjectDetection.from_config(config).eval()
        special = dict.fromkeys(network.model.decoder.class_embed, (FEW, 1.5))
        if settled:
            special |= {head.layers[-1]: SETTLED_STEP for head in network.model.decoder.bbox_embed}
            # As for Ultralytics' model, a proposal stays near its anchor and a sample near its box's centre.
            offsets = [layer.encoder_attn.sampling_offsets for layer in network.model.decoder.layers]
            special |= dict.fromkeys([network.model.enc_bbox_head.layers[-1], *offsets], (0, 0.1))
        processor = transformers.RTDetrImageProcessor(do_resize=False)
    # The processors shrink with Pillow, which blurs first. So the tool gets the pixels that the package makes.
    inputs = [processor(cv2.resize(photo, size)[..., ::-1].copy(), return_tensors="pt") for photo in photos]
    if special:
        standardise(network, lambda: network(torch.cat([each["pixel_values"] for each in inputs])), special)

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            result = self.network(*tensors)
            return result.logits, result.pred_boxes

    names = ["pixel_values", "pixel_mask"] if mask else ["pixel_values"]
    torch.onnx.export(
        Outputs().eval(),
        tuple(inputs[0][name] for name in names),
        "model.onnx",
        dynamo=False,
        opset_version=17,
        input_names=names,
        output_names=["logits", "pred_boxes"],
        dynamic_axes={"pixel_values": {0: "batch", 1: "channels", 2: "height", 3: "width"}} if dynamic else None,
    )
    found = [
        processor.post_process_object_detection(network(**each), THRESHOLD, [photo.shape[:2]])[0]
        for each, photo in zip(inputs, photos, strict=True)
    ]
    # The published model's labels are COCO's ids, which start at 1.
    first_id = 1 if special is None else 0
    return [np.column_stack([each["boxes"], each["scores"], each["labels"] - first_id]) for each in found]


CASES = {
    "yolov5u": partial(ultralytics_model, "yolov5n"),
    "yolov8": partial(ultralytics_model, "yolov8n", classes=2, size=(256, 416)),
    "yolov8-dynamic": partial(ultralytics_model, "yolov8n", classes=1, dynamic=True, simplify=False),
    "yolov8-nms": partial(ultralytics_model, "yolov8n", nms=True),
    "yolov9": partial(ultralytics_model, "yolov9t", classes=3),
    "yolo11": partial(ultralytics_model, "yolo11n"),
    "yolo11-nms": partial(ultralytics_model, "yolo11n", classes=2, nms=True),
    "yolov10": partial(ultralytics_model, "yolov10n"),
    "yolov10-end2end": partial(ultralytics_model, "yolov10n", nms=False),
    "yolo26": partial(ultralytics_model, "yolo26n", classes=3),
    "yolo26-end2end": partial(ultralytics_model, "yolo26n", nms=False),
    "yolo26-end2end-4": partial(ultralytics_model, "yolo26n", classes=4, nms=False, dynamic=True, simplify=False),
    "yolo26-nms": partial(ultralytics_model, "yolo26n", nms=True),
    "rtdetr": partial(ultralytics_model, "rtdetr-l", classes=3),
    "rtdetr-settled": partial(ultralytics_model, "rtdetr-l", settled=True),
    "yolov8-rect": partial(ultralytics_model, "yolov8n", rect=True),
    "yolo11-rect": partial(ultralytics_model, "yolo11n", rect=True),
    "yolov8-nms-rect": partial(ultralytics_model, "yolov8n", nms=True, rect=True),
    "yolo26-end2end-rect": partial(ultralytics_model, "yolo26n", nms=False, rect=True),
    "ssd300": partial(torchvision_model, "ssd300_vgg16", size=(300, 300)),
    "ssdlite-camera": partial(torchvision_model, "ssdlite320_mobilenet_v3_large"),
    "ssdlite-dynamic": partial(torchvision_model, "ssdlite320_mobilenet_v3_large", dynamic=True),
    "faster-rcnn": partial(torchvision_model, "fasterrcnn_resnet50_fpn", rpn_post_nms_top_n_test=200),
    "faster-rcnn-dynamic": partial(torchvision_model, "fasterrcnn_mobilenet_v3_large_320_fpn", dynamic=True),
    "detr": partial(transformers_model, "detr", size=(640, 480), mask=True),
    "detr-dynamic": partial(transformers_model, "detr", size=(1067, 800), dynamic=True),
    "detr-published": partial(transformers_model, "facebook/detr-resnet-50", size=(1067, 800), dynamic=True),
    "rt-detr": partial(transformers_model, "rt_detr", size=(640, 640)),
    "rt-detr-v2-settled": partial(transformers_model, "rt_detr_v2", size=(640, 640), settled=True),
}

if __name__ == "__main__":
    case, folder, *paths = sys.argv[1:]
    pictures = [cv2.imread(path) for path in paths]
    os.chdir(folder)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.getcwd(), HF_HUB_OFFLINE="1")
    torch.manual_seed(0)
    with torch.no_grad():
        np.savez("rows.npz", *CASES[case](pictures))
