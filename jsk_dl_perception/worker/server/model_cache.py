"""The worker's models. Each is loaded once, on a thread of its own, and freed when its last user has released it."""

import ctypes
import gc
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from jsk_dl_perception.doctor.gather import MODEL_SECONDS, SELF_TEST_SECONDS
from jsk_dl_perception.doctor.self_test import CheckedEngine, GuardedRunner
from jsk_dl_perception.engines.backends import Backend, EngineSpec, device_index
from jsk_dl_perception.engines.base import BackendInfo, Engine
from jsk_dl_perception.errors import BackendError, DetectorError, one_line
from jsk_dl_perception.images.preprocess import Canvas
from jsk_dl_perception.models.loading import aspect_matching_canvas, crop_model
from jsk_dl_perception.models.model import Model
from jsk_dl_perception.models.prompts import Prompt
from jsk_dl_perception.models.text_encoder import Embeddings, PromptEncoder
from jsk_dl_perception.worker.faults import Blocklist, Heartbeat, shorten_task
from jsk_dl_perception.worker.messages import LoadRequest, ModelInfo
from jsk_dl_perception.worker.model_copy import ModelCopy
from jsk_dl_perception.worker.server.compiled_models import Compiled, SupervisorStore, in_memory_file
from jsk_dl_perception.worker.server.model_reader import ModelReader

# After a fault, a model's batches are prepared one size at a time, each when nothing has had to load for this long.
_BATCH_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class LoadedModel:
    """A model that has run a frame."""

    engine: Engine
    runner: GuardedRunner
    info: ModelInfo
    #: What its faults are counted under.
    task: str
    copy: ModelCopy | None
    #: Of an open-vocabulary model.
    prompt_encoder: PromptEncoder | None = None


@dataclass(frozen=True)
class Progress:
    """How far a load has come."""

    text: str


#: A load gives any number of `Progress` events, and then the model or an error.
LoadEvent = Progress | LoadedModel | DetectorError
#: A user of a model is known by the function that gets its events.
Listener = Callable[[LoadEvent], None]
EmbeddingsListener = Callable[[Embeddings | DetectorError], None]


@dataclass
class _CacheEntry:
    listeners: list[Listener] = field(default_factory=list)
    model: LoadedModel | None = None
    #: A client's copy of the files, which is held here for the load.
    copy: ModelCopy | None = None


class ModelCache:
    """Shares models between sessions. It belongs to the serving thread, and leaves all slow work to a `_Loader`.

    The serving thread must call `deliver_event` whenever the file descriptor `event_pipe` can be read.
    """

    def __init__(self, device: str, heartbeat: Heartbeat, store: socket.socket, blocklist: Blocklist) -> None:
        self.event_pipe, self._event_pipe_writer = os.pipe()
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._entries: dict[LoadRequest, _CacheEntry] = {}
        self._reader = ModelReader()
        self._loader = _Loader(device, heartbeat, blocklist, self._reader, SupervisorStore(store), self._post_event)

    def acquire(self, request: LoadRequest, listener: Listener, copy: ModelCopy | None = None) -> None:
        """Start to use a model. The listener gets it at once if it is loaded, or else the events of its load."""
        copy = copy and self._reader.offer(request, copy)
        if request not in self._entries:
            self._entries[request] = _CacheEntry(copy=copy)
            self._loader.load_later(request)
        entry = self._entries[request]
        entry.listeners.append(listener)
        if entry.model:
            listener(entry.model)

    def release(self, request: LoadRequest, listener: Listener) -> None:
        """End a use of a model, or the wait for it."""
        entry = self._entries.get(request)
        if entry and listener in entry.listeners:
            entry.listeners.remove(listener)
            self._free_if_unused(request)

    def encode_prompts(self, model: LoadedModel, prompts: Sequence[Prompt], listener: EmbeddingsListener) -> None:
        """Give the listener the prompts' embeddings: at once if they are remembered, or else once they are encoded."""
        assert model.prompt_encoder
        embeddings = model.prompt_encoder.look_up(prompts)
        if embeddings is None:
            self._loader.encode_later(model.prompt_encoder, prompts, lambda done: self._post(partial(listener, done)))
        else:
            listener(embeddings)

    def deliver_event(self) -> None:
        """Pass on the next outcome of the loading thread's work."""
        os.read(self.event_pipe, 1)
        self._events.get()()

    def _deliver_load_event(self, request: LoadRequest, only_reference: list[LoadEvent]) -> None:
        event = only_reference.pop()
        listeners = list(self._entries[request].listeners)
        if isinstance(event, LoadedModel):
            self._entries[request].model = event
            self._entries[request].copy = None
        elif isinstance(event, DetectorError):
            del self._entries[request]
        for listener in listeners:
            listener(event)
        # This thread must not hold the last reference to a model.
        del event
        self._free_if_unused(request)

    def _post_event(self, request: LoadRequest, event: LoadEvent) -> None:
        self._post(partial(self._deliver_load_event, request, [event]))

    def _post(self, delivery: Callable[[], None]) -> None:
        """Have the serving thread make a call. The loading thread calls it."""
        self._events.put(delivery)
        os.write(self._event_pipe_writer, b".")

    def _free_if_unused(self, request: LoadRequest) -> None:
        entry = self._entries.get(request)
        if entry and entry.model and not entry.listeners:
            del self._entries[request]
            last_reference = [entry.model]
            entry.model = None
            self._loader.free_later(request, last_reference)


