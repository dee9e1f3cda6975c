"""Reads a GGUF file's header without loading the model."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turnchain.engines.local.native import ggml

# From gguf.h.
_WHOLE_NUMBERS, _ARRAY = (4, 5), 9
ggml.gguf_init_from_file.restype = ggml.gguf_get_arr_data.restype = ctypes.c_void_p
ggml.gguf_find_tensor.restype = ggml.gguf_find_key.restype = ctypes.c_int64
ggml.gguf_get_arr_n.restype = ctypes.c_size_t


class _ReadingOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


@contextmanager
def _opened(path: Path) -> Iterator[ctypes.c_void_p]:
    """Null if the file cannot be read, which loading it will report."""
    header = ctypes.c_void_p(ggml.gguf_init_from_file(os.fsencode(path), _ReadingOptions(True, None)))
    try:
        yield header
    finally:
        ggml.gguf_free(header)


def has_tensor(path: Path, name: str) -> bool:
    with _opened(path) as header:
        return bool(header) and ggml.gguf_find_tensor(header, name.encode()) >= 0


def number_list(path: Path, key: str) -> list[int]:
    """A list of 32-bit numbers, which llama.cpp's own metadata functions leave out. Empty if `key` is not one."""
    with _opened(path) as header:
        index = ctypes.c_int64(ggml.gguf_find_key(header, key.encode()) if header else -1)
        if index.value < 0 or ggml.gguf_get_kv_type(header, index) != _ARRAY:
            return []
        if ggml.gguf_get_arr_type(header, index) not in _WHOLE_NUMBERS or not (n := ggml.gguf_get_arr_n(header, index)):
            return []
        return list((ctypes.c_int32 * n).from_address(ggml.gguf_get_arr_data(header, index)))
