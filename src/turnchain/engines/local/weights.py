"""A model's weights, shared by every engine that loads the same file in the same way."""

import ctypes
import hashlib
import os
from pathlib import Path
from typing import Any

import xxhash

from turnchain.engines.files import locate, shards
from turnchain.engines.local.native import last_error, llama, load_model, shared
from turnchain.engines.progress import Reporting
from turnchain.engines.settings import LocalSettings
from turnchain.errors import ModelLoadError

Overrides = tuple[tuple[str, int], ...]
"""Whole numbers that stand in for some of the file's metadata."""


class Weights:
    def __init__(
        self,
        path: Path,
        gpu: tuple[int, int, str, tuple[float, ...]],
        mmap: bool,
        mlock: bool,
        overrides: Overrides,
        *,
        reporting: Reporting,
    ) -> None:
        params = llama.llama_model_default_params()
        params.n_gpu_layers, params.main_gpu, split_mode, shares = gpu
        params.split_mode = getattr(llama, f"LLAMA_SPLIT_MODE_{split_mode.upper()}")
        self._shares = (ctypes.c_float * max(llama.llama_max_devices(), len(shares)))(*shares)
        if shares:
            params.tensor_split = self._shares
        if mlock or not mmap:
            params.load_mode = llama.LLAMA_LOAD_MODE_MMAP * mmap + llama.LLAMA_LOAD_MODE_MLOCK * mlock
        # An empty entry ends the list.
        self._overrides = (llama.llama_model_kv_override * (len(overrides) + 1))()
        for entry, (key, value) in zip(self._overrides, overrides, strict=False):
            entry.tag, entry.key, entry.value.val_i64 = llama.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode(), value
        params.kv_overrides = self._overrides
        self.handle = handle = load_model(self, path, params, reporting)
        if llama.llama_model_has_encoder(handle) or llama.llama_model_is_diffusion(handle):
            raise ModelLoadError(f"{path} is an encoder or diffusion model; turnchain runs decoder-only chat models.")
        self.on_gpu: bool = llama.llama_supports_gpu_offload()
        self.recurrent: bool = llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        self.sliding_window: int = llama.llama_model_n_swa(handle)
        self.sliding = self.sliding_window > 0
        # Whether a saved state can be cut back to any earlier position.
        self.rewinds = not (self.recurrent or self.sliding)
        self.heads: int = llama.llama_model_n_head(handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(handle))
        self._adapters: dict[Path, Any] = {}

    @classmethod
    def load(cls, path: Path, settings: LocalSettings, overrides: Overrides = ()) -> Weights:
        layers = -1 if settings.n_gpu_layers is None else settings.n_gpu_layers
        gpu = (layers, settings.main_gpu, settings.split_mode, tuple(settings.tensor_split or ()))
        return shared(cls, path, gpu, settings.use_mmap, settings.use_mlock, overrides, reporting=settings.progress)

    def adapter(self, lora_path: str | os.PathLike[str]) -> Any:
        """A LoRA adapter, which llama.cpp frees with the model."""
        path = locate(lora_path)
        if path not in self._adapters:
            if not (adapter := llama.llama_adapter_lora_init(self.handle, os.fsencode(path))):
                raise ModelLoadError(f"{path} is not a LoRA adapter for this model ({last_error()}).")
            self._adapters[path] = adapter
        return self._adapters[path]


class Fingerprint:
    """A hash of a file's whole content. XXH3 reads gigabytes a second, where SHA-256 would delay the first reply."""

    def __init__(self, path: Path) -> None:
        state = xxhash.xxh3_128()
        for shard in shards(path):
            with shard.open("rb") as file:
                hashlib.file_digest(file, lambda: state)
        self.text = f"xxh3:{state.hexdigest()}"
