"""From `--model` and `--weights`, or from a checkpoint, to a family and its first arrays."""

import logging
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import InputError, nearest, one_line
from ..models.darknet.cfg import parse_cfg, read_cfg
from ..models.locate import CONFIGS, check_file, locate
from .checkpoints import OPTIMISER, Checkpoint
from .family import Arrays, Family
from .recipe import RANDOM, SSD_SIDES, Recipe
from .ssd.backbones import BACKBONES, find_backbone
from .ssd.family import Ssd
from .ssd.graph import Graph
from .yolo.design import Design
from .yolo.family import Yolo
from .yolo.start import read_weights, start_arrays

_LOG = logging.getLogger(__name__)


def begin(recipe: Recipe, class_count: int) -> tuple[Family, Arrays]:
    """For a new run."""
    family, arrays = _ssd(recipe, class_count) if recipe.model in SSD_SIDES else _yolo(recipe, class_count)
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(f"--weights has NaN or infinity in {bad[0]}; start from other weights")
    return family, arrays


def resume(recipe: Recipe, checkpoint: Checkpoint, arrays: Arrays) -> Family:
    """It needs neither the cfg's file nor the weights that the run began with."""
    count = len(checkpoint.names)
    if recipe.model in SSD_SIDES:
        return Ssd(Graph(SSD_SIDES[recipe.model], count, arrays, recipe.seed), recipe.flip)
    return Yolo(Design(parse_cfg(checkpoint.cfg, Path(recipe.model)), count), recipe.flip)


def _ssd(recipe: Recipe, class_count: int) -> tuple[Family, Arrays]:
    if recipe.weights == RANDOM:
        raise InputError(f"SSD needs a pretrained backbone as --weights: {', '.join(BACKBONES)} or a ResNet's file")
    path = find_backbone(recipe.weights)
    start = _read_tensors(path)
    try:
        graph = Graph(SSD_SIDES[recipe.model], class_count, start, recipe.seed)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Ssd(graph, recipe.flip), graph.arrays


def _yolo(recipe: Recipe, class_count: int) -> tuple[Family, Arrays]:
    model = Path(recipe.model)
    if model.suffix.lower() not in (".weights", CONFIGS[".weights"]):
        raise InputError(
            f"--model must be {', '.join(SSD_SIDES)}, or Darknet's .cfg or .weights, "
            f"not {model.name!r}{nearest(model.name, SSD_SIDES)}"
        )
    files = locate(recipe.model) if model.suffix.lower() == ".weights" else None
    design = Design(read_cfg(Path(files.config or "") if files else model), class_count)
    weights, known = Path(recipe.weights or model.with_suffix(".weights")), Arrays()
    if recipe.weights in BACKBONES:
        raise InputError(f"--weights {recipe.weights} is a backbone for SSD; a cfg takes Darknet's weights")
    if not recipe.weights and not weights.exists():
        raise InputError(f"there is no {weights}; give whole or partial --weights, or `--weights {RANDOM}`")
    if weights.suffix.lower() == ".safetensors":
        known = _read_tensors(weights)
    elif recipe.weights != RANDOM:
        check_file(weights)
        known = read_weights(weights, design)
    family = Yolo(design, recipe.flip)
    if family.unused_keys:
        _LOG.info("these keys of the cfg are not used: %s", ", ".join(family.unused_keys))
    return family, start_arrays(design, known, recipe.seed)


def _read_tensors(path: Path) -> Arrays:
    if path.suffix.lower() != ".safetensors":
        raise InputError(f"--weights must be {', '.join(BACKBONES)} or a .safetensors file, not {path}")
    check_file(path)
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is cut off or no safetensors file: {one_line(error)}") from None
    return {name: each.float().numpy() for name, each in tensors.items() if not name.startswith(OPTIMISER)}
