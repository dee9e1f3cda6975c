"""A sliding-window model keeps a small cache, and its replies stay exact."""

import logging
import re

import pytest

from tests.support import tiny
from tests.support.samples import chat
from turnchain import Model

HISTORY = chat(14, 45)


def make(**settings):
    return Model(tiny.model("gemma3"), **{"n_ctx": 2048, "max_tokens": 6, "seed": 1, "prepare": False, **settings})


@pytest.mark.parametrize(("swa_full", "cells"), [(None, 512), (True, 2048)])
def test_the_cache_is_full_size_only_when_asked(swa_full, cells, caplog):
    with caplog.at_level(logging.DEBUG, "turnchain"):
        make(swa_full=swa_full, speculate=False).generate("Hi")
    assert re.findall(r"creating +SWA KV cache, size = (\d+)", caplog.text) == [str(cells)]


@pytest.mark.slow
def test_the_small_cache_gives_the_numbers_of_the_full_one(ask):
    endless = {"max_tokens": 600, "logit_bias": {0: -100, 2: -100}}
    assert make().count(HISTORY) > 1200
    assert ask(make(), HISTORY + "Why?", **endless) == ask(make(swa_full=True), HISTORY + "Why?", **endless)


# Plain attention rounds by where the cells lie, as a GPU's kernels do.
@pytest.mark.parametrize("flash_attn", [True, False])
def test_a_chat_far_past_the_sliding_window_stays_warm_and_equal_to_a_cold_one(ask, flash_attn):
    warm = make(flash_attn=flash_attn)
    for length in range(1, len(HISTORY), 2):
        logits, cached = ask(warm, HISTORY[:length])
        assert warm.count(HISTORY[:length]) - cached < (250 if flash_attn else 750)
        if length > 20:
            assert logits == ask(make(flash_attn=flash_attn), HISTORY[:length])[0]


def test_a_reply_from_a_full_cache_replays_on_a_small_one():
    reply = make(flash_attn=False, swa_full=True).generate(HISTORY + "Why?")
    assert make().replay(reply.receipt, reply.history).text == reply.text
