"""A model's vocabulary and metadata, loaded without its weights."""

import ctypes
from array import array
from functools import cached_property
from pathlib import Path
from typing import Any

from turnchain.engines.local.native import llama, load_model
from turnchain.errors import ModelLoadError

_RECOMMENDED: dict[str, tuple[str, Any]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
    "repeat_last_n": ("penalty_last_n", int),
}


class Vocabulary:
    def __init__(self, path: Path) -> None:
        params = llama.llama_model_default_params()
        params.vocab_only = True
        self._model = load_model(self, path, params)
        self.handle = handle = llama.llama_model_get_vocab(self._model)
        if llama.llama_vocab_type(handle) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ModelLoadError(f"{path} has no vocabulary, so it is not a language model.")
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self.control: dict[str, int] = {}
        self.user_defined: dict[str, int] = {}
        for token in range(self.size):
            attributes = llama.llama_vocab_get_attr(handle, token)
            if attributes & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN):
                self.control[self.text(token)] = token
            elif attributes & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
                self.user_defined[self.text(token)] = token
        bos, eos = llama.llama_vocab_bos(handle), llama.llama_vocab_eos(handle)
        self.bos: int | None = bos if bos >= 0 else None
        self.eos: int | None = eos if eos >= 0 else None
        self.adds_bos: bool = llama.llama_vocab_get_add_bos(handle)

    def text(self, token: int | None) -> str:
        return "" if token is None else str(llama.llama_vocab_get_text(self.handle, token).decode(errors="replace"))

    def tokenize(self, text: str) -> array[int]:
        data = text.encode()
        # At worst each byte is a token; a space can turn into a three-byte sign, and one may be added.
        buffer = (ctypes.c_int32 * (3 * len(data) + 8))()
        count = llama.llama_tokenize(self.handle, data, len(data), buffer, len(buffer), False, True)
        return array("i", ctypes.string_at(buffer, 4 * count))

    def piece(self, token: int) -> bytes:
        """The bytes that `token` stands for, however many."""
        buffer = ctypes.create_string_buffer(32)
        if (size := llama.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ctypes.create_string_buffer(-size)
            size = llama.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, True)
        return buffer.raw[:size]

    @cached_property
    def endings(self) -> frozenset[int]:
        """The tokens that end a reply."""
        return frozenset(token for token in range(self.size) if llama.llama_vocab_is_eog(self.handle, token))

    @cached_property
    def suppressed(self) -> list[int]:
        """Tokens that the model's makers say must never be sampled."""
        tokens = llama.llama_vocab_get_suppress_tokens(self.handle, ctypes.byref(count := ctypes.c_int32()))
        return list(tokens[: count.value]) if count.value else []

    def metadata(self, key: str) -> str | None:
        if (size := llama.llama_model_meta_val_str(self._model, key.encode(), ctypes.create_string_buffer(1), 1)) < 0:
            return None
        buffer = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self._model, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    @property
    def trained_length(self) -> int | None:
        return int(self.metadata(f"{self.metadata('general.architecture')}.context_length") or 0) or None

    @property
    def original_length(self) -> int | None:
        """The length that the model was trained on before its window was extended."""
        return int(self.metadata(self.original_length_key) or 0) or self.trained_length

    @property
    def original_length_key(self) -> str:
        return f"{self.metadata('general.architecture')}.rope.scaling.original_context_length"

    @property
    def recommended_sampling(self) -> dict[str, Any]:
        found = {name: (self.metadata(f"general.sampling.{key}"), kind) for name, (key, kind) in _RECOMMENDED.items()}
        return {name: kind(text) for name, (text, kind) in found.items() if text and not text.startswith("-")}