class _Loader:
    """The loading thread. It starts the engines, loads and frees models, and encodes prompts, one after the other."""

    def __init__(
        self,
        device: str,
        heartbeat: Heartbeat,
        blocklist: Blocklist,
        reader: ModelReader,
        store: SupervisorStore,
        post_event: Callable[[LoadRequest, LoadEvent], None],
    ) -> None:
        self._device = device
        self._heartbeat = heartbeat
        self._blocklist = blocklist
        self._reader = reader
        self._store = store
        self._post_event = post_event
        self._engines: dict[EngineSpec, CheckedEngine] = {}
        # The models that serve frames, but not yet in batches of every size.
        self._unfinished: dict[LoadRequest, LoadedModel] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="loader", daemon=True).start()

    def load_later(self, request: LoadRequest) -> None:
        """Queue the load of a model."""
        self._jobs.put(partial(self._load, request))

    def free_later(self, request: LoadRequest, models: list[LoadedModel]) -> None:
        """Queue the emptying of a list. The loading thread owns the cuDNN handle, so the models must end there."""
        self._jobs.put(partial(self._free, request, models))

    def encode_later(self, encoder: PromptEncoder, prompts: Sequence[Prompt], on_done: EmbeddingsListener) -> None:
        """Queue the encoding of prompts, so that no other client's frames wait for it."""
        self._jobs.put(partial(self._encode, encoder, prompts, on_done))

    def _encode(self, encoder: PromptEncoder, prompts: Sequence[Prompt], on_done: EmbeddingsListener) -> None:
        self._heartbeat.begin("encoding prompts", MODEL_SECONDS)
        try:
            on_done(encoder.encode(prompts))
        except Exception as error:
            on_done(DetectorError(f"label_names could not be encoded: {one_line(error)}"))

    def _run(self) -> None:
        while True:
            self._heartbeat.idle()
            self._next_job()()

    def _next_job(self) -> Callable[[], None]:
        try:
            return self._jobs.get(timeout=_BATCH_PAUSE_SECONDS if self._unfinished else None)
        except queue.Empty:
            return self._add_batch_size

    def _add_batch_size(self) -> None:
        request, model = next(iter(self._unfinished.items()))
        self._heartbeat.begin(model.task, MODEL_SECONDS)
        if not model.runner.add_batch_size():
            del self._unfinished[request]

    def _free(self, request: LoadRequest, models: list[LoadedModel]) -> None:
        self._heartbeat.begin("", SELF_TEST_SECONDS)
        self._store.report_freed(request)
        self._unfinished.pop(request, None)
        models.clear()
        self._release_memory()

    def _release_memory(self) -> None:
        gc.collect()
        for checked in self._engines.values():
            checked.engine.release_memory()
        # glibc would keep what a load has freed, scattered among what it has not.
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def _load(self, request: LoadRequest) -> None:
        outcome: LoadedModel | DetectorError
        try:
            outcome = self._build(request)
        except DetectorError as error:
            # Its traceback would keep a half-built model's memory.
            outcome = error.with_traceback(None)
            error.__context__ = None
        except Exception as error:
            weights = request.descriptor.weights
            outcome = DetectorError(f"{weights} could not be loaded: {type(error).__name__}: {error}")
        self._post_event(request, outcome)
        # Give back what only the load itself has needed.
        self._heartbeat.begin("", SELF_TEST_SECONDS)
        self._release_memory()

    def _build(self, request: LoadRequest) -> LoadedModel:
        self._post_event(request, Progress(f"starting and checking {self._device}"))
        checked = self._engine_for(request.backend)
        backend = checked.test_backend(request.backend)
        task = shorten_task(f"running {request.descriptor.weights} on {backend.name}")
        self._begin_task(task, MODEL_SECONDS, caused_by_machine=False)

        # A client that has outlived a worker brings its copy of the files. Without one they must be read anyway.
        copy = self._reader.copy_for(request)
        compiled = self._store.take(request) if copy and not backend.is_last_resort else None
        has_run_before = compiled is not None
        if compiled is None:
            compiled, copy = self._compile(request, checked, backend)
        with compiled.file or nullcontext():
            runner = checked.prepare(compiled.model, backend, request.cpu_threads, defer_batches=has_run_before)
            self._store.report_loaded(request, compiled)
        info = _model_info(compiled.model, compiled.canvas, runner.backend)
        text_encoder = compiled.model.text_encoder
        prompt_encoder = PromptEncoder(text_encoder, request.cpu_threads) if text_encoder else None
        loaded = LoadedModel(checked.engine, runner, info, task, copy, prompt_encoder)
        if has_run_before:
            self._unfinished[request] = loaded
        return loaded

    def _compile(
        self, request: LoadRequest, checked: CheckedEngine, backend: Backend
    ) -> tuple[Compiled, ModelCopy | None]:
        """Read and compile a model. Return it, and the copy of its files."""
        self._post_event(request, Progress("reading the model"))
        model, copy = self._reader.read(request)
        if request.crop:
            model = crop_model(model, request.crop)
        canvas = aspect_matching_canvas(model) if request.match_aspect and not request.crop else model.canvas

        self._post_event(request, Progress(backend.engine.preparing_message))
        if backend.is_last_resort:
            return Compiled(model, canvas), copy
        return in_memory_file(Compiled(checked.compile(model, backend), canvas)), copy

    def _engine_for(self, backend: Backend) -> CheckedEngine:
        if backend.device(self._device) != self._device:
            raise DetectorError(f"the {self._device} worker does not run {backend.name}")
        if backend.engine not in self._engines:
            self._engines[backend.engine] = CheckedEngine(backend.engine, device_index(self._device), self._begin_task)
        return self._engines[backend.engine]

    def _begin_task(self, task: str, limit_seconds: float, caused_by_machine: bool = True) -> None:
        """Tell the watchdog of a task. Raises BackendError if it is blocked for having brought earlier workers down."""
        block = self._blocklist.get(task)
        if block and time.monotonic() < block.until:
            raise BackendError(block.reason, caused_by_machine=caused_by_machine)
        self._heartbeat.begin(task, limit_seconds)


def _model_info(model: Model, canvas: Canvas, backend: BackendInfo) -> ModelInfo:
    assert model.provenance
    return ModelInfo(
        # A canvas that follows the frame's aspect ratio needs a cropped model for each other size, on any engine.
        backend=replace(backend, only_size=canvas.size) if canvas.step else backend,
        canvas=canvas,
        class_count=model.class_count,
        nms_thresh=model.nms_thresh,
        names=model.names,
        box_limit=model.box_limit,
        head=model.provenance.head,
        caution=model.provenance.caution,
        extras=model.extras,
        keypoint_names=model.keypoint_names,
        has_masks=model.has_masks,
        thresholds=model.thresholds,
        prompt_limits=model.text_encoder.limits if model.text_encoder else None,
    )
