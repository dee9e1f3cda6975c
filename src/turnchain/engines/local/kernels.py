"""Chooses the attention kernel and the KV cache's types, and records them so that a replay can use the same.

The choice follows from the build, the model and the settings. It is never timed, so every process makes the same one.
"""

import re
from dataclasses import replace
from typing import Any, get_args

from turnchain.engines.local.context import batch_size
from turnchain.engines.local.native import llama
from turnchain.engines.local.probe import works_in_lanes
from turnchain.engines.local.weights import Weights
from turnchain.engines.settings import FLOAT_TYPES, CacheType, LocalSettings

# Plain attention holds a score for each head, each token of a batch and each cell.
_MOST_SCORE_BYTES = 2 * 2**30
_FULL_CACHE = " swa_full=True"
_TYPES = "|".join(get_args(CacheType))
_RECORD = re.compile(rf" flash_attn=(True|False|None) type_k=({_TYPES}) type_v=({_TYPES})\b")


def with_kernels(settings: LocalSettings, weights: Weights, window: int) -> LocalSettings:
    """`settings` with `flash_attn`, `type_k` and `type_v` decided. `flash_attn` stays None for a GPU to decide."""
    given = replace(settings, type_k=settings.type_k or "f16", type_v=settings.type_v or "f16")
    if settings.flash_attn is not None or weights.on_gpu:
        return given
    if _suits_plain_attention(given, weights, window):
        # With keys in BF16, llama.cpp scores a batch with its matrix kernel, and with F16 a row at a time.
        plain = replace(given, flash_attn=False, type_k=settings.type_k or "bf16")
        if works_in_lanes(weights, plain):
            return plain
    return replace(given, flash_attn=True)


def _suits_plain_attention(settings: LocalSettings, weights: Weights, window: int) -> bool:
    """It was measured to be faster on x86, for text. A sliding window restores exactly only under flash attention."""
    is_measured = "AVX2 = 1" in llama.llama_print_system_info().decode() and not settings.mmproj_path
    score_bytes = 4 * weights.heads * batch_size(settings) * window
    return is_measured and weights.rewinds and settings.type_v in FLOAT_TYPES and score_bytes <= _MOST_SCORE_BYTES


def record(settings: LocalSettings) -> str:
    """For the end of a receipt's `runtime`."""
    text = f" flash_attn={settings.flash_attn} type_k={settings.type_k} type_v={settings.type_v}"
    return text + (_FULL_CACHE if settings.swa_full else "") + ("" if settings.exact else " exact=False")


def as_recorded(settings: LocalSettings, runtime: str, weights: Weights) -> LocalSettings:
    """`settings` for a replay. A `runtime` that names no kernels stands for llama.cpp's own defaults."""
    found = _RECORD.search(runtime)
    flash_attn, type_k, type_v = found.groups() if found else ("None", "f16", "f16")
    choices = {"True": True, "False": False, "None": None if weights.on_gpu else True}
    kernels: dict[str, Any] = {"flash_attn": choices[flash_attn], "type_k": type_k, "type_v": type_v}
    swa_full = (not found or _FULL_CACHE in runtime) if weights.sliding else settings.swa_full
    return replace(settings, exact=True, swa_full=swa_full, **kernels)
