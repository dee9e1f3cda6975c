"""LlamaCppEmbedding: turnchain's Embedder as a LlamaIndex embedding model."""

import asyncio
from pathlib import Path, PurePath
from typing import Any, Literal, TypedDict, Unpack

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.callbacks import CallbackManager
from pydantic import ConfigDict, Field, PrivateAttr

from turnchain.engines.progress import Reporting
from turnchain.engines.protocol import Vector
from turnchain.model.embedder import Embedder
from turnchain.model.rebuilt import Rebuilt
from turnchain.model.secret import Secret, revealed


class EmbeddingSettings(TypedDict, total=False):
    base_url: str | None
    query_prefix: str
    document_prefix: str
    overflow: Literal["average", "error"]
    n_ctx: int | None
    n_threads: int | None
    n_gpu_layers: int | None
    model: str | None
    api_key: str | None
    timeout: float | None
    progress: Reporting
    embed_batch_size: int
    model_name: str
    callback_manager: CallbackManager
    num_workers: int | None


class LlamaCppEmbedding(BaseEmbedding):
    """A llama.cpp embedding model for any index. It takes the arguments of `turnchain.Embedder`."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    model_path: str | Path | None = None
    base_url: str | None = None
    query_prefix: str = ""
    document_prefix: str = ""
    overflow: Literal["average", "error"] = "average"
    n_ctx: int | None = None
    n_threads: int | None = None
    n_gpu_layers: int | None = None
    model: str | None = None
    api_key: Secret | None = Field(default=None, exclude=True, repr=False)
    timeout: float | None = None
    progress: Reporting = Field(default=None, exclude=True, repr=False)
    embed_batch_size: int = Field(default=256, gt=0, le=2048)
    _core: Rebuilt[Embedder] = PrivateAttr()

    def __init__(self, model_path: str | Path | None = None, **settings: Unpack[EmbeddingSettings]) -> None:
        values: dict[str, Any] = dict(settings)
        values.pop("class_name", None)
        values.setdefault("model_name", values.get("model") or PurePath(model_path or "llama-server").name)
        super().__init__(**values, model_path=model_path)  # type: ignore[call-arg]
        self._core = Rebuilt(self._settings(), Embedder(**self._settings()))

    def _settings(self) -> dict[str, Any]:
        names = LlamaCppEmbedding.model_fields.keys() - BaseEmbedding.model_fields.keys()
        return {name: getattr(self, name) for name in names} | {"api_key": revealed(self.api_key)}

    @classmethod
    def class_name(cls) -> str:
        return "turnchain_llama_cpp_embedding"

    @property
    def core(self) -> Embedder:
        self._core = self._core.following(self._settings(), lambda: Embedder(**self._settings()))
        return self._core.model

    def _get_query_embedding(self, query: str) -> Vector:
        return self.core.embed_query(query)

    def _get_text_embedding(self, text: str) -> Vector:
        return self.core.embed_documents([text])[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[Vector]:
        return self.core.embed_documents(texts)

    async def _aget_query_embedding(self, query: str) -> Vector:
        return await asyncio.to_thread(self._get_query_embedding, query)

    async def _aget_text_embedding(self, text: str) -> Vector:
        return await asyncio.to_thread(self._get_text_embedding, text)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[Vector]:
        return await asyncio.to_thread(self._get_text_embeddings, texts)
