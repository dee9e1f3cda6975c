"""Settings for sampling and for each engine, checked when they are made."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from turnchain.errors import SettingError

GIB = 2**30
LLAMA_CPP_SAMPLING = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# llama.cpp reads the seed above this one as "choose at random".
MAX_SEED = 2**32 - 2
_INT32 = 2**31 - 1


def _number(default: Any, low: float, high: float = _INT32, *, whole: bool = False) -> Any:
    return field(default=default, metadata={"range": (low, high, whole)})


def _check_numbers(settings: Any) -> None:
    for item in fields(settings):
        value = getattr(settings, item.name)
        if "range" in item.metadata and not (value is None and item.default is None):
            low, high, whole = item.metadata["range"]
            if (
                isinstance(value, bool)
                or not isinstance(value, int if whole else int | float)
                or not low <= value <= high
            ):
                kind = "a whole number" if whole else "a number"
                limits = f"of at least {low}" if high >= _INT32 and item.name != "seed" else f"from {low} to {high}"
                raise SettingError(f"{item.name} must be {kind} {limits}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """None means the model's own recommendation, or else llama.cpp's default."""

    max_tokens: int | None = _number(None, 1, whole=True)
    temperature: float | None = _number(None, 0)
    top_k: int | None = _number(None, -1, whole=True)
    top_p: float | None = _number(None, 0, 1)
    min_p: float | None = _number(None, 0, 1)
    repeat_penalty: float | None = _number(None, 0.01)
    repeat_last_n: int | None = _number(None, 0, 2**20, whole=True)
    presence_penalty: float | None = _number(None, -100, 100)
    frequency_penalty: float | None = _number(None, -100, 100)
    seed: int | None = _number(None, 0, MAX_SEED, whole=True)
    stop: Sequence[str] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = _number(None, 0, 100, whole=True)
    """How many of the likeliest tokens to report beside each one that is written. None reports nothing."""

    def __post_init__(self) -> None:
        _check_numbers(self)
        stop = [self.stop] if isinstance(self.stop, str) else list(self.stop)
        if not all(text and isinstance(text, str) for text in stop):
            raise SettingError(f"stop must be non-empty strings, not {self.stop!r}.")
        try:
            # Clamped so that a ban written as -inf still fits a JSON receipt.
            bias = {int(token): max(min(float(by), 1e9), -1e9) for token, by in self.logit_bias.items()}
            if any(token < 0 or math.isnan(by) for token, by in bias.items()):
                raise ValueError
        except (AttributeError, TypeError, ValueError):
            raise SettingError("logit_bias must map token ids to numbers.") from None
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "logit_bias", bias)


@dataclass(frozen=True, kw_only=True)
class LocalSettings:
    model_path: str | os.PathLike[str]
    n_ctx: int | None = _number(None, 1, 2**24, whole=True)
    chat_template: str | None = field(default=None, repr=False)
    mmproj_path: str | os.PathLike[str] | None = None
    lora_path: str | os.PathLike[str] | None = None
    n_threads: int | None = _number(None, 1, 512, whole=True)
    n_gpu_layers: int = _number(-1, -1, whole=True)
    main_gpu: int = _number(0, 0, whole=True)
    tensor_split: Sequence[float] | None = None
    split_mode: Literal["none", "layer", "row"] = "layer"
    flash_attn: bool | None = None
    use_mmap: bool = True
    use_mlock: bool = False
    rope_freq_base: float = _number(0, 0, math.inf)
    rope_freq_scale: float = _number(0, 0)
    parallel: int = _number(16, 1, 64, whole=True)
    cache_bytes: int = _number(GIB, 0, math.inf, whole=True)
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_bytes: int = _number(8 * GIB, 0, math.inf, whole=True)
    prepare: bool = True
    speculate: bool = True

    def __post_init__(self) -> None:
        _check_numbers(self)
        if self.split_mode not in ("none", "layer", "row"):
            raise SettingError(f'split_mode must be "none", "layer" or "row", not {self.split_mode!r}.')


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    base_url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    n_ctx: int | None = _number(None, 1, whole=True)
    timeout: float = _number(300, 0.001)
    max_retries: int = _number(2, 0, 100, whole=True)
    parallel: int = _number(16, 1, whole=True)

    def __post_init__(self) -> None:
        _check_numbers(self)
        scheme, _, rest = str(self.base_url).partition("://")
        if scheme not in ("http", "https") or not rest or "@" in rest or "?" in rest:
            raise SettingError("base_url must look like http://host:port, with any secret given as api_key instead.")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable() and " " not in self.api_key):
            raise SettingError("api_key must be printable ASCII with no spaces or line breaks.")
