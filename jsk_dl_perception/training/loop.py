"""The training loop: a run's steps, learning rate, validations and checkpoints."""

import logging
import math
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from jsk_dl_perception.errors import BackendError, DetectorError, InputError
from jsk_dl_perception.signals import CLEANUP_CALLBACKS, defer_stop, stop_requested
from jsk_dl_perception.training.architectures.factory import StartingPoint, restore_architecture
from jsk_dl_perception.training.backend import TORCH_CPU, TorchBackend
from jsk_dl_perception.training.checkpoints import (
    Arrays,
    BestValidation,
    Checkpoint,
    History,
    Scores,
    Validation,
    mean_ap,
    read_arrays,
    read_checkpoint,
    write_checkpoint,
)
from jsk_dl_perception.training.config import TrainingConfig
from jsk_dl_perception.training.data.batches import Batch, BatchSampler, count_loaders, stream_batches
from jsk_dl_perception.training.data.dataset import Dataset
from jsk_dl_perception.training.data.examples import metrics_note
from jsk_dl_perception.training.outputs import export_model, plot_progress
from jsk_dl_perception.training.run_folder import RESULT_FORMAT_VERSION, RunFolder, TrainingResult
from jsk_dl_perception.training.trainer import DivergedError, Trainer
from jsk_dl_perception.training.validation import Heartbeat, Validator

_LOG = logging.getLogger(__name__)
_WARMUP_SHARE = 0.1
_MAX_WARMUP_STEPS = 500
# The learning rate at the end, as a share of its peak.
_FINAL_RATE_SHARE = 0.01
# A run with fewer steps gets a warning.
_FEW_STEPS = 300
# The most work that a kill can lose.
_SAVE_SECONDS = 60.0


