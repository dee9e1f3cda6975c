"""Chooses each token with llama.cpp's own samplers, in their usual order."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnchain.engines.local.candidates import Candidates
from turnchain.engines.local.constraint import Constraint
from turnchain.engines.local.context import Context
from turnchain.engines.local.native import free_with, llama
from turnchain.engines.local.vocabulary import Vocabulary
from turnchain.engines.sampling import Sampling
from turnchain.errors import SettingError
from turnchain.prompt.request import Logprob


class Sampler:
    def __init__(self, sampling: Sampling, vocabulary: Vocabulary, prompt: array[int]) -> None:
        given_bias = sampling["logit_bias"] or {}
        if any(token >= vocabulary.size for token in given_bias):
            raise SettingError(f"logit_bias names a token outside this vocabulary of {vocabulary.size}.")
        bias = {**dict.fromkeys(vocabulary.suppressed, -np.inf), **given_bias}
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)
        penalties = (sampling["repeat_penalty"], sampling["frequency_penalty"], sampling["presence_penalty"])
        stages = []
        if penalties != (1, 0, 0):
            stages.append(llama.llama_sampler_init_penalties(vocabulary.size, sampling["repeat_last_n"], *penalties))
        if sampling["temperature"]:
            stages += [
                llama.llama_sampler_init_top_k(sampling["top_k"]),
                llama.llama_sampler_init_top_p(sampling["top_p"], 1),
                llama.llama_sampler_init_min_p(sampling["min_p"], 1),
                llama.llama_sampler_init_temp(sampling["temperature"]),
                llama.llama_sampler_init_dist(sampling["seed"]),
            ]
        elif stages:
            stages.append(llama.llama_sampler_init_greedy())
        # With no stage at all, an argmax spares llama.cpp a copy of the whole vocabulary for each token.
        self._chain: Any = None
        if stages:
            self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
            free_with(self, llama.llama_sampler_free, self._chain)
            for stage in stages:
                llama.llama_sampler_chain_add(self._chain, stage)
            for token in prompt[max(len(prompt) - (sampling["repeat_last_n"] or 0), 0) :]:
                self.accept(token)

    def choose(self, context: Context, row: int, constraint: Constraint) -> int:
        """The model's own choice, and only if the grammar refuses that, its choice among what the grammar allows."""
        logits = context.logits(row)
        if len(self._bias):
            logits[self._biased] += self._bias
        if not constraint.allows(token := self._draw(logits)):
            np.putmask(logits, constraint.forbidden(len(logits), token), -np.inf)
            token = self._draw(logits)
        self.accept(token)
        return token

    def _draw(self, logits: NDArray[np.float32]) -> int:
        if not self._chain:
            return int(logits.argmax())
        (candidates := Candidates(logits)).apply(self._chain)
        return candidates.selected

    def accept(self, token: int) -> None:
        """Let the penalties see a token of the prompt or the reply."""
        if self._chain:
            llama.llama_sampler_accept(self._chain, token)


def logprob_of(token: int, logits: NDArray[np.float32], top: int, piece: Callable[[int], bytes]) -> Logprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())

    def entry(token: int, likeliest: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(piece(token).decode(errors="replace"), piece(token), float(logprobs[token]), likeliest)

    best = np.argpartition(-logprobs, top)[:top].tolist()
    return entry(token, tuple(map(entry, sorted(best, key=lambda other: -logprobs[other]))))
