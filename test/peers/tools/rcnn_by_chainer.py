"""Seeds one of Chainer's R-CNNs, saves it as its training does, and saves what its own tool finds.

    rcnn_by_chainer.py CASE FOLDER PHOTO...

It runs on Python 3.8 and imports nothing of the package. The output is that of rcnn_by_torchvision.py, with model.npz.
found.npz also has all that seeded_snapshot.py needs to make model.npz again: `shapes`, `checksum`, and under `fitted/`
the last layers, which are fitted to the first photo.
"""

import importlib
import inspect
import json
import os
import sys
import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import chainer
import cv2
import numpy as np
from chainercv import links

sys.path.insert(0, os.path.dirname(__file__))
from seeded_snapshot import checksum, seeded_array

CLASSES = 3
THRESHOLD = 0.2
BACKGROUND_FIRST = [3.5] + [0] * CLASSES
SMALL = {"min_size": 250, "max_size": 400}


def pool_all_channels_at_once(function):
    """Speed up a ROIAlign whose CPU code is a Python loop over every value: it gets one channel of vectors."""
    loop = function.forward_cpu
    holding_vectors = SimpleNamespace(**{**vars(np), "empty": lambda shape, dtype: np.empty(shape, object)})

    def forward_cpu(self, inputs):
        features, *others = inputs
        vectors = np.empty((1, 1, *features.shape[2:]), object)
        for row, column in np.ndindex(features.shape[2:]):
            vectors[0, 0, row, column] = features[0, :, row, column]
        with mock.patch.object(sys.modules[function.__module__], "numpy", holding_vectors):
            (pooled,) = loop(self, (vectors, *others))
        values = np.array([np.broadcast_to(each, features.shape[1]) for each in pooled.flat], np.float32)
        return (np.ascontiguousarray(values.reshape(len(pooled), *pooled.shape[2:], -1).transpose(0, 3, 1, 2)),)

    function.forward_cpu = forward_cpu


def end_endless_loop(function):
    """Make chainer-mask-rcnn's CPU code skip a sample outside the map, as its GPU code does. It would never go on."""
    source = textwrap.dedent(inspect.getsource(function.forward_cpu)).replace("continue", "ix += 1; continue")
    module = sys.modules[function.__module__]
    exec(source, vars(module))
    function.forward_cpu = module.forward_cpu


def mask_rcnn_c4(n_layers=50, proposals=1000, **options):
    """Return chainer-mask-rcnn's model, the layers to fit, and how jsk_perception's node calls it."""
    # These parts are for training and drawing, and need many more packages.
    unused = ("datasets.coco", "datasets.voc", "datasets.mask_rcnn", "extensions", "utils")
    sys.modules.update({name: mock.MagicMock() for name in ("fcn", *(f"chainer_mask_rcnn.{part}" for part in unused))})
    # It downloads ImageNet's weights unless it finds their file.
    chainer.dataset.set_dataset_root(os.getcwd())
    Path(chainer.dataset.get_dataset_directory("pfnet/chainer/models"), f"ResNet-{n_layers}-model.npz").touch()
    tool = importlib.import_module("chainer_mask_rcnn")
    end_endless_loop(tool.functions.ROIAlign2D)
    pool_all_channels_at_once(tool.functions.ROIAlign2D)
    with mock.patch("chainer.serializers.load_npz"):
        model = tool.models.MaskRCNNResNet(n_layers, CLASSES, pretrained_model="seeded", **options)
    model.rpn.proposal_layer.n_test_post_nms = proposals
    # Its own limit of 100 drops detections by their place in its list, not by their scores.
    model._detections_per_im = 0

    def predict(rgb):
        (boxes,), (masks,), (class_ids,), (scores,) = model.predict([rgb])
        return boxes, class_ids, scores, masks

    return model, ("rpn/loc", "rpn/score", "head/cls_loc", "head/score", "head/mask"), predict


def fpn(architecture, **options):
    """Return one of ChainerCV's FPN models, the layers to fit, and a function that runs it."""
    pool_all_channels_at_once(chainer.functions.pooling.roi_average_align_2d.ROIAverageAlign2D)
    has_masks = architecture.startswith("Mask")
    results = ["bboxes", "labels", "scores"] + ["masks"] * has_masks
    model = getattr(links, architecture)(n_fg_class=CLASSES, return_values=results, **options)
    if has_masks:
        paste = model.mask_head.decode

        def paste_without_inverted_boxes(masks, boxes, *others):
            # A box that lies wholly in the padding ends before it starts, on which ChainerCV's pasting fails.
            return paste(masks, [np.maximum(each, each[:, [0, 1, 0, 1]]) for each in boxes], *others)

        model.mask_head.decode = paste_without_inverted_boxes
    last_layers = ("rpn/loc", "rpn/conf", "bbox_head/loc", "bbox_head/conf", *["mask_head/seg"] * has_masks)
    return model, last_layers, partial(predict_floats, model)


