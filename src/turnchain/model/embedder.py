"""Embedder: a llama.cpp embedding model, in this process or behind a llama-server."""

import math
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self

from turnchain.engines.files import check_exists
from turnchain.engines.progress import Reporting
from turnchain.engines.protocol import EmbeddingEngine, Vector
from turnchain.engines.settings import LocalSettings, ServerSettings
from turnchain.errors import LimitError, ModelClosedError, SettingError, needs_extra
from turnchain.messages.message import check_text

MAX_TEXT = 2**20


class Embedder:
    """Turns texts into vectors of length 1, pooled as the model's file says. Any number of threads may share one.

    Give `model_path` (a GGUF file) or `base_url` (a llama-server started with --embeddings). Some models were trained
    with a prefix on each query or document, such as "query: " and "passage: ". A text that is longer than the model's
    window is embedded in parts, whose vectors are averaged; with `overflow="error"` it raises LimitError.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        *,
        base_url: str | None = None,
        query_prefix: str = "",
        document_prefix: str = "",
        overflow: Literal["average", "error"] = "average",
        n_ctx: int | None = None,
        n_threads: int | None = None,
        n_gpu_layers: int | None = None,
        progress: Reporting = None,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        local: dict[str, Any] = {"model_path": model_path, "n_ctx": n_ctx, "n_threads": n_threads}
        local |= {"n_gpu_layers": n_gpu_layers, "progress": progress}
        remote: dict[str, Any] = {"base_url": base_url, "model": model, "api_key": api_key, "timeout": timeout}
        local, remote = ({name: value for name, value in some.items() if value is not None} for some in (local, remote))
        if (model_path is None) == (base_url is None):
            raise SettingError("Give either model_path (a GGUF file) or base_url (a llama-server).")
        if local and remote:
            raise SettingError(f"{min(local)} is for a model in this process, and {min(remote)} for a server.")
        if overflow not in ("average", "error"):
            raise SettingError(f'overflow must be "average" or "error", not {overflow!r}.')
        check_text(query_prefix, "query_prefix")
        check_text(document_prefix, "document_prefix")
        self._settings = LocalSettings(**local) if local else ServerSettings(**remote)
        if model_path is not None:
            check_exists(model_path)
        self._query_prefix, self._document_prefix, self._overflow = query_prefix, document_prefix, overflow
        self._given: dict[str, Any] = {**local, **remote, "overflow": overflow}
        self._given |= {"query_prefix": query_prefix, "document_prefix": document_prefix}
        self._engine: EmbeddingEngine | None = None
        self._lock, self._closed = threading.Lock(), False

    def embed_documents(self, texts: Iterable[str]) -> list[Vector]:
        """One vector for each text, in order."""
        if isinstance(texts, str):
            raise SettingError("embed_documents takes a list of texts. For one question, use embed_query.")
        return self._embed(list(texts), self._document_prefix)

    def embed_query(self, text: str) -> Vector:
        """The vector of a question."""
        return self._embed([text], self._query_prefix)[0]

    def _embed(self, texts: list[str], prefix: str) -> list[Vector]:
        for number, text in enumerate(texts):
            check_text(text, f"Text {number}")
            if len(text) > MAX_TEXT:
                raise LimitError(f"Text {number} has more than {MAX_TEXT:,} characters. Split it into passages.")
        return self._whole(texts, prefix) if texts else []

    def _whole(self, texts: Sequence[str], prefix: str) -> list[Vector]:
        vectors = self._opened().embed([prefix + text for text in texts])
        too_long = [number for number, vector in enumerate(vectors) if vector is None]
        if too_long and (self._overflow == "error" or min(len(texts[number]) for number in too_long) < 2):
            raise LimitError(f"Text {too_long[0]} is longer than the embedding model's window. Split it into passages.")
        halves = [half for number in too_long for half in _halves(texts[number])]
        parts = iter(self._whole(halves, prefix) if halves else ())
        return [_mean(next(parts), next(parts)) if vector is None else vector for vector in vectors]

    def _opened(self) -> EmbeddingEngine:
        with self._lock:
            if self._closed:
                raise ModelClosedError("The embedder is closed. Make a new one.")
            if self._engine is None:
                self._engine = _open(self._settings)
                weakref.finalize(self, self._engine.close).atexit = False
            return self._engine

    def close(self) -> None:
        """Free the model. Later calls fail with ModelClosedError."""
        with self._lock:
            engine, self._engine, self._closed = self._engine, None, True
        if engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def to_dict(self) -> dict[str, Any]:
        """The arguments that make it again, less any `api_key` and `progress`."""
        given = {name: value for name, value in self._given.items() if name not in ("api_key", "progress")}
        return given | ({"model_path": os.fspath(given["model_path"])} if "model_path" in given else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Embedder, **self._given), ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Embedder({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items() if value)})"


def _halves(text: str) -> tuple[str, str]:
    """Split between words, if that is possible near the middle."""
    middle = len(text) // 2
    space = text.find(" ", middle, middle + len(text) // 8)
    at = middle if space < 0 else space
    return text[:at], text[at:]


def _mean(first: Vector, second: Vector) -> Vector:
    total = [a + b for a, b in zip(first, second, strict=True)]
    length = math.hypot(*total) or 1
    return [number / length for number in total]


def _open(settings: LocalSettings | ServerSettings) -> EmbeddingEngine:
    if isinstance(settings, ServerSettings):
        from turnchain.engines.server.embedding import ServerEmbedding

        return ServerEmbedding(settings)
    with needs_extra("local"):
        from turnchain.engines.local.embedding import LocalEmbedding
    return LocalEmbedding(settings)
