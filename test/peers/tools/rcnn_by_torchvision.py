"""Seeds one of torchvision's R-CNNs, exports it as its users would, and saves what torchvision finds.

    rcnn_by_torchvision.py CASE FOLDER PHOTO...

It runs in the peers' environment and imports nothing of the package. It writes FOLDER/model.onnx, and FOLDER/found.npz
with `rows_N` for each photo (x1, y1, x2, y2, score, foreground class id) and, for a Mask R-CNN, `masks_N`.
"""

import os
import sys
from functools import partial

import cv2
import numpy as np
import torch
from torchvision.models import detection, mobilenet_v2
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

sys.path.insert(0, os.path.dirname(__file__))
from with_torch import as_tensor, standardise

SMALL = {"min_size": 200, "max_size": 333, "rpn_post_nms_top_n_test": 150}


def ready_made(architecture, num_classes=4, **options):
    """Return one of the models that torchvision has a function for."""
    return getattr(detection, architecture)(weights=None, weights_backbone=None, num_classes=num_classes, **options)


def single_level():
    """Return the model of torchvision's tutorial on other backbones: one feature map, and no pyramid."""
    backbone = mobilenet_v2().features[:14]
    backbone.out_channels = 96
    return detection.MaskRCNN(
        backbone,
        num_classes=2,
        rpn_anchor_generator=AnchorGenerator(((32, 64, 128, 256),), ((0.5, 1, 2),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, sampling_ratio=2),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 14, sampling_ratio=2),
        **SMALL,
    )


def unusual():
    """Return a Mask R-CNN in which no constant has its usual value."""
    return detection.MaskRCNN(
        detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None),
        num_classes=3,
        min_size=250,
        max_size=300,
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.2, 0.25],
        rpn_anchor_generator=AnchorGenerator([(size, size * 1.4) for size in (12, 25, 50, 90, 150)], [(0.4, 1.5)] * 5),
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_test=400,
        rpn_nms_thresh=0.55,
        rpn_score_thresh=0.8,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 5, sampling_ratio=3, canonical_scale=100, canonical_level=4),
        mask_roi_pool=MultiScaleRoIAlign(["1", "2", "3"], 10, sampling_ratio=0, canonical_scale=40, canonical_level=3),
        bbox_reg_weights=(8, 9, 4, 6),
        box_score_thresh=0.25,
        box_nms_thresh=0.4,
        box_detections_per_img=12,
    )


def seed(network, images):
    """Give the network weights with which its proposals, scores and masks vary."""
    heads = network.roi_heads
    class_count = heads.box_predictor.cls_score.out_features
    special = {
        heads.box_predictor.cls_score: ([2.5 + np.log(class_count)] + [0.0] * (class_count - 1), 1.5),
        heads.box_predictor.bbox_pred: (0, 0.7),
        network.rpn.head.bbox_pred: (0, 0.2),
    }
    special = {layer: (torch.as_tensor(mean, dtype=torch.float32), spread) for layer, (mean, spread) in special.items()}
    if heads.has_mask():
        special[heads.mask_predictor.mask_fcn_logits] = (0.5, 2)
    standardise(network, lambda: network(images), special)


def export(make, photos, size=None, dynamic=False, batched=False, opset=17, **options):
    """Export the model that `make` returns, and return its results for each photo."""
    network = make().eval()
    images = [as_tensor(photo) for photo in photos]
    seed(network, images)
    example = as_tensor(cv2.resize(photos[0], size)) if size else images[0]
    axes = {1 + batched: "height", 2 + batched: "width"}
    torch.onnx.export(
        network,
        (example[None] if batched else [example],),
        "model.onnx",
        dynamo=False,
        opset_version=opset,
        input_names=["image"],
        dynamic_axes={"image": axes} if dynamic else None,
        **options,
    )
    arrays = {}
    for index, image in enumerate(images):
        (found,) = network([image])
        arrays[f"rows_{index}"] = np.column_stack([found["boxes"], found["scores"], found["labels"] - 1])
        if "masks" in found:
            arrays[f"masks_{index}"] = found["masks"][:, 0].numpy() > 0.5
    return arrays


def case(architecture, model_options=None, **export_options):
    """Return the export of a ready-made model."""
    return partial(export, partial(ready_made, architecture, **(model_options or {})), **export_options)


CASES = {
    "mask": case("maskrcnn_resnet50_fpn", SMALL, dynamic=True),
    "mask-fixed-opset11": case("maskrcnn_resnet50_fpn", SMALL, opset=11, batched=True, output_names=list("dcba")),
    "mask-v2": case("maskrcnn_resnet50_fpn_v2", SMALL, dynamic=True, opset=20, do_constant_folding=False),
    "mask-full-size": case("maskrcnn_resnet50_fpn", {"num_classes": 91}, dynamic=True),
    "mask-single-level": partial(export, single_level, dynamic=True, opset=16),
    "mask-unusual": partial(export, unusual, dynamic=True, batched=True, opset=13),
    "faster-v2": case("fasterrcnn_resnet50_fpn_v2", SMALL, opset=12, keep_initializers_as_inputs=True),
    "faster-mobilenet": case("fasterrcnn_mobilenet_v3_large_320_fpn", dynamic=True, opset=14),
    "keypoint": case("keypointrcnn_resnet50_fpn", SMALL | {"box_detections_per_img": 10}, dynamic=True),
}

if __name__ == "__main__":
    name, folder, *paths = sys.argv[1:]
    pictures = [cv2.imread(path) for path in paths]
    os.chdir(folder)
    torch.manual_seed(0)
    with torch.no_grad():
        np.savez_compressed("found.npz", **CASES[name](pictures))
