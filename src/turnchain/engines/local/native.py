"""Starts llama.cpp, keeps its log, and loads model files once per process."""

import ctypes
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from turnchain.errors import ModelLoadError

T = TypeVar("T")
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
_loaded: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()
_loading = threading.RLock()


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


def shared(kind: Callable[..., T], path: Path, *options: Hashable) -> T:
    """`kind(path, *options)`, made once for as long as anything holds it and the file stays the same."""
    key = (kind, edition(path), options)
    with _loading:
        if (value := _loaded.get(key)) is None:
            value = _loaded[key] = kind(path, *options)
        return value


def free_with(owner: object, free: Callable[[Any], None], handle: Any) -> None:
    """Free `handle` when `owner` goes, but not at exit, when a thread may still be using it."""
    weakref.finalize(owner, free, handle).atexit = False


class _ReadingOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def reference_switch(context: Any) -> Callable[[bool], None]:
    """Turns a context's reference kernels on and off. They compute each token of a batch as they would a single one.

    The switch is public in ggml, but llama.cpp's C interface has no way to a context's backends, so this calls its C++
    getter. In a build that hides that, the switch does nothing, and the probe finds out which steps are exact anyway.
    """
    try:
        scheduler_of = llama.llama_cpp._lib._ZNK13llama_context9get_schedEv
        cpu: Any = load_shared_library("ggml-cpu", llama.llama_cpp._base_path)
        is_cpu, use_reference = cpu.ggml_backend_is_cpu, cpu.ggml_backend_cpu_set_use_ref
    except (AttributeError, OSError, RuntimeError):
        return lambda on: None
    scheduler_of.restype = ggml.ggml_backend_sched_get_backend.restype = _ADDRESS
    is_cpu.restype = ctypes.c_bool
    scheduler = _ADDRESS(scheduler_of(_ADDRESS(context)))
    # ggml requires the last backend to be the CPU.
    last = ggml.ggml_backend_sched_get_n_backends(scheduler) - 1
    backend = _ADDRESS(ggml.ggml_backend_sched_get_backend(scheduler, last))
    return (lambda on: use_reference(backend, ctypes.c_bool(on))) if is_cpu(backend) else lambda on: None


def has_tensor(path: Path, name: str) -> bool:
    ggml.gguf_init_from_file.restype, ggml.gguf_find_tensor.restype = ctypes.c_void_p, ctypes.c_int64
    if not (header := ggml.gguf_init_from_file(os.fsencode(path), _ReadingOptions(True, None))):
        return False
    try:
        return bool(ggml.gguf_find_tensor(ctypes.c_void_p(header), name.encode()) >= 0)
    finally:
        ggml.gguf_free(ctypes.c_void_p(header))


def load_model(owner: object, path: Path, params: Any) -> Any:
    _errors.clear()
    handle = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not handle:
        raise ModelLoadError(
            f"{path} is not a GGUF model that llama.cpp can load ({last_error()}). If it is damaged, download it again."
        )
    free_with(owner, llama.llama_model_free, handle)
    return handle
