"""Settings for each engine, checked when they are made."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from turnchain.engines.progress import Reporting
from turnchain.errors import SettingError

GIB = 2**30
_INT32 = 2**31 - 1
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
FLOAT_TYPES = frozenset({"f32", "f16", "bf16"})


@dataclass(frozen=True)
class Range:
    low: float
    high: float = _INT32
    whole: bool = False

    def check(self, name: str, value: Any) -> None:
        is_number = isinstance(value, int if self.whole else int | float) and not isinstance(value, bool)
        if not (is_number and self.low <= value <= self.high):
            limits = f"of at least {self.low}" if self.high in (_INT32, math.inf) else f"from {self.low} to {self.high}"
            raise SettingError(f"{name} must be a {'whole ' * self.whole}number {limits}, not {value!r}.")


def _number(default: Any, low: float, high: float = _INT32, *, whole: bool = False) -> Any:
    return field(default=default, metadata={"range": Range(low, high, whole)})


def _check_numbers(settings: Any) -> None:
    for item in fields(settings):
        value = getattr(settings, item.name)
        if "range" in item.metadata and not (value is None and item.default is None):
            item.metadata["range"].check(item.name, value)


def _check_switches(settings: Any, *names: str) -> None:
    """Makes 0 and 1 into False and True, and refuses such values as "off", which would count as on."""
    for name in names:
        if (value := getattr(settings, name)) not in (None, False, True):
            raise SettingError(f"{name} must be True or False, not {value!r}.")
        object.__setattr__(settings, name, None if value is None else bool(value))


@dataclass(frozen=True, kw_only=True)
class LocalSettings:
    model_path: str | os.PathLike[str]
    n_ctx: int | None = _number(None, 1, 2**24, whole=True)
    chat_template: str | None = field(default=None, repr=False)
    mmproj_path: str | os.PathLike[str] | None = None
    lora_path: str | os.PathLike[str] | None = None
    n_threads: int | None = _number(None, 1, 512, whole=True)
    n_gpu_layers: int | None = _number(None, -1, whole=True)
    main_gpu: int = _number(0, 0, whole=True)
    tensor_split: Sequence[float] | None = None
    split_mode: Literal["none", "layer", "row"] = "layer"
    flash_attn: bool | None = None
    type_k: CacheType | None = None
    type_v: CacheType | None = None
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
    exact: bool = True
    swa_full: bool = False
    verbose: bool = False
    progress: Reporting = field(default=None, compare=False)

    def __post_init__(self) -> None:
        _check_numbers(self)
        _check_switches(
            self, "exact", "flash_attn", "swa_full", "verbose", "prepare", "speculate", "use_mmap", "use_mlock"
        )
        if not callable(self.progress):
            _check_switches(self, "progress")
        if self.split_mode not in ("none", "layer", "row"):
            raise SettingError(f'split_mode must be "none", "layer" or "row", not {self.split_mode!r}.')
        for name, value in (("type_k", self.type_k), ("type_v", self.type_v)):
            if value not in (None, *get_args(CacheType)):
                raise SettingError(f"{name} must be one of {', '.join(get_args(CacheType))}, not {value!r}.")
        if self.flash_attn is False and self.type_v not in (None, *FLOAT_TYPES):
            raise SettingError(f"type_v={self.type_v!r} needs flash attention. Remove flash_attn=False.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    base_url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    n_ctx: int | None = _number(None, 1, whole=True)
    timeout: float = _number(300, 0.001)
    max_retries: int = _number(2, 0, 100, whole=True)
    parallel: int = _number(16, 1, whole=True)
    steer_slots: bool = True
    verbose: bool = False

    def __post_init__(self) -> None:
        _check_numbers(self)
        _check_switches(self, "steer_slots", "verbose")
        if not _is_address(str(self.base_url)):
            raise SettingError("base_url must look like http://host:port, with any secret given as api_key instead.")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable() and " " not in self.api_key):
            raise SettingError("api_key must be printable ASCII with no spaces or line breaks.")


def _is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        # Reading the port checks it.
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_whole and text.isprintable() and not {"@", "?", " "} & set(text)
