"""Create the architecture and its initial weights from `--model` and `--weights`, or restore it from a checkpoint."""

import logging
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from jsk_dl_perception.errors import InputError, did_you_mean, one_line
from jsk_dl_perception.models.catalog import check_file, resolve_model
from jsk_dl_perception.models.importers.darknet.files import parse_cfg, read_cfg
from jsk_dl_perception.training.architectures.base import Architecture
from jsk_dl_perception.training.architectures.resnet import find_backbone
from jsk_dl_perception.training.architectures.ssd import Ssd, SsdGraph
from jsk_dl_perception.training.architectures.yolo import Yolo
from jsk_dl_perception.training.architectures.yolo_graph import YoloGraph, initial_weights, read_pretrained
from jsk_dl_perception.training.checkpoints import OPTIMISER_PREFIX, Arrays, Checkpoint, first_not_finite
from jsk_dl_perception.training.config import BACKBONE_NAMES, RANDOM_WEIGHTS, SSD_SIDES, TrainingConfig

_LOG = logging.getLogger(__name__)


def create_architecture(config: TrainingConfig, class_count: int) -> tuple[Architecture, Arrays]:
    """Return a new run's architecture and initial weights. Raises InputError for a bad model or bad weights."""
    create = _create_ssd if config.model in SSD_SIDES else _create_yolo
    architecture, weights = create(config, class_count)
    if name := first_not_finite(weights):
        raise InputError(f"--weights has NaN or infinity in {name}; start from other weights")
    return architecture, weights


def restore_architecture(config: TrainingConfig, checkpoint: Checkpoint, weights: Arrays) -> Architecture:
    """Return a resumed run's architecture. It needs neither the cfg's file nor the weights that the run began with."""
    class_count = len(checkpoint.class_names)
    if config.model in SSD_SIDES:
        return Ssd(SsdGraph(SSD_SIDES[config.model], class_count, weights, config.seed), config.flip)
    return Yolo(YoloGraph(parse_cfg(checkpoint.cfg, Path(config.model)), class_count), config.flip)


def _create_ssd(config: TrainingConfig, class_count: int) -> tuple[Architecture, Arrays]:
    if config.weights == RANDOM_WEIGHTS:
        names = ", ".join(BACKBONE_NAMES)
        raise InputError(f"SSD needs a pretrained backbone as --weights: {names} or a ResNet's file")
    path = find_backbone(config.weights)
    pretrained = _read_safetensors(path)
    try:
        graph = SsdGraph(SSD_SIDES[config.model], class_count, pretrained, config.seed)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Ssd(graph, config.flip), graph.weights


def _create_yolo(config: TrainingConfig, class_count: int) -> tuple[Architecture, Arrays]:
    graph = YoloGraph(read_cfg(_find_cfg(Path(config.model))), class_count)
    pretrained = _pretrained_yolo(config, graph)
    architecture = Yolo(graph, config.flip)
    if unused := architecture.unused_keys():
        _LOG.info("these keys of the cfg are not used: %s", ", ".join(unused))
    return architecture, initial_weights(graph, pretrained, config.seed)


def _find_cfg(model: Path) -> Path:
    """Return the cfg that `--model` is, or that belongs to it."""
    if model.suffix.lower() == ".cfg":
        return model
    if model.suffix.lower() == ".weights":
        return Path(resolve_model(str(model)).config or "")
    raise InputError(
        f"--model must be {', '.join(SSD_SIDES)}, or Darknet's .cfg or .weights, "
        f"not {model.name!r}{did_you_mean(model.name, SSD_SIDES)}"
    )


def _pretrained_yolo(config: TrainingConfig, graph: YoloGraph) -> Arrays:
    """Read `--weights`, or else the .weights beside `--model`."""
    if config.weights == RANDOM_WEIGHTS:
        return {}
    if config.weights in BACKBONE_NAMES:
        raise InputError(f"--weights {config.weights} is a backbone for SSD; a cfg takes Darknet's weights")
    path = Path(config.weights) if config.weights else Path(config.model).with_suffix(".weights")
    if not config.weights and not path.exists():
        raise InputError(f"there is no {path}; give whole or partial --weights, or `--weights {RANDOM_WEIGHTS}`")
    if path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    check_file(path)
    return read_pretrained(path, graph)


def _read_safetensors(path: Path) -> Arrays:
    """Read a backbone's or a checkpoint's weights as float32. PyTorch reads them, since NumPy has no bfloat16."""
    if path.suffix.lower() != ".safetensors":
        raise InputError(f"--weights must be {', '.join(BACKBONE_NAMES)} or a .safetensors file, not {path}")
    check_file(path)
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is cut off or no safetensors file: {one_line(error)}") from None
    return {name: tensor.float().numpy() for name, tensor in tensors.items() if not name.startswith(OPTIMISER_PREFIX)}