def faster_rcnn_vgg(**options):
    """Return ChainerCV's first Faster R-CNN, the layers to fit, and a function that runs it."""
    model = links.FasterRCNNVGG16(n_fg_class=CLASSES, **options)
    return model, ("rpn/loc", "rpn/score", "head/cls_loc", "head/score"), partial(predict_floats, model)


def predict_floats(model, rgb):
    """Return ChainerCV's results for one image."""
    return [values[0] for values in model.predict([rgb.astype(np.float32)])]


def arrays_of(model):
    """Return the model's own arrays, by their names in a snapshot."""
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(model)
    return serializer.target


def initialise_lazy_layers(model):
    """Chainer makes some layers' weights only when it first sees their input."""
    maps = model.extractor(np.zeros((1, 3, 64, 64), np.float32))
    if hasattr(model, "bbox_head"):
        model.rpn(maps)
        regions = np.array([[0, 0, 32, 32]], np.float32), np.zeros(1, np.int32)
        for head in filter(None, (model.bbox_head, getattr(model, "mask_head", None))):
            head(maps, *head.distribute(*regions)[:2])


def fit_when_first_run(layer, means, spread):
    """Make a layer scale itself, so that on its first input each channel has this mean and spread."""

    def forward(x):
        del layer.forward
        values = np.moveaxis(layer(x).array, 1, 0).reshape(len(layer.b), -1)
        gains = spread / values.std(axis=1)
        layer.W.array *= gains.reshape(-1, *[1] * (layer.W.ndim - 1))
        layer.b.array[...] = (layer.b.array - values.mean(axis=1)) * gains + means
        return layer(x)

    layer.forward = forward


def run_case(make, images):
    """Seed and save the model, and return the arrays of found.npz."""
    model, last_layers, predict = make()
    model.score_thresh = THRESHOLD
    initialise_lazy_layers(model)
    arrays = {name: values for name, values in arrays_of(model).items() if values.dtype == np.float32}
    for name, values in arrays.items():
        values[...] = seeded_array(name, values.shape)
    statistics = [(0, 0.2), (0, 1), (0, 0.7), (BACKGROUND_FIRST, 1.2), (0.5, 2)]
    for name, (means, spread) in zip(last_layers, statistics):  # noqa: B905
        fit_when_first_run(dict(model.namedlinks())[f"/{name}"], means, spread)

    found = {}
    for index, image in enumerate(images):
        boxes, class_ids, scores, *masks = predict(image)
        found[f"rows_{index}"] = np.column_stack([boxes[:, [1, 0, 3, 2]], scores, class_ids])
        if masks:
            found[f"masks_{index}"] = masks[0]
    # Compressing VGG's 550 MB takes longer than all else.
    chainer.serializers.save_npz("model.npz", model, compression="head/fc6/W" not in arrays)
    found.update({f"fitted/{name}/{key}": arrays[f"{name}/{key}"] for name in last_layers for key in "Wb"})
    shapes = {name: values.shape for name, values in arrays.items()}
    return {**found, "shapes": json.dumps(shapes), "checksum": checksum(arrays_of(model))}


CASES = {
    "c4": mask_rcnn_c4,
    "c4-coco": partial(mask_rcnn_c4, anchor_scales=(2, 4, 8, 16, 32), min_size=800, max_size=1333, proposals=60),
    "c4-101-roi14": partial(mask_rcnn_c4, 101, proposals=100, roi_size=14, anchor_scales=(3, 6), **SMALL),
    "fpn-mask": partial(fpn, "MaskRCNNFPNResNet50"),
    "fpn-mask-101": partial(fpn, "MaskRCNNFPNResNet101", **SMALL),
    "fpn-faster": partial(fpn, "FasterRCNNFPNResNet50", **SMALL),
    "vgg": faster_rcnn_vgg,
    "vgg-small": partial(faster_rcnn_vgg, anchor_scales=[1, 4], ratios=[0.7, 2], **SMALL),
}

if __name__ == "__main__":
    case, folder, *paths = sys.argv[1:]
    pictures = [cv2.imread(path)[..., ::-1].transpose(2, 0, 1) for path in paths]
    os.chdir(folder)
    chainer.config.cv_resize_backend = "cv2"
    chainer.config.enable_backprop = False
    chainer.config.train = False
    np.savez_compressed("found.npz", **run_case(CASES[case], pictures))
