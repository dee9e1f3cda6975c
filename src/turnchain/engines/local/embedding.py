"""Embeds texts in this process, several short ones to a batch."""

import atexit
import ctypes
import threading
import weakref
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from turnchain.engines.files import locate
from turnchain.engines.local.context import thread_count
from turnchain.engines.local.memory import check_gpu
from turnchain.engines.local.native import last_error, llama, load_model
from turnchain.engines.protocol import Vector
from turnchain.engines.settings import LocalSettings
from turnchain.errors import EngineError, ModelClosedError, ModelLoadError

# A text must fit one batch, whose memory grows with the square of its length.
_DEFAULT_WINDOW = 2048
# Attention looks at a whole batch, so on a CPU a large one wastes its time on pairs of tokens from different texts.
_PACKED_ON_CPU = 128
_MOST_TEXTS = 32
_open: weakref.WeakSet[LocalEmbedding] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Contexts must go before their weights, which are freed next."""
    for embedding in list(_open):
        embedding.close()


class LocalEmbedding:
    def __init__(self, settings: LocalSettings) -> None:
        check_gpu(settings)
        path, loading = locate(settings.model_path, settings.progress), llama.llama_model_default_params()
        if settings.n_gpu_layers is not None:
            loading.n_gpu_layers = settings.n_gpu_layers
        model = load_model(self, path, loading, settings.progress)
        self._vocabulary = llama.llama_model_get_vocab(model)
        self._width: int = llama.llama_model_n_embd_out(model)
        self._window: int = min(settings.n_ctx or _DEFAULT_WINDOW, llama.llama_model_n_ctx_train(model))
        on_gpu = loading.n_gpu_layers and llama.llama_supports_gpu_offload()
        self._packed = self._window if on_gpu else min(_PACKED_ON_CPU, self._window)
        params = llama.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self._window
        params.n_seq_max = _MOST_TEXTS
        params.n_threads = params.n_threads_batch = thread_count(settings)
        params.embeddings = params.kv_unified = params.no_perf = True
        self._context = llama.llama_init_from_model(model, params)
        if not self._context:
            raise ModelLoadError(f"{path} cannot be set up for embedding ({last_error()}).")
        self._batch, self._lock = llama.llama_batch_ext_init(self._context), threading.Lock()
        _open.add(self)
        if llama.llama_pooling_type(self._context) in (llama.LLAMA_POOLING_TYPE_NONE, llama.LLAMA_POOLING_TYPE_RANK):
            self.close()
            raise ModelLoadError(f"{path} is not an embedding model: its file names no way to pool a text's tokens.")

    def embed(self, texts: Sequence[str]) -> list[Vector | None]:
        vectors: list[Vector | None] = [None] * len(texts)
        for pack in self._packs(texts):
            with self._lock:
                for number, vector in zip(pack, self._evaluate(list(pack.values())), strict=True):
                    vectors[number] = vector
        return vectors

    def _packs(self, texts: Sequence[str]) -> Iterator[dict[int, array[int]]]:
        """The tokens of those texts that fit the window, by their number."""
        pack: dict[int, array[int]] = {}
        for number, tokens in enumerate(map(self._tokens, texts)):
            if len(tokens) > self._window:
                continue
            if len(pack) == _MOST_TEXTS or (pack and sum(map(len, pack.values())) + len(tokens) > self._packed):
                yield pack
                pack = {}
            pack[number] = tokens
        if pack:
            yield pack

    def _tokens(self, text: str) -> array[int]:
        """With the model's own start and end tokens. Markup in the text stays text."""
        data = (text or " ").encode()
        buffer = (ctypes.c_int32 * (3 * len(data) + 8))()
        with self._lock:
            self._check_open()
            count = llama.llama_tokenize(self._vocabulary, data, len(data), buffer, len(buffer), True, False)
        return array("i", ctypes.string_at(buffer, 4 * count))

    def _evaluate(self, texts: list[array[int]]) -> list[Vector]:
        context, batch, position = self._context, self._batch, ctypes.c_int32()
        self._check_open()
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        llama.llama_batch_ext_clear(batch)
        for sequence, tokens in enumerate(texts):
            for position.value, token in enumerate(tokens):
                row = llama.llama_batch_ext_add_token(batch, sequence, token)
                llama.llama_batch_ext_set_pos(batch, row, position)
                llama.llama_batch_ext_set_output_embd(batch, row, True)
        if code := llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise EngineError(f"llama.cpp could not embed the texts (code {code}: {last_error()}).")
        pooled = (llama.llama_get_embeddings_seq(context, sequence) for sequence in range(len(texts)))
        vectors = np.array([np.ctypeslib.as_array(pointer, (self._width,)) for pointer in pooled])
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return list(vectors.tolist())

    def _check_open(self) -> None:
        if not self._context:
            raise ModelClosedError("The embedder was closed during this request.")

    def close(self) -> None:
        with self._lock:
            if self._context:
                llama.llama_batch_ext_free(self._batch)
                llama.llama_free(self._context)
            self._context = None
