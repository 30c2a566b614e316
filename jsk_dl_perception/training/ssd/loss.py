"""The multibox loss, with hard negative mining.

It works with masks and not with indices, so that no shape depends on the labels, and no sum on the GPU's order.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from jsk_dl_perception.boxes import Array
from jsk_dl_perception.training.overlaps import area, in_ignored, ious, padded
from jsk_dl_perception.training.ssd.graph import VARIANCES

_MATCH = 0.5
_NEGATIVES = 3
# With the ratio alone, an image without objects would teach nothing.
_LEAST_NEGATIVES = 16


def match(priors: Tensor, objects: Sequence[Array]) -> tuple[Tensor, Tensor]:
    """For each image and prior: whether it has an object, and that object's box and class."""
    best = priors.new_zeros(len(objects), len(priors))
    matched = functional.pad(priors, (0, 1)).expand(len(objects), -1, -1)
    for few, iou in ious(priors[None], padded(objects, priors.device)):
        # Every object gets the prior that suits it best, however little that is.
        iou.scatter_add_(2, iou.argmax(2, keepdim=True), (area(few) > 0).float()[:, :, None])
        top, which = iou.max(1)
        chosen = few.gather(1, which[:, :, None].expand(-1, -1, 5))
        matched = torch.where(((top > best) & (top >= _MATCH))[:, :, None], chosen, matched)
        best = best.maximum(top)
    return best >= _MATCH, matched


def multibox_loss(offsets: Tensor, logits: Tensor, priors: Tensor, objects: Sequence[Array]) -> Tensor:
    """Of offsets [images, N, 4] and logits [images, N, 1 + classes], for each matched prior."""
    positive, matched = match(priors, objects)
    sides = priors[:, 2:] - priors[:, :2]
    shifts = (matched[..., :2] + matched[..., 2:4] - priors[:, :2] - priors[:, 2:]) / (2 * sides)
    growths = ((matched[..., 2:4] - matched[..., :2]) / sides).log()
    wanted = torch.cat([shifts / VARIANCES[0, 0], growths / VARIANCES[0, 2]], 2)
    placing = functional.smooth_l1_loss(offsets, wanted, reduction="none").sum(2) * positive
    classes = (matched[..., 4].long() + 1) * positive
    naming = functional.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(classes)
    negative = ~positive & ~in_ignored(priors[None], objects)
    ranks = (naming.detach() * negative).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    hard = negative & (ranks < (_NEGATIVES * positive.sum(1, keepdim=True)).clamp(min=_LEAST_NEGATIVES))
    return (placing + naming * (positive | hard)).sum() / positive.sum().clamp(min=len(objects))
