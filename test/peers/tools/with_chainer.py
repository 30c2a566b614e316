"""Seeds ChainerCV's SSD, saves it as jsk_perception's train_ssd.py does, and saves what ChainerCV finds.

    with_chainer.py ssd300|ssd512 FOLDER PHOTO...

It runs on Python 3.8 and imports nothing of the package. The output is that of with_torch.py, with model.npz.
"""

import os
import sys

import chainer
import cv2
import numpy as np
from chainercv import links, transforms

CLASSES = 3


def seed(model, image):
    """Give the model seeded weights, with heads that find some objects in the image."""
    random = np.random.RandomState(0)
    prepared = (transforms.resize(image, (model.insize,) * 2) - model.mean).astype(np.float32)[None]
    # Chainer makes a layer's weights when it first sees its input.
    model(prepared)
    for name, parameter in sorted(model.extractor.namedparams()):
        spread = np.sqrt(2 / parameter.array[0].size) if name.endswith("W") else 0.05
        mean = 20 if name.endswith("scale") else 0
        parameter.array[...] = random.normal(mean, spread, parameter.shape)
    for features, *heads in zip(model.extractor(prepared), model.multibox.loc, model.multibox.conf):  # noqa: B905
        for layer, means in zip(heads, ([0], [4.5] + [0] * CLASSES)):  # noqa: B905
            layer.W.array[...] = random.normal(size=layer.W.shape)
            values = layer(features).array[0].reshape(len(layer.b), -1)
            # Centring each channel of a few values would leave little but rounding errors.
            centres = values.mean(axis=1) if values.shape[1] > 8 else np.zeros(len(values), values.dtype)
            gain = 1 / (values - centres[:, None]).std()
            layer.W.array *= gain
            layer.b.array[...] = np.resize(means, len(layer.b)) - centres * gain


if __name__ == "__main__":
    case, folder, *paths = sys.argv[1:]
    images = [cv2.imread(path)[..., ::-1].transpose(2, 0, 1).astype(np.float32) for path in paths]
    os.chdir(folder)
    chainer.config.cv_resize_backend = "cv2"
    chainer.config.enable_backprop = False
    network = getattr(links, case.upper())(n_fg_class=CLASSES)
    seed(network, images[0])
    chainer.serializers.save_npz("model.npz", network)
    network.score_thresh = 0.2
    rows = []
    for image in images:
        (boxes,), (class_ids,), (scores,) = network.predict([image])
        rows.append(np.column_stack([boxes[:, [1, 0, 3, 2]], scores, class_ids]))
    np.savez("rows.npz", *rows)
