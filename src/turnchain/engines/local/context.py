"""One llama.cpp context: evaluates tokens, and copies, cuts, saves and restores sequences."""

import ctypes
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from turnchain.engines.local import states
from turnchain.engines.local.chunks import LONGEST
from turnchain.engines.local.cores import usable_cores
from turnchain.engines.local.guesses import WIDTHS
from turnchain.engines.local.native import last_error, llama, reference_switch
from turnchain.engines.local.states import Bytes
from turnchain.engines.local.weights import Weights
from turnchain.engines.settings import FLOAT_TYPES, LocalSettings
from turnchain.errors import EngineError

Logits = Literal["none", "last", "all"]
Run = tuple[int, int, Sequence[int]]
"""A sequence, a first position, and tokens."""
# Some projectors attend across a whole image, which must then fit one batch.
_IMAGE_BATCH = 2048
# llama.cpp rounds a cache's size up to a multiple of this.
CELL_UNIT = 256
# From ggml.h. The bindings do not name them all.
_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "iq4_nl": 20, "bf16": 30}


class Interrupted(Exception):
    """The evaluation was stopped by its Interrupt."""


class Interrupt:
    """A flag that llama.cpp polls between graph nodes.

    The callback is C's strlen on a one-character string. A Python callback would take the GIL at every node.
    """

    def __init__(self) -> None:
        self.flag = ctypes.create_string_buffer(2)
        self.callback = ctypes.cast(
            ctypes.CDLL("msvcrt" if os.name == "nt" else None).strlen, llama.ggml_abort_callback
        )

    def set(self, on: bool) -> None:
        self.flag[0] = b"!" if on else b"\0"


def thread_count(settings: LocalSettings) -> int:
    return settings.n_threads or usable_cores()


def batch_size(settings: LocalSettings) -> int:
    return _IMAGE_BATCH if settings.mmproj_path else LONGEST


