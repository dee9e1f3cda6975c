"""Starts llama.cpp, keeps its log, and loads model files once per process."""

import atexit
import ctypes
import logging
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import closing
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from turnchain.engines.files import shards
from turnchain.engines.progress import Reporting, Tracker
from turnchain.errors import ModelLoadError

llama: Any = llama_cpp
"""The bindings. Their annotations describe ctypes objects where plain Python values pass."""
ggml: Any = load_shared_library("ggml-base", llama.llama_cpp._base_path)
"""Reads tensors, which the bindings do not."""
_TEXT, _ADDRESS = ctypes.c_char_p, ctypes.c_void_p
for _name, _result in (("op_desc", _TEXT), ("get_name", _TEXT), ("get_data", _ADDRESS), ("nbytes", ctypes.c_size_t)):
    _function = getattr(ggml, f"ggml_{_name}")
    _function.argtypes, _function.restype = [_ADDRESS], _result

_log = logging.getLogger("turnchain.llama_cpp")
_errors: deque[str] = deque(maxlen=3)
_loaded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_loading = threading.RLock()
_to_free: list[weakref.finalize[Any, Any]] = []
_OUT_OF_MEMORY = re.compile(r"(unable to|failed to|cannot) allocate|out of memory|bad_alloc", re.IGNORECASE)


def _on_log(level: int, text: bytes, _: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == 4:  # GGML_LOG_LEVEL_ERROR
        _errors.append(line)
    _log.debug("%s", line)


on_log = llama.llama_log_callback(_on_log)
llama.llama_log_set(on_log, None)
llama.llama_backend_init()


def last_error() -> str:
    reason = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return reason


def edition(path: Path) -> Hashable:
    """Changes when the file at `path` is replaced or written to."""
    try:
        status = path.stat()
    except OSError as error:
        raise ModelLoadError(f"{path} can no longer be read: {error}.") from error
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns


def shared[T](kind: Callable[..., T], path: Path, *options: Hashable, **incidental: Any) -> T:
    """`kind(path, *options)`, made once for as long as anything holds it and the file stays the same.

    `incidental` is passed on too, and makes no difference to the value.
    """
    key = (kind, edition(path), options)
    with _loading:
        if (value := _loaded.get(key)) is None:
            value = _loaded[key] = kind(path, *options, **incidental)
        return value


def free_with(owner: object, free: Callable[[Any], None], handle: Any, *, at_exit: bool = True) -> None:
    """Free `handle` when `owner` goes and, with `at_exit`, when the process ends at the latest."""
    finalizer = weakref.finalize(owner, free, handle)
    # Python's own exit hook might run while an engine's thread is still working.
    finalizer.atexit = False
    if at_exit:
        with _loading:
            _to_free[:] = [*(other for other in _to_free if other.alive), finalizer]


@atexit.register
def _free_all() -> None:
    """Metal aborts the process if a buffer outlives it. Exit hooks run last to first, so the engines have stopped."""
    _loaded.clear()
    for finalizer in reversed(_to_free):
        if details := finalizer.detach():
            owner, free, arguments, _ = details
            free(*arguments)
            # A daemon thread that goes on then gets an error from llama.cpp, and not a crash.
            owner.handle = None


def reference_switch(context: Any) -> Callable[[bool], None]:
    """Turns a context's reference kernels on and off. They compute each token of a batch as they would a single one.

    The switch is public in ggml, but llama.cpp's C interface has no way to a context's backends, so this calls its C++
    getter. In a build that hides that, the switch does nothing, and the probe finds out which steps are exact anyway.
    """
    try:
        scheduler_of = llama.llama_cpp._lib._ZNK13llama_context9get_schedEv
        cpu: Any = load_shared_library("ggml-cpu", llama.llama_cpp._base_path)
        is_cpu, use_reference = cpu.ggml_backend_is_cpu, cpu.ggml_backend_cpu_set_use_ref
    except AttributeError, OSError, RuntimeError:
        return lambda on: None
    scheduler_of.restype = ggml.ggml_backend_sched_get_backend.restype = _ADDRESS
    is_cpu.restype = ctypes.c_bool
    scheduler = _ADDRESS(scheduler_of(_ADDRESS(context)))
    # ggml requires the last backend to be the CPU.
    last = ggml.ggml_backend_sched_get_n_backends(scheduler) - 1
    backend = _ADDRESS(ggml.ggml_backend_sched_get_backend(scheduler, last))
    return (lambda on: use_reference(backend, ctypes.c_bool(on))) if is_cpu(backend) else lambda on: None


def load_model(owner: object, path: Path, params: Any, reporting: Reporting = False) -> Any:
    size = sum(shard.stat().st_size for shard in shards(path) if shard.exists())
    _errors.clear()
    with closing(Tracker(reporting, "load", path.name, size)) as tracker:

        def on_progress(share: float, _: Any) -> bool:
            tracker.reach(round(share * size))
            return True

        params.progress_callback = llama.llama_progress_callback(on_progress)
        handle = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not handle:
        raise ModelLoadError(_why_not_loaded(path, size, last_error()))
    # A vocabulary holds no buffer, and any thread may be counting with it at exit.
    free_with(owner, llama.llama_model_free, handle, at_exit=not params.vocab_only)
    return handle


def _why_not_loaded(path: Path, size: int, reason: str) -> str:
    if _OUT_OF_MEMORY.search(reason):
        return (
            f"Out of memory while loading {path}, which takes {size / 2**30:.1f} GiB ({reason}). Take a smaller model "
            "or quantization or, on a GPU, lower n_gpu_layers."
        )
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        return f"{path} is a kind of model that llama-cpp-python {llama.__version__} does not know ({reason})."
    return f"{path} is not a GGUF model that llama.cpp can load ({reason}). If it is damaged, download it again."
