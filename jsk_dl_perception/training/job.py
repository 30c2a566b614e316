"""One attempt at a run, on one rung: the trial, the labels' check, and the training."""

import logging
from collections.abc import Callable
from typing import Any

import cv2
import torch

from jsk_dl_perception.doctor.survey import MODEL_SECONDS, TRIAL_SECONDS
from jsk_dl_perception.engines.base import EngineOptions
from jsk_dl_perception.errors import BackendError, DetectorError, one_line
from jsk_dl_perception.training import outputs, rungs
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.dataset import read_dataset
from jsk_dl_perception.training.diagnosis import less_memory
from jsk_dl_perception.training.folder import RunFolder
from jsk_dl_perception.training.loop import Training

FORMAT_VERSION = 1
_LOG = logging.getLogger(__name__)
_FEW_STEPS = 300
_NO_MEMORY = ("out of memory", "can't allocate memory", "alloc_failed", "allocation_failed", "insufficient memory")
#: Takes news for the ladder, by keyword. `limit` is how many seconds may pass until the next, or None for any number.
Tell = Callable[..., None]


def work(
    recipe: TrainingConfig, folder: RunFolder, device: str, options: EngineOptions, resume: bool, tell: Tell
) -> dict[str, Any]:
    """The run's result. Raises BackendError if a lower rung may do better."""
    torch.set_num_threads(recipe.threads)
    # Each thread that reads has an image of its own.
    cv2.setNumThreads(1)
    tell(limit=TRIAL_SECONDS, build=rungs.build_facts())
    rung = rungs.choose(device, options)
    tell(limit=TRIAL_SECONDS, rung=rung.name)
    rungs.check(rung)
    tell(limit=None, passed=True)
    try:
        return _train(recipe, folder, rung, resume, tell)
    except DetectorError:
        raise
    except ChildProcessError as error:
        raise DetectorError(f"{error}; if memory ran out, lower --cpu-threads, and go on with --resume") from None
    except Exception as error:
        detail = one_line(error)
        if isinstance(error, MemoryError) or any(words in detail.lower() for words in _NO_MEMORY):
            where = "GPU" if "cuda" in detail.lower() or "cudnn" in detail.lower() else "machine"
            raise DetectorError(f"the {where}'s memory ran out; {less_memory(recipe)}") from None
        if rung is rungs.CPU:
            raise
        raise BackendError(f"training failed on {rung.name}: {detail}") from None


def _train(recipe: TrainingConfig, folder: RunFolder, rung: rungs.Rung, resume: bool, tell: Tell) -> dict[str, Any]:
    dataset = read_dataset(recipe)
    if not resume:
        outputs.describe_data(folder, dataset)
    training = Training(recipe, folder, dataset, rung, resume, lambda soon: tell(limit=MODEL_SECONDS if soon else None))
    tell(limit=MODEL_SECONDS, resumable=True)
    journal = training.journal
    _LOG.info("training on %s%s", rung.name, f", from step {journal.step}" * resume)
    if not resume and 0 < (steps := -(-recipe.max_epoch * journal.images // recipe.batch_size)) < _FEW_STEPS:
        _LOG.warning("the run has only %d steps; if the model is poor, raise --max-epoch to give it 1000", steps)
    figures = training.run()
    return {
        "format_version": FORMAT_VERSION,
        "model": str(folder.model(".yaml")),
        "names": dataset.names,
        "images": {"train": len(dataset.train), "val": len(dataset.val), "test": len(dataset.test)},
        "problems": dataset.cautions + dataset.problems,
        "rung": rung.name,
        "steps": journal.step,
        **figures,
        "losses": journal.losses,
        "validations": journal.validations,
    }
