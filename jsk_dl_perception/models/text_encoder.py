"""The part of an open-vocabulary model that turns prompts into embeddings. It runs on the CPU, once for each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import onnx
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.limits import MAX_PROMPTS
from jsk_dl_perception.models.prompts import Prompt, PromptLimits

#: The graph's inputs: [prompts, length, width], with the positions added, and [length, length] for the attention.
TOKEN_EMBEDDINGS = "jsk_dl/token_embeddings"
CAUSAL_MASK = "jsk_dl/causal_mask"
Embeddings = NDArray[np.float32]
_MAX_REMEMBERED = 8 * MAX_PROMPTS
_SAMPLE_PROMPTS = 4


@dataclass(frozen=True)
class TextEncoder:
    """A graph from prompts of one length to their embeddings [prompts, embedding_size], which are unit vectors."""

    graph: onnx.ModelProto
    #: A row for each token id, and for each position. They are not in the graph, whose session would copy them.
    token_embeddings: Embeddings
    position_embeddings: Embeddings
    embedding_size: int

    @property
    def limits(self) -> PromptLimits:
        """What it can take."""
        return PromptLimits(length=len(self.position_embeddings), vocabulary_size=len(self.token_embeddings))

    def sample_embeddings(self) -> Embeddings:
        """Return embeddings that stand for no words, with which a model is tried out."""
        vectors = np.random.default_rng(0).standard_normal((_SAMPLE_PROMPTS, self.embedding_size), np.float32)
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


class PromptEncoder:
    """Runs a text encoder, and remembers its recent embeddings. While one thread encodes, others may look up."""

    def __init__(self, encoder: TextEncoder, threads: int) -> None:
        # Not the encoder itself, whose graph holds a second copy of the weights.
        self._session = open_session(encoder.graph, threads)
        self._token_embeddings = encoder.token_embeddings
        self._position_embeddings = encoder.position_embeddings
        self._embedding_size = encoder.embedding_size
        # The oldest comes first.
        self._remembered: dict[Prompt, Embeddings] = {}

    def look_up(self, prompts: Sequence[Prompt]) -> Embeddings | None:
        """Return the prompts' embeddings, or None unless all are remembered."""
        try:
            return np.array([self._remembered[prompt] for prompt in prompts])
        except KeyError:
            return None

    def encode(self, prompts: Sequence[Prompt]) -> Embeddings:
        """Return the prompts' embeddings. Raises InputError if they are not finite."""
        new = sorted({prompt for prompt in prompts if prompt not in self._remembered}, key=len)
        # Those of one length need no padding, which would be most of the work.
        for _, group in groupby(new, key=len):
            batch = list(group)
            self._remembered.update(zip(batch, self._run(batch), strict=True))
        embeddings = np.array([self._remembered[prompt] for prompt in prompts])
        for oldest in list(islice(self._remembered, max(len(self._remembered) - _MAX_REMEMBERED, 0))):
            del self._remembered[oldest]
        return embeddings

    def _run(self, batch: Sequence[Prompt]) -> Embeddings:
        length = len(batch[0])
        if not length:
            return np.zeros((len(batch), self._embedding_size), np.float32)
        inputs = {
            TOKEN_EMBEDDINGS: self._token_embeddings[np.array(batch)] + self._position_embeddings[:length],
            CAUSAL_MASK: np.triu(np.full((length, length), -np.inf, np.float32), k=1),
        }
        (embeddings,) = self._session.run(inputs)
        if not np.isfinite(embeddings).all():
            raise InputError("the text encoder's output is not finite; check the model's weights")
        return embeddings
