"""A llama.cpp context: one KV cache whose cells belong to numbered sequences.

A cell holds one token's keys and values. Copying a range to another sequence shares its cells, and
a cell is free once no sequence has it.

llama.cpp may also reuse a cell that has left a sliding window, unless it is in several sequences.
A rollback or a later prompt can still need that cell, so each of our sequences is two of its own.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdcp_models.backends.llamacpp.library import first_error, library
from sdcp_models.backends.runner import Span
from sdcp_models.errors import ModelError

END = -1
"""The end position that makes a llama.cpp range include all later positions."""

_BYTES = ctypes.POINTER(ctypes.c_uint8)


class Context:
    def __init__(self, model: Any, parameters: Any) -> None:
        self._llama = llama = library()
        if not (handle := llama.llama_init_from_model(model, parameters)):
            raise ModelError(f"llama.cpp cannot make its context ({first_error()})")
        self._handle = handle
        self._memory = llama.llama_get_memory(handle)
        self._vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.max_rows: int = llama.llama_n_ubatch(handle)
        self._batch = llama.llama_batch_init(self.max_rows, 0, 1)
        self._scratch: int = llama.llama_n_seq_max(handle) - 1
        self.sequences = self._scratch // 2

    def close(self) -> None:
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._handle)

    def decode(self, spans: Sequence[Span], sequences: Sequence[int]) -> NDArray[np.float32]:
        """Run one pass, in which each span continues its sequence, and return the logit rows."""
        batch, row = self._batch, 0
        for span, sequence in zip(spans, sequences, strict=True):
            first_with_logits = len(span.tokens) - span.logit_rows
            for offset, token in enumerate(span.tokens):
                batch.token[row], batch.pos[row] = token, span.start + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset >= first_with_logits
                row += 1
        batch.n_tokens = row
        if status := self._llama.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama_decode returned {status} ({first_error()})")
        for span, sequence in zip(spans, sequences, strict=True):
            self.copy(sequence, sequence, span.start, END)
        shape = sum(span.logit_rows for span in spans), self._vocab
        if not shape[0]:
            return np.zeros(shape, np.float32)
        # The next pass overwrites llama.cpp's buffer.
        return np.array(np.ctypeslib.as_array(self._llama.llama_get_logits(self._handle), shape))

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        for twin in self._twins(target):
            self._llama.llama_memory_seq_cp(self._memory, source, twin, start, end)

    def remove(self, sequence: int, start: int, end: int) -> None:
        for twin in self._twins(sequence):
            self._llama.llama_memory_seq_rm(self._memory, twin, start, end)

    def save(self, sequence: int, start: int, end: int) -> NDArray[np.uint8]:
        """Return a range's cells and their positions, in llama.cpp's format for a saved state."""
        llama, scratch = self._llama, self._scratch
        llama.llama_memory_seq_cp(self._memory, sequence, scratch, start, end)
        state = np.empty(llama.llama_state_seq_get_size(self._handle, scratch), np.uint8)
        address = state.ctypes.data_as(_BYTES)
        written = llama.llama_state_seq_get_data(self._handle, address, len(state), scratch)
        llama.llama_memory_seq_rm(self._memory, scratch, 0, END)
        if written != len(state):
            raise RuntimeError(f"llama.cpp could not save a page ({first_error()})")
        return state

    def restore(self, sequence: int, state: NDArray[np.uint8]) -> None:
        """Add saved cells to a sequence, through a spare one, which loading a state empties."""
        llama, scratch, address = self._llama, self._scratch, state.ctypes.data_as(_BYTES)
        if not llama.llama_state_seq_set_data(self._handle, address, len(state), scratch):
            raise RuntimeError(f"llama.cpp could not restore a page ({first_error()})")
        self.copy(scratch, sequence, 0, END)
        llama.llama_memory_seq_rm(self._memory, scratch, 0, END)

    def _twins(self, sequence: int) -> tuple[int, int]:
        return sequence, sequence + self.sequences