class TrainingLoop:
    """A run on one back end. Once it has been constructed, the folder has a checkpoint to resume from.

    Without a `start`, it resumes the folder's run. Raises InputError for weights that do not fit the model, and if a
    resumed run's data has changed.
    """

    def __init__(
        self,
        config: TrainingConfig,
        folder: RunFolder,
        dataset: Dataset,
        backend: TorchBackend,
        *,
        start: StartingPoint | None,
        heartbeat: Heartbeat,
    ) -> None:
        self._max_epoch = config.epochs(len(dataset.train))
        # A checkpoint has the number, whatever default a later release has.
        self._config = config = replace(config, max_epoch=self._max_epoch)
        self._folder = folder
        self._dataset = dataset
        self._backend = backend
        self._is_resumed = start is None
        self._heartbeat = heartbeat
        fingerprint = dataset.fingerprint()
        if start is None:
            last = self._read_last_checkpoint(fingerprint)
            weights, optimiser_state = read_arrays(folder.last_checkpoint)
            self._architecture = restore_architecture(config, last, weights)
            self.history = last.history
        else:
            self._architecture, weights = start.create(dataset, backend.device)
            optimiser_state = {}
            self.history = History(len(dataset.train))
        # It shares the history, and so is always up to date.
        self._checkpoint = Checkpoint(config, dataset.class_names, self._architecture.cfg, fingerprint, self.history)
        self._trainer = Trainer(self._architecture, weights, backend, optimiser_state)
        self._validator = Validator(config, dataset.class_names, heartbeat)
        # Held while the weights or the history change, since on a stop another thread may save them.
        self._state_lock = threading.Lock()
        self._saved_at = time.monotonic()
        self._save_last()

    def run(self) -> TrainingResult:
        """Train to the end, export the best model, and return the result.

        Raises DetectorError if the training diverges, or BackendError if mixed precision may be the cause.
        """
        self._log_start()
        CLEANUP_CALLBACKS.add(self._save_on_stop)
        try:
            with closing(self._batches()) as batches:
                # The loaders start meanwhile.
                if not self.history.is_done(self._max_epoch):
                    self._trainer.capture_cuda_graphs(self._config.batch_size)
                self._train(batches)
            CLEANUP_CALLBACKS.discard(self._save_on_stop)
            return self._finish()
        except DivergedError as error:
            raise self._explain_divergence(error) from None
        finally:
            self._validator.close()

    def _read_last_checkpoint(self, fingerprint: str) -> Checkpoint:
        path = self._folder.last_checkpoint
        checkpoint = read_checkpoint(path)
        if checkpoint.dataset_fingerprint != fingerprint:
            raise InputError(
                "the images, the labels or their split have changed since the run began, so it cannot be resumed; "
                f"start a new one with --weights {path}"
            )
        return checkpoint

    def _log_start(self) -> None:
        if self._is_resumed:
            _LOG.info("training on %s, from step %d", self._backend.name, self.history.step)
            return
        _LOG.info("training on %s", self._backend.name)
        steps = math.ceil(self._max_epoch * self.history.images / self._config.batch_size)
        _LOG.info("%d epochs, in %d steps of %d images", self._max_epoch, steps, self._config.batch_size)
        if 0 < steps < _FEW_STEPS:
            _LOG.warning("the run has only %d steps; if the model is poor, raise --max-epoch to give it 1000", steps)

    def _batches(self) -> Generator[Batch, None, None]:
        config = self._config
        sampler = BatchSampler(
            examples=self._dataset.train,
            augmentation=self._architecture.augmentation,
            sizes=self._architecture.sizes,
            seed=config.seed,
            batch_size=config.batch_size,
            total_images=self._max_epoch * self.history.images,
            mask_stride=self._architecture.mask_stride,
        )
        # On the CPU a step takes far longer than its batch, and needs every core.
        loader_count = 0 if self._backend == TORCH_CPU else min(config.threads, count_loaders(sampler))
        return stream_batches(sampler, self.history.seen, loader_count)

    def _train(self, batches: Iterator[Batch]) -> None:
        history = self.history
        max_epoch = self._max_epoch
        columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
        task = bar.add_task("", total=max_epoch * history.images, completed=history.seen)
        # A stop in the middle of a long step would leave the terminal without its cursor.
        CLEANUP_CALLBACKS.add(bar.live.stop)
        while not history.is_done(max_epoch) or history.is_validation_due(max_epoch):
            bar.start()
            try:
                while not history.is_validation_due(max_epoch):
                    loss = self._step(next(batches))
                    description = f"epoch {history.epoch:.1f} of {max_epoch}, loss {loss:.2f}"
                    bar.update(task, completed=history.seen, description=description)
            finally:
                bar.live.stop()
            self._validate()

    def _step(self, batch: Batch) -> float:
        """Take one step, write the checkpoints that are due, and return the loss."""
        config = self._config
        history = self.history
        loss = self._trainer.compute_gradients(batch)
        with defer_stop(), self._state_lock:
            self._trainer.apply_gradients(self._learning_rate())
            history.add_step(loss, config.batch_size, self._max_epoch)
            if history.step % config.checkpoint_every == 0:
                self._save_step()
            elif time.monotonic() > self._saved_at + _SAVE_SECONDS:
                self._save_last()
        self._heartbeat(True)
        return loss

    def _learning_rate(self) -> float:
        """Return the next step's rate: a linear warm-up times a cosine decay."""
        config = self._config
        seen = self.history.seen
        total = self._max_epoch * self.history.images
        warmup_images = min(_WARMUP_SHARE * total, _MAX_WARMUP_STEPS * config.batch_size)
        warmup = min((seen + config.batch_size) / warmup_images, 1)
        cosine = (1 + math.cos(math.pi * seen / total)) / 2
        return config.learning_rate * warmup * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * cosine)

    def _validate(self) -> None:
        """Score the weights on the validation set, and keep them if they are the best so far."""
        history = self.history
        max_epoch = self._max_epoch
        scores = self._validator.score(self._trainer, self._dataset.val)
        # The file is asked, since after a kill it may be ahead of the last checkpoint.
        is_best = not self._folder.best_checkpoint.exists() or mean_ap(scores) >= mean_ap(self._read_best_validation())
        if is_best:
            self._save_best(scores)
        with defer_stop(), self._state_lock:
            history.add_validation(scores)
            if history.is_done(max_epoch):
                self._save_last()
        note = metrics_note(self._dataset.val)
        plot_progress(self._folder, history, max_epoch, note)
        summary = f"AP {scores['AP']:.3f}, AP50 {scores['AP50']:.3f}"
        if masks := scores.get("masks"):
            summary += f", mask AP {masks['AP']:.3f}"
        if note:
            summary += " (agreement with a model's labels)"
        if history.losses:
            summary = f"loss {history.losses[-1]['loss']:.3f}, {summary}"
        if is_best:
            summary += ", the best so far"
        _LOG.info("epoch %d of %d: %s", history.epoch, max_epoch, summary)

    def _finish(self) -> TrainingResult:
        dataset = self._dataset
        if not self._folder.best_checkpoint.exists():
            self._validate()
        weights, _ = read_arrays(self._folder.best_checkpoint)
        # A kill may have come between the checkpoint and its export.
        export_model(self._folder, self._architecture, weights, dataset.class_names)
        return TrainingResult(
            format_version=RESULT_FORMAT_VERSION,
            model=str(self._folder.model(".yaml")),
            names=dataset.class_names,
            images={"train": len(dataset.train), "val": len(dataset.val), "test": len(dataset.test)},
            problems=dataset.warnings + dataset.problems,
            metrics_notes={"val": metrics_note(dataset.val), "test": metrics_note(dataset.test)},
            rung=self._backend.name,
            steps=self.history.step,
            best=self._read_best_validation(),
            test=self._test(weights) if dataset.test else None,
            losses=self.history.losses,
            validations=self.history.validations,
        )

    def _test(self, weights: Arrays) -> Scores:
        return self._validator.score(Trainer(self._architecture, weights, self._backend), self._dataset.test)

    def _read_best_validation(self) -> BestValidation:
        return cast(BestValidation, read_checkpoint(self._folder.best_checkpoint).history.validations[-1])

    def _save_best(self, scores: Scores) -> None:
        weights = self._trainer.model_weights()
        validation = BestValidation(step=self.history.step, epoch=self.history.epoch, **scores)
        history = replace(self.history, validations=[cast(Validation, validation)])
        write_checkpoint(self._folder.best_checkpoint, replace(self._checkpoint, history=history), weights)
        export_model(self._folder, self._architecture, weights, self._dataset.class_names)

    def _save_step(self) -> None:
        step = self.history.step
        write_checkpoint(self._folder.step_checkpoint(step), self._checkpoint, self._trainer.model_weights())
        self._save_last()
        if self._config.keep_checkpoints is not None:
            self._folder.prune_step_checkpoints(self._config.keep_checkpoints, step)

    def _save_last(self) -> None:
        trainer = self._trainer
        write_checkpoint(self._folder.last_checkpoint, self._checkpoint, trainer.weights(), trainer.optimiser_state())
        self._saved_at = time.monotonic()

    def _save_on_stop(self) -> None:
        # The main thread may be in the middle of a long step, which has changed nothing yet.
        with self._state_lock:
            if stop_requested() and self._save_on_stop in CLEANUP_CALLBACKS:
                try:
                    self._save_last()
                    _LOG.info("stopped after step %d; go on with --resume", self.history.step)
                except (DetectorError, DivergedError) as error:
                    _LOG.error("stopped, and --resume goes on from the checkpoint before, since %s", error)
                CLEANUP_CALLBACKS.discard(self._save_on_stop)

    def _explain_divergence(self, error: DivergedError) -> DetectorError:
        """Return the error to raise, which names the remedy."""
        what = f"{error} after step {self.history.step}"
        rate = self._config.learning_rate
        if self._backend.mixed_precision:
            return BackendError(f"{what} in mixed precision, which --precision fp32 avoids")
        if not self.history.step:
            return DetectorError(f"{what}, so nothing has been learnt yet; start from other --weights")
        return DetectorError(f"{what}; lower --learning-rate from {rate:g} to {rate / 10:g}, and go on with --resume")
