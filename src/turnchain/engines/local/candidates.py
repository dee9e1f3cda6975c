"""Tokens with their logits, in the layout that llama.cpp's samplers work on."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnchain.engines.local.native import llama

_ENTRY = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates:
    """The tokens from `first` on, one for each of `logits`."""

    def __init__(self, logits: NDArray[np.float32], first: int = 0) -> None:
        self._entries = entries = np.zeros(len(logits), _ENTRY)
        entries["id"], entries["logit"] = np.arange(first, first + len(logits), dtype=np.int32), logits
        data = entries.ctypes.data_as(ctypes.POINTER(llama.llama_token_data))
        self._array = llama.llama_token_data_array(data=data, size=len(entries), selected=-1, sorted=False)

    def apply(self, sampler: Any) -> None:
        llama.llama_sampler_apply(sampler, ctypes.byref(self._array))

    @property
    def logits(self) -> NDArray[np.float32]:
        return self._entries["logit"]

    @property
    def selected(self) -> int:
        return int(self._array.data[self._array.selected].id)
