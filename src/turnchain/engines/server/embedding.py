"""Embeds texts on a llama-server."""

from collections.abc import Sequence

from turnchain.engines.protocol import Vector
from turnchain.engines.server.client import Client
from turnchain.engines.settings import ServerSettings
from turnchain.errors import ContextOverflowError, ServerError

_TEXTS_AT_ONCE = 64


class ServerEmbedding:
    def __init__(self, settings: ServerSettings) -> None:
        self._client = Client(settings)

    def embed(self, texts: Sequence[str]) -> list[Vector | None]:
        batches = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
        return [vector for batch in batches for vector in self._batch(batch)]

    def _batch(self, texts: Sequence[str]) -> list[Vector | None]:
        try:
            # The server refuses an empty text, and reads a space as one.
            answer = self._client.call("/v1/embeddings", {"input": [text or " " for text in texts]})
        except (ContextOverflowError, ServerError) as error:
            # It does not publish its limit, and refuses a whole request for one text that is over it.
            if isinstance(error, ServerError) and "too large to process" not in str(error):
                raise
            return [None] if len(texts) == 1 else [self._batch([text])[0] for text in texts]
        try:
            vectors = {entry["index"]: list(map(float, entry["embedding"])) for entry in answer["data"]}
            return [vectors[number] for number in range(len(texts))]
        except KeyError, TypeError, ValueError:
            raise ServerError("llama-server's answer does not hold one vector for each text.") from None

    def close(self) -> None:
        self._client.close(wait=False)
