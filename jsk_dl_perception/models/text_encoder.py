"""The part of an open-vocabulary model that turns prompts into embeddings. It runs on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from jsk_dl_perception.errors import InputError
from jsk_dl_perception.graph.sessions import open_session
from jsk_dl_perception.models.prompts import Prompt, PromptLimits

#: The graph's inputs: [1, tokens, width], with the positions added, and [tokens, tokens] for the attention's logits.
TOKEN_EMBEDDINGS = "jsk_dl/token_embeddings"
ATTENTION_MASK = "jsk_dl/attention_mask"
Embeddings = NDArray[np.float32]
_MAX_REMEMBERED = 64
# Attention takes time and memory by the square of a run's tokens.
_PROMPTS_PER_RUN = 64
_SAMPLE_PROMPTS = 4


@dataclass(frozen=True)
class TextEncoder:
    """A graph from a sequence of tokens to their embeddings [tokens, embedding_size], which are unit vectors."""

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
    """Runs a text encoder, and remembers its recent results. While one thread encodes, others may look up.

    It remembers whole lists, so that no client's embeddings are rounded differently because of another's prompts.
    """

    def __init__(self, encoder: TextEncoder, threads: int) -> None:
        # Not the encoder itself, whose graph holds a second copy of the weights.
        self._session = open_session(encoder.graph, threads)
        self._token_embeddings = encoder.token_embeddings
        self._position_embeddings = encoder.position_embeddings
        self._embedding_size = encoder.embedding_size
        # The oldest comes first.
        self._remembered: dict[tuple[Prompt, ...], Embeddings] = {}

    def look_up(self, prompts: Sequence[Prompt]) -> Embeddings | None:
        """Return the prompts' embeddings if they are remembered."""
        return self._remembered.get(tuple(prompts))

    def encode(self, prompts: Sequence[Prompt]) -> Embeddings:
        """Return a row for each prompt, which for a blank one is zero. Raises InputError if one is not finite."""
        embeddings = self.look_up(prompts)
        if embeddings is not None:
            return embeddings
        embeddings = np.zeros((len(prompts), self._embedding_size), np.float32)
        rows = [row for row, prompt in enumerate(prompts) if prompt]
        for start in range(0, len(rows), _PROMPTS_PER_RUN):
            part = rows[start : start + _PROMPTS_PER_RUN]
            embeddings[part] = self._run([prompts[row] for row in part])
        if not np.isfinite(embeddings).all():
            raise InputError("the text encoder's output is not finite; check the model's weights")
        if len(self._remembered) == _MAX_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        self._remembered[tuple(prompts)] = embeddings
        return embeddings

    def _run(self, prompts: Sequence[Prompt]) -> Embeddings:
        """Encode the prompts as one sequence, in which each token sees only itself and those before it in its prompt.

        So nothing is padded, and the tokens with which several prompts start are computed once.
        """
        prefixes = list(dict.fromkeys(prefix for prompt in prompts for prefix in _prefixes(prompt)))
        index_of = {prefix: index for index, prefix in enumerate(prefixes)}
        mask = np.full((len(prefixes), len(prefixes)), -np.inf, np.float32)
        for row, prefix in zip(mask, prefixes, strict=True):
            row[[index_of[seen] for seen in _prefixes(prefix)]] = 0
        tokens = self._token_embeddings[[prefix[-1] for prefix in prefixes]]
        positions = self._position_embeddings[[len(prefix) - 1 for prefix in prefixes]]
        (embeddings,) = self._session.run({TOKEN_EMBEDDINGS: (tokens + positions)[None], ATTENTION_MASK: mask})
        # A prompt's embedding is that of its last token, which has seen all the others.
        return embeddings[[index_of[prompt] for prompt in prompts]]


def _prefixes(prompt: Prompt) -> list[Prompt]:
    return [prompt[:length] for length in range(1, len(prompt) + 1)]
