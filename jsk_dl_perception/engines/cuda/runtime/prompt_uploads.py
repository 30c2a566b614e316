"""The device memory from which an open-vocabulary model reads its frames' prompt embeddings."""

from typing import Any

from jsk_dl_perception.engines.base import DetectionParams
from jsk_dl_perception.engines.cuda.compiler.results import PromptsOnDevice
from jsk_dl_perception.engines.cuda.runtime.gpu import allocate, upload
from jsk_dl_perception.models.limits import MAX_PROMPTS
from jsk_dl_perception.models.text_encoder import TextEncoder


class PromptUploads:
    """Room for the embeddings of each frame of a batch, since the frames may be of clients with other prompts."""

    def __init__(self, encoder: TextEncoder, batch_size: int) -> None:
        self._sample = encoder.sample_embeddings()
        self._frame_bytes = MAX_PROMPTS * self._sample[0].nbytes
        self._memory = allocate(batch_size * self._frame_bytes)

    def upload(self, params: DetectionParams, frame_index: int, stream: Any) -> PromptsOnDevice:
        """Start to upload a frame's embeddings, and return where they will be."""
        embeddings = self._sample if params.prompt_embeddings is None else params.prompt_embeddings
        address = self._memory.ptr + frame_index * self._frame_bytes
        upload(address, embeddings, stream)
        return PromptsOnDevice(address, len(embeddings))
