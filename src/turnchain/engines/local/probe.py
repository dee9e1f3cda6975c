"""Finds out whether this build's kernels give a sequence the same numbers in company as alone."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from turnchain.engines.local.context import Context

_TILE = 64


@dataclass(frozen=True)
class Exactness:
    anywhere: bool = False
    """A sequence's numbers do not depend on where in the pool its cells lie."""
    together: bool = False
    """Nor on how many sequences share a decoding step."""


def measure(context: Context, parallel: int) -> Exactness:
    """Compares logits bit for bit. `context` must be empty, with more than `parallel` sequences, and is left empty."""
    if context.weights.on_gpu:
        # GPU kernels are also chosen by sequence length, which a short trial cannot cover.
        return Exactness()
    tokens = [(7919 * index) % context.weights.vocabulary_size for index in range(1, _TILE + 1)]

    def step(sequences: range, position: int) -> list[bytes]:
        rows = context.evaluate((sequence, position, tokens[:1]) for sequence in sequences)
        return [context.logits(row).tobytes() for row in rows]

    first = context.logits(context.evaluate([(0, 0, tokens)])[0]).copy()
    widths = sorted({2, min(7, parallel), parallel})
    alone = [step(range(1), _TILE + index)[0] for index in range(len(widths))]
    anywhere = together = np.array_equal(first, context.logits(context.evaluate([(1, 0, tokens)])[0]))
    for index, (narrower, width) in enumerate(pairwise([1, *widths])):
        for sequence in range(narrower + 1, width + 1):
            context.share(1, sequence)
        together = together and set(step(range(1, width + 1), _TILE + index)) == {alone[index]}
    context.clear()
    return Exactness(anywhere, together)
