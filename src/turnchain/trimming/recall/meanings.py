"""Search by meaning."""

from collections.abc import Sequence
from typing import Any

from turnchain.errors import needs_extra

with needs_extra("local"):
    import numpy as np


class MeaningIndex:
    """Texts are numbered from 0, in the order they are added. `embedder` is ours, LangChain's or LlamaIndex's."""

    def __init__(self, embedder: Any) -> None:
        self.embedder, self.count = embedder, 0
        self._is_llamaindex = hasattr(embedder, "get_query_embedding")
        self._vectors = np.empty((0, 0), np.float32)

    def add(self, texts: Sequence[str]) -> None:
        if not texts:
            return
        embed = self.embedder.get_text_embedding_batch if self._is_llamaindex else self.embedder.embed_documents
        added = np.asarray(embed(list(texts)), np.float32)
        added /= np.maximum(np.linalg.norm(added, axis=1, keepdims=True), 1e-12)
        end = self.count + len(added)
        if end > len(self._vectors):
            # Spare rows, so that a turn does not copy all those before it.
            self._vectors = np.resize(self._vectors, (end + end // 2, added.shape[1]))
        self._vectors[self.count : end], self.count = added, end

    def keep_first(self, count: int) -> None:
        self.count = min(self.count, count)

    def search(self, question: str, before: int, most: int) -> dict[int, float]:
        """The best matches among the first `before` texts, each scored by its lead over the best that is left out."""
        embed = self.embedder.get_query_embedding if self._is_llamaindex else self.embedder.embed_query
        likeness = self._vectors[:before] @ np.asarray(embed(question), np.float32)
        best = np.argsort(-likeness, kind="stable")[: most + 1]
        floor = likeness[best[-1]] if len(best) > 1 else 0
        return {int(number): float(likeness[number] - floor) for number in best if likeness[number] > floor}
