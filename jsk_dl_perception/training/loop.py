"""A run: its steps, validations and checkpoints."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from jsk_dl_perception.errors import BackendError, DetectorError, InputError
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop, stop_requested
from jsk_dl_perception.training import outputs, starting
from jsk_dl_perception.training.checkpoints import (
    OPTIMISER,
    Checkpoint,
    History,
    read_arrays,
    read_checkpoint,
    write_checkpoint,
)
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.batches import Batch, Batches
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.loaders import loaders_for, stream
from jsk_dl_perception.training.folder import RunFolder
from jsk_dl_perception.training.rungs import CPU, Rung
from jsk_dl_perception.training.scoring import Scorer
from jsk_dl_perception.training.trainer import DivergedError, Trainer

_LOG = logging.getLogger(__name__)
_WARM_SHARE = 0.1
_MOST_WARM_STEPS = 500
_LAST_RATE = 0.01
# The most work that a kill can lose.
_SAVE_SECONDS = 60.0
# The threads that read the validation set.
_MOST_READERS = 4


class Training:
    """`beat` says that the device has answered, and whether it is asked again soon."""

    def __init__(
        self,
        recipe: TrainingConfig,
        folder: RunFolder,
        dataset: Dataset,
        rung: Rung,
        resume: bool,
        beat: Callable[[bool], None],
    ) -> None:
        self._recipe = recipe
        self._folder = folder
        self._dataset = dataset
        self._rung = rung
        self._beat = beat
        fingerprint = dataset.fingerprint()
        last = folder.checkpoint("last")
        moments = dict[str, Any]()
        if resume:
            earlier = read_checkpoint(last)
            if earlier.fingerprint != fingerprint:
                raise InputError(
                    "the images, the labels or their split have changed since the run began, so it cannot be resumed; "
                    f"start a new one with --weights {last}"
                )
            arrays, moments = read_arrays(last)
            self.journal = earlier.journal
            self._family = starting.resume(recipe, earlier, arrays)
        else:
            self._family, arrays = starting.begin(recipe, len(dataset.names))
            self.journal = History(len(dataset.train))
        self._checkpoint = Checkpoint(asdict(recipe), dataset.names, self._family.cfg, fingerprint, self.journal)
        self._learner = Trainer(self._family, arrays, moments, rung)
        self._pool = ThreadPoolExecutor(min(recipe.threads, _MOST_READERS))
        self._lock = threading.Lock()
        self._scorer = Scorer(dataset.names, recipe.batch_size, self._pool, beat)
        self._save_last()

    def run(self) -> dict[str, Any]:
        """Train to the end, and give the best model's figures."""
        CLEANUP_CALLBACKS.add(self._save_on_stop)
        try:
            with closing(self._batches()) as batches:
                self._train(batches)
            CLEANUP_CALLBACKS.discard(self._save_on_stop)
            return self._finish()
        except DivergedError as error:
            raise self._advice(error) from None
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _batches(self) -> Generator[Batch, None, None]:
        recipe = self._recipe
        family = self._family
        batches = Batches(self._dataset.train, family.augmentation, family.sizes, recipe.seed, recipe.batch_size)
        # On the CPU a step takes far longer than its batch, and needs every core.
        return stream(batches, self.journal.seen, 0 if self._rung is CPU else loaders_for(batches, recipe.threads))

    def _train(self, batches: Iterator[Batch]) -> None:
        recipe = self._recipe
        journal = self.journal
        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
        task = bar.add_task("", total=recipe.max_epoch * journal.images, completed=journal.seen)
        # A stop in the middle of a long step would leave the terminal without its cursor.
        CLEANUP_CALLBACKS.add(bar.live.stop)
        while not journal.is_done(recipe.max_epoch) or journal.wants_validation(recipe.max_epoch):
            bar.start()
            try:
                for loss in self._steps(batches):
                    title = f"epoch {journal.position['epoch']:.1f} of {recipe.max_epoch}, loss {loss:.2f}"
                    bar.update(task, completed=journal.seen, description=title)
            finally:
                bar.live.stop()
            self._validate()

    def _steps(self, batches: Iterator[Batch]) -> Iterator[float]:
        """Up to the next validation."""
        recipe = self._recipe
        journal = self.journal
        while not journal.wants_validation(recipe.max_epoch):
            loss = self._learner.attempt(next(batches))
            with defer_stop(), self._lock:
                self._learner.apply(self._rate())
                journal.add_step(loss, recipe.batch_size, recipe.max_epoch)
                if journal.step % recipe.checkpoint_every == 0:
                    path = self._folder.checkpoint(f"step_{journal.step:06d}")
                    write_checkpoint(path, self._checkpoint, self._learner.arrays())
                    self._save_last()
                elif time.monotonic() > self._saved_at + _SAVE_SECONDS:
                    self._save_last()
            self._beat(True)
            yield loss

    def _rate(self) -> float:
        """It rises in a straight line, and falls as a cosine."""
        recipe = self._recipe
        journal = self.journal
        total = recipe.max_epoch * journal.images
        warm = (journal.seen + recipe.batch_size) / min(_WARM_SHARE * total, _MOST_WARM_STEPS * recipe.batch_size)
        falling = (1 + math.cos(math.pi * journal.seen / total)) / 2
        return recipe.learning_rate * min(warm, 1) * (_LAST_RATE + (1 - _LAST_RATE) * falling)

    def _validate(self) -> None:
        journal = self.journal
        best = self._folder.checkpoint("best")
        figures = self._scorer.score(self._learner, self._dataset.val)
        # The file is asked, since after a kill it may be ahead of the last checkpoint.
        is_best = not best.exists() or figures["AP"] >= read_checkpoint(best).journal.validations[-1]["AP"]
        if is_best:
            arrays = self._learner.arrays()
            noted = replace(journal, validations=[journal.position | figures])
            write_checkpoint(best, replace(self._checkpoint, journal=noted), arrays)
            outputs.export(self._folder, self._family, arrays, self._dataset.names)
        with defer_stop(), self._lock:
            journal.add_validation({key: figures[key] for key in ("AP", "AP50")})
            if journal.is_done(self._recipe.max_epoch):
                self._save_last()
        outputs.plot(self._folder, journal, self._recipe.max_epoch)
        loss = "".join(f"loss {point['loss']:.3f}, " for point in journal.losses[-1:])
        scores = f"AP {figures['AP']:.3f}, AP50 {figures['AP50']:.3f}" + ", the best so far" * is_best
        _LOG.info("epoch %d of %d: %s%s", journal.position["epoch"], self._recipe.max_epoch, loss, scores)

    def _finish(self) -> dict[str, Any]:
        best = self._folder.checkpoint("best")
        test = self._dataset.test
        if not best.exists():
            self._validate()
        arrays, _ = read_arrays(best)
        (figures,) = read_checkpoint(best).journal.validations
        # A kill may have come between the checkpoint and its export.
        outputs.export(self._folder, self._family, arrays, self._dataset.names)
        if not test:
            return {"best": figures, "test": None}
        self._learner = Trainer(self._family, arrays, {}, self._rung)
        return {"best": figures, "test": self._scorer.score(self._learner, test)}

    def _save_last(self) -> None:
        moments = {OPTIMISER + name: array for name, array in self._learner.optimiser_arrays().items()}
        write_checkpoint(self._folder.checkpoint("last"), self._checkpoint, self._learner.arrays() | moments)
        self._saved_at: float = time.monotonic()

    def _save_on_stop(self) -> None:
        # The main thread may be in the middle of a long step, which has changed nothing yet.
        with self._lock:
            if stop_requested() and self._save_on_stop in CLEANUP_CALLBACKS:
                try:
                    self._save_last()
                    _LOG.info("stopped after step %d; go on with --resume", self.journal.step)
                except (DetectorError, DivergedError) as error:
                    _LOG.error("stopped, and --resume goes on from the checkpoint before, since %s", error)
                CLEANUP_CALLBACKS.discard(self._save_on_stop)

    def _advice(self, error: DivergedError) -> DetectorError:
        what = f"{error} after step {self.journal.step}"
        rate = self._recipe.learning_rate
        if self._rung.is_mixed:
            return BackendError(f"{what} in mixed precision, which --precision fp32 avoids")
        if not self.journal.step:
            return DetectorError(f"{what}, so nothing has been learnt yet; start from other --weights")
        return DetectorError(f"{what}; lower --learning-rate from {rate:g} to {rate / 10:g}, and go on with --resume")
