"""From `--model` and `--weights`, or from a checkpoint, to a family and its first arrays."""

import logging
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from jsk_dl_perception.errors import InputError, did_you_mean, one_line
from jsk_dl_perception.models.importers.darknet.cfg import parse_cfg, read_cfg
from jsk_dl_perception.models.locate import CONFIGS, check_file, resolve_model
from jsk_dl_perception.training.architecture import Architecture, Arrays
from jsk_dl_perception.training.checkpoints import OPTIMISER, Checkpoint
from jsk_dl_perception.training.config import RANDOM, SSD_SIDES, TrainingConfig
from jsk_dl_perception.training.ssd.architecture import Ssd
from jsk_dl_perception.training.ssd.backbones import BACKBONES, find_backbone
from jsk_dl_perception.training.ssd.graph import Graph
from jsk_dl_perception.training.yolo.architecture import Yolo
from jsk_dl_perception.training.yolo.design import Design
from jsk_dl_perception.training.yolo.start import read_weights, start_arrays

_LOG = logging.getLogger(__name__)


def begin(recipe: TrainingConfig, class_count: int) -> tuple[Architecture, Arrays]:
    """For a new run."""
    family, arrays = _ssd(recipe, class_count) if recipe.model in SSD_SIDES else _yolo(recipe, class_count)
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise InputError(f"--weights has NaN or infinity in {bad[0]}; start from other weights")
    return family, arrays


def resume(recipe: TrainingConfig, checkpoint: Checkpoint, arrays: Arrays) -> Architecture:
    """It needs neither the cfg's file nor the weights that the run began with."""
    count = len(checkpoint.names)
    if recipe.model in SSD_SIDES:
        return Ssd(Graph(SSD_SIDES[recipe.model], count, arrays, recipe.seed), recipe.flip)
    return Yolo(Design(parse_cfg(checkpoint.cfg, Path(recipe.model)), count), recipe.flip)


def _ssd(recipe: TrainingConfig, class_count: int) -> tuple[Architecture, Arrays]:
    if recipe.weights == RANDOM:
        raise InputError(f"SSD needs a pretrained backbone as --weights: {', '.join(BACKBONES)} or a ResNet's file")
    path = find_backbone(recipe.weights)
    start = _read_tensors(path)
    try:
        graph = Graph(SSD_SIDES[recipe.model], class_count, start, recipe.seed)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Ssd(graph, recipe.flip), graph.arrays


def _yolo(recipe: TrainingConfig, class_count: int) -> tuple[Architecture, Arrays]:
    model = Path(recipe.model)
    if model.suffix.lower() not in (".weights", CONFIGS[".weights"]):
        raise InputError(
            f"--model must be {', '.join(SSD_SIDES)}, or Darknet's .cfg or .weights, "
            f"not {model.name!r}{did_you_mean(model.name, SSD_SIDES)}"
        )
    files = resolve_model(recipe.model) if model.suffix.lower() == ".weights" else None
    design = Design(read_cfg(Path(files.config or "") if files else model), class_count)
    weights = Path(recipe.weights or model.with_suffix(".weights"))
    known = Arrays()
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