class Context:
    def __init__(
        self,
        weights: Weights,
        settings: LocalSettings,
        cells: int,
        sequences: int,
        stop: Interrupt,
        watcher: Any = None,
        *,
        lanes: bool = False,
    ) -> None:
        """With `lanes`, the cells are divided equally among the sequences."""
        adapter = settings.lora_path and weights.adapter(settings.lora_path)
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = cells, sequences
        params.n_outputs_max = self.most_outputs = max(sequences, *WIDTHS)
        params.n_batch = params.n_ubatch = batch_size(settings)
        params.n_threads = params.n_threads_batch = thread_count(settings)
        params.flash_attn_type = -1 if settings.flash_attn is None else int(settings.flash_attn)
        params.rope_freq_base, params.rope_freq_scale = settings.rope_freq_base, settings.rope_freq_scale
        params.type_k, params.type_v = (_GGML_TYPES[name or "f16"] for name in (settings.type_k, settings.type_v))
        params.kv_unified, params.no_perf = not lanes, True
        # Sequences that share cells cannot each be packed by `slide`.
        params.swa_full = settings.swa_full or sequences > 1
        params.abort_callback, params.abort_callback_data = stop.callback, ctypes.addressof(stop.flag)
        if watcher:
            params.cb_eval = watcher
        self.handle = llama.llama_init_from_model(weights.handle, params)
        if not self.handle:
            is_typed = {settings.type_k or "f16", settings.type_v or "f16"} - FLOAT_TYPES
            advice = "Lower n_ctx or parallel" + (", or try another type_k and type_v" if is_typed else "")
            raise EngineError(f"Out of memory for a cache of {cells:,} tokens ({last_error()}). {advice}.")
        if adapter:
            llama.llama_set_adapters_lora(self.handle, (type(adapter) * 1)(adapter), 1, (ctypes.c_float * 1)(1))
        self.weights, self.sequences, self._lanes = weights, sequences, lanes
        # llama.cpp keeps only their addresses.
        self._callbacks = stop, watcher
        self.cells: int = llama.llama_n_ctx(self.handle)
        self.batch_size: int = llama.llama_n_batch(self.handle)
        self._memory = llama.llama_get_memory(self.handle)
        self.can_shift: bool = llama.llama_memory_can_shift(self._memory)
        self._batch = llama.llama_batch_ext_init(self.handle)
        self._logits = ctypes.c_float * weights.vocabulary_size

    def evaluate(self, runs: Iterable[Run], logits: Logits = "last") -> list[int]:
        """Evaluate runs together. Gives the rows of the tokens that have logits."""
        batch, rows, position = self._batch, [], ctypes.c_int32()
        llama.llama_batch_ext_clear(batch)
        for sequence, start, tokens in runs:
            for position.value, token in enumerate(tokens, start):
                row = llama.llama_batch_ext_add_token(batch, sequence, token)
                if row < 0:
                    raise EngineError(f"llama.cpp refused token {token} (code {row}).")
                llama.llama_batch_ext_set_pos(batch, row, position)
                if logits == "all" or (logits == "last" and position.value == start + len(tokens) - 1):
                    llama.llama_batch_ext_set_output_logits(batch, row, True)
                    rows.append(row)
        code = llama.llama_process(self.handle, llama.LLAMA_PROCESS_TYPE_DECODE, batch)
        if code == 2:
            raise Interrupted
        if code:
            raise EngineError(f"llama.cpp could not evaluate the tokens (code {code}: {last_error()}).")
        return rows

    @contextmanager
    def row_by_row(self, wanted: bool = True) -> Iterator[None]:
        """Evaluate several tokens with the kernels for one, whose rounding the faster ones for a batch do not share."""
        if not wanted:
            yield
            return
        self._use_reference(True)
        try:
            yield
        finally:
            self._use_reference(False)

    @cached_property
    def _use_reference(self) -> Callable[[bool], None]:
        return reference_switch(self.handle)

    def logits(self, row: int) -> NDArray[np.float32]:
        """A writable view, valid until the next evaluation."""
        address = ctypes.addressof(llama.llama_get_logits_ith(self.handle, row).contents)
        return np.frombuffer(memoryview(self._logits.from_address(address)), np.float32)

    def cut(self, sequence: int, position: int, stop: int = -1) -> None:
        """Forget everything from `position` on, or up to `stop`."""
        if not llama.llama_memory_seq_rm(self._memory, sequence, position, stop):
            raise EngineError("llama.cpp could not rewind a sequence.")

    def shift(self, sequence: int, position: int, to: int) -> None:
        """Move everything from `position` on, so that it begins at `to`."""
        llama.llama_memory_seq_add(self._memory, sequence, position, -1, to - position)
        # llama.cpp turns the keys at its next evaluation, and a state that is saved before then would be wrong.
        end = llama.llama_memory_seq_pos_max(self._memory, sequence) + 1
        self.evaluate([(sequence, end, [0])], "none")
        self.cut(sequence, end)

    def share(self, source: int, target: int, position: int = -1) -> None:
        """Let `target` use the cells of `source` before `position`, without copying them."""
        llama.llama_memory_seq_cp(self._memory, source, target, -1, position)

    def can_rewind(self, sequence: int, position: int) -> bool:
        """False once a sliding window has let go of a token that `position` still sees."""
        first = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return bool(first == 0 or first < position - self.weights.sliding_window)

    def window_cells(self, sequence: int) -> int:
        """How many cells a sliding window's layers hold, those that have slid out of sight included."""
        first = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return 0 if first < 0 else int(llama.llama_memory_seq_pos_max(self._memory, sequence) + 1 - first)

    def slide(self, sequence: int, more_cells: int) -> bool:
        """Pack a sliding window's cells at the start, if so many more would pass the end. True if it did.

        llama.cpp would wrap around, and the cells' order, and so the rounding, would depend on earlier requests.
        """
        size = math.ceil((self.weights.sliding_window + self.batch_size) / CELL_UNIT) * CELL_UNIT
        if self.window_cells(sequence) + more_cells <= size:
            return False
        only_window = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        state = np.empty(llama.llama_state_seq_get_size_ext(self.handle, sequence, only_window), np.uint8)
        for copy in (llama.llama_state_seq_get_data_ext, llama.llama_state_seq_set_data_ext):
            if not copy(self.handle, _pointer(state), len(state), sequence, only_window):
                raise EngineError(f"llama.cpp could not move a sliding window ({last_error()}).")
        return True

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, False)

    def state_size(self, sequence: int) -> int:
        return int(llama.llama_state_seq_get_size(self.handle, sequence))

    def save(self, sequence: int) -> Bytes:
        size = self.state_size(sequence)
        state = states.buffer_for(size) if self._lanes else np.empty(size, np.uint8)
        if llama.llama_state_seq_get_data(self.handle, _pointer(state), size, sequence) != size:
            raise EngineError(f"llama.cpp could not save a sequence ({last_error()}).")
        return states.from_lane(state, sequence) if self._lanes else state

    def restore(self, sequence: int, state: Bytes) -> bool:
        if self._lanes:
            states.set_lanes(state, self.sequences)
        return bool(llama.llama_state_seq_set_data(self.handle, _pointer(state), len(state), sequence))

    def put_back(self, sequence: int, state: Bytes) -> None:
        """Restore a state that cannot be done without."""
        if not self.restore(sequence, state):
            raise EngineError(f"llama.cpp could not restore a running sequence ({last_error()}).")

    def close(self) -> None:
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self.handle)


def _pointer(state: Bytes) -> Any:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
