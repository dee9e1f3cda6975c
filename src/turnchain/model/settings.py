"""The keywords of Model, as editors and type checkers see them. `engines/settings.py` has their defaults and limits."""

import os
from collections.abc import Sequence
from typing import Literal

from turnchain.engines.progress import Reporting
from turnchain.engines.settings import CacheType
from turnchain.model.options import Defaults


class Settings(Defaults, total=False):
    """None means the default."""

    n_ctx: int | None
    """The window, in tokens. By default the trained length, at most 8,192, and less where memory is short."""
    parallel: int | None
    """How many requests run together."""
    verbose: bool | None
    """Print llama.cpp's log, and a line for each reply, to standard error."""

    # In this process.
    chat_template: str | None
    """Jinja source, in place of the file's own."""
    mmproj_path: str | os.PathLike[str] | None
    """A vision model's projector. It is found by itself for a repository or a folder."""
    lora_path: str | os.PathLike[str] | None
    """A LoRA adapter."""
    n_threads: int | None
    """By default the physical cores that the process may use."""
    n_gpu_layers: int | None
    """By default as many as fit. -1 is all, and 0 keeps the weights off the GPU."""
    main_gpu: int | None
    """The GPU to use, with split_mode="none"."""
    tensor_split: Sequence[float] | None
    """Each GPU's share of the model."""
    split_mode: Literal["none", "layer", "row"] | None
    """How the model is divided among GPUs."""
    exact: bool | None
    """False is faster, and its replies may not replay."""
    flash_attn: bool | None
    """The attention kernel. By default it is chosen for the machine and the model."""
    type_k: CacheType | None
    """The type of the cache's keys."""
    type_v: CacheType | None
    """The type of the cache's values."""
    swa_full: bool | None
    """Give a sliding-window model a full-size cache, which takes more memory and is re-read less."""
    use_mmap: bool | None
    """Map the file into memory instead of reading it."""
    use_mlock: bool | None
    """Keep the weights from being swapped out."""
    rope_freq_base: float | None
    """By default the model's own."""
    rope_freq_scale: float | None
    """By default the model's own."""
    cache_bytes: int | None
    """Memory for the cached states of idle conversations."""
    cache_dir: str | os.PathLike[str] | None
    """Keeps those states on disk too, so that a restart resumes warm."""
    cache_dir_bytes: int | None
    """The most that `cache_dir` may hold."""
    prepare: bool | None
    """Read ahead in the pauses between turns."""
    speculate: bool | None
    """Guess ahead while a reply repeats earlier text."""
    progress: Reporting
    """A function that is told of downloads, loading and long prompts. By default a bar, which False turns off."""

    # On a llama-server.
    model: str | None
    """Which model a server in router mode is to use."""
    api_key: str | None
    """The server's key."""
    timeout: float | None
    """Seconds to wait for a count, or between two events of a stream."""
    max_retries: int | None
    """How often a request is sent again when the server is unavailable."""
    steer_slots: bool | None
    """False leaves the choice of a slot to the server."""
