"""Fits the default window and the default number of GPU layers to the machine's memory.

The order and the margin are those of llama.cpp's --fit: the window shrinks to 4,096 tokens first, and then layers move
to the CPU. That code is not in the C library, so the sizes here are estimated from the file's header.
"""

import ctypes
import logging
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from llama_cpp._ctypes_extensions import load_shared_library

from turnchain.engines.files import shards
from turnchain.engines.local.header import number_list
from turnchain.engines.local.native import ggml, llama, shared
from turnchain.engines.local.vocabulary import Vocabulary
from turnchain.engines.settings import GIB, LocalSettings
from turnchain.errors import GpuWarning

_log = logging.getLogger("turnchain")
DEFAULT_WINDOW, _LEAST_WINDOW, _WINDOW_UNIT = 8192, 4096, 256
ALL_LAYERS = -1
# Left free on each device, for scratch memory and for other programs.
MARGIN = GIB
# From ggml-backend.h.
_GPU, _INTEGRATED_GPU = 1, 2


@dataclass(frozen=True)
class Needs:
    """In bytes. The cache is counted at 16 bits and with no sliding window, so it errs on the large side."""

    weights: int
    cache_per_token: int
    layers: int


def window_for(needs: Needs, room: int, longest: int) -> int:
    tokens = (room - needs.weights) // max(needs.cache_per_token, 1) // _WINDOW_UNIT * _WINDOW_UNIT
    return min(max(tokens, _LEAST_WINDOW), longest)


def layers_for(needs: Needs, room: int, window: int) -> int:
    """llama.cpp counts the output as one more layer, and moves it first."""
    whole = needs.weights + needs.cache_per_token * window
    return ALL_LAYERS if whole <= room else max(room * (needs.layers + 1) // whole, 0)


class Sizes:
    """Measured once while a file is in use, since a second Model shares the weights and must not count them again."""

    def __init__(self, path: Path) -> None:
        self.needs, self.free_on_gpus = _needs(path), free_on_gpus()
        # As in llama.cpp, all of main memory counts, so that the window is the same in every run.
        self.main_memory: int = psutil.virtual_memory().total

    def fitted(self, settings: LocalSettings, trained_length: int | None, projector_bytes: int) -> tuple[int, int]:
        """The window and the GPU layers. A value that was given stays as it is."""
        gpus = self.free_on_gpus
        if settings.split_mode == "none":
            gpus = gpus[settings.main_gpu : settings.main_gpu + 1]
        uses_gpu = bool(gpus) and settings.n_gpu_layers != 0
        devices = gpus if uses_gpu else [self.main_memory]
        room = sum(free - MARGIN for free in devices) - projector_bytes
        longest = min(trained_length or DEFAULT_WINDOW, DEFAULT_WINDOW)
        window, layers = settings.n_ctx or window_for(self.needs, room, longest), settings.n_gpu_layers
        if window < longest and not settings.n_ctx:
            _log.warning("Memory is short, so the window is %d tokens. n_ctx= sets another.", window)
        if layers is None:
            layers = layers_for(self.needs, room, window) if uses_gpu else ALL_LAYERS
            if layers != ALL_LAYERS:
                _log.warning(
                    "Only %d of %d layers fit the GPU. The rest run on the CPU.", layers, self.needs.layers + 1
                )
        return window, layers


def _needs(path: Path) -> Needs:
    vocabulary = shared(Vocabulary, path)
    architecture = vocabulary.metadata("general.architecture")

    def per_layer(key: str) -> list[int]:
        """A value is given once for all layers, or as a list."""
        text = vocabulary.metadata(f"{architecture}.{key}")
        return [int(text)] * layers if text else number_list(path, f"{architecture}.{key}")

    def single(key: str) -> int:
        return int(vocabulary.metadata(f"{architecture}.{key}") or 0)

    layers = single("block_count")
    heads = per_layer("attention.head_count")
    usual_length = single("embedding_length") // max([*heads, 1])
    key_length, value_length = (single(f"attention.{part}_length") or usual_length for part in ("key", "value"))
    cache_per_token = 2 * (key_length + value_length) * sum(per_layer("attention.head_count_kv") or heads)
    return Needs(sum(shard.stat().st_size for shard in shards(path) if shard.exists()), cache_per_token, layers)


def free_on_gpus() -> list[int]:
    """The free bytes of each GPU. Like llama.cpp, this uses integrated ones only where there is no other."""
    registry: Any = load_shared_library("ggml", llama.llama_cpp._base_path)
    registry.ggml_backend_dev_get.restype = ctypes.c_void_p
    found: dict[int, list[int]] = {_GPU: [], _INTEGRATED_GPU: []}
    for index in range(registry.ggml_backend_dev_count()):
        device = ctypes.c_void_p(registry.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if (kind := ggml.ggml_backend_dev_type(device)) in found:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found[kind].append(free.value)
    return found[_GPU] or found[_INTEGRATED_GPU]


def check_gpu(settings: LocalSettings) -> None:
    if (settings.n_gpu_layers or settings.tensor_split) and not llama.llama_supports_gpu_offload():
        _warn_of_no_gpu()


@cache
def _warn_of_no_gpu() -> None:
    warnings.warn(
        "A GPU was asked for, but this llama-cpp-python finds none, so the model runs on the CPU. For NVIDIA, run: "
        f'CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-deps --no-cache-dir '
        f"llama-cpp-python=={llama.__version__} (on a Mac, -DGGML_METAL=on).",
        GpuWarning,
        stacklevel=2,
    )
