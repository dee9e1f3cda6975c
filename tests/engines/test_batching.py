"""Requests that overlap share the engine, and its memory follows them."""

import hashlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import quantized, tiny
from tests.support.samples import chat, words
from turnchain import History, Model
from turnchain.engines.local.context import Context
from turnchain.engines.local.lanes import Lanes
from turnchain.engines.local.pool import Pool
from turnchain.engines.local.probe import Exactness, Probe
from turnchain.engines.local.sampler import Sampler
from turnchain.engines.local.scheduler import Scheduler
from turnchain.errors import EngineError

LAYOUTS = pytest.mark.parametrize("flash_attn", [True, False], ids=["log", "lanes"])


@pytest.mark.parametrize("flash_attn", [True, False])
@pytest.mark.slow
def test_a_batch_says_replayable_only_where_it_holds(make, ask, flash_attn):
    model, cold = (
        make(flash_attn=flash_attn, temperature=1.5, max_tokens=12),
        make(flash_attn=flash_attn, temperature=1.5, max_tokens=12),
    )
    prompts = [chat(n % 3, 40, seed=n % 2) + words(5 + 20 * n, n) for n in range(6)]
    for reply, prompt in zip(model.batch(prompts), prompts, strict=True):
        assert not reply.receipt.replayable or reply.text == cold.generate(prompt).text
    assert ask(model, prompts[5])[0] == ask(cold, prompts[5])[0]


@pytest.fixture
def batch_logits(monkeypatch):
    """Gives each reply of a batch with a hash of all its logits."""
    choose, create, states = Sampler.choose, Sampler.__init__, {}

    def record(sampler, context, row, forbidden):
        states[sampler].update(context.logits(row).tobytes())
        return choose(sampler, context, row, forbidden)

    monkeypatch.setattr(Sampler, "__init__", lambda s, *a: states.update({s: hashlib.sha256()}) or create(s, *a))
    monkeypatch.setattr(Sampler, "choose", record)

    def run(model, prompts):
        states.clear()
        return list(zip(model.batch(prompts), (state.digest() for state in states.values()), strict=True))

    return run


def check_against_lone_replies(batch_logits, make, prompts, **settings):
    together, alone = (batch_logits(make(parallel=n, temperature=0, **settings), prompts) for n in (5, 1))
    for (reply, logits), (lone_reply, lone_logits) in zip(together, alone, strict=True):
        assert lone_reply.receipt.replayable and (logits == lone_logits or not reply.receipt.replayable)
    return [reply.receipt.replayable for reply, _ in together]


@pytest.mark.parametrize("flash_attn", [None, True])
@pytest.mark.parametrize("make", ["shallow", "shallow Q4_0"], indirect=True)
@pytest.mark.slow
def test_batched_replies_are_replayable_where_the_docs_promise_it(make, batch_logits, flash_attn):
    # Together these outgrow the first pool, so running sequences are moved; five slots make later ones join midway.
    prompts = [chat(n % 3, 40, seed=n % 2) + words(5 + 11 * n, n) for n in range(12)]
    assert all(check_against_lone_replies(batch_logits, make, prompts, n_ctx=512, max_tokens=12, flash_attn=flash_attn))


@pytest.mark.parametrize("make", ["shallow"], indirect=True)
@pytest.mark.slow
def test_that_holds_for_lanes_of_unlike_depth_that_end_at_different_times(make, batch_logits, monkeypatch):
    vacate, moves = Lanes._vacate, []
    monkeypatch.setattr(Lanes, "_vacate", lambda lanes, lane: moves.append(lane) or vacate(lanes, lane))
    # Each reply runs to the window's end, so the long prompts end first, and leave a gap between the others.
    prompts = [words(length, length) for length in (170, 330, 195, 320)]
    endless = {"n_ctx": 384, "max_tokens": None, "logit_bias": {0: -99, 2: -99}}
    assert all(check_against_lone_replies(batch_logits, make, prompts, flash_attn=False, **endless))
    assert moves


@pytest.mark.parametrize(
    ("make", "flash_attn"),
    [("starter", None), ("shallow", False), *((kind, None) for kind in quantized.SHALLOW)],
    indirect=["make"],
)
@pytest.mark.slow
def test_that_holds_for_kernels_whose_differences_show_only_now_and_then(make, batch_logits, flash_attn):
    prompts = [f"Tell me a long story about {words(3, n)}." for n in range(5)]
    check_against_lone_replies(batch_logits, make, prompts, max_tokens=40, flash_attn=flash_attn)


def test_callers_decode_together_and_a_long_prompt_does_not_hold_up_a_short_one(gguf, monkeypatch):
    decode, widths = Pool.decode, []
    monkeypatch.setattr(Pool, "decode", lambda pool, steps, *a: widths.append(len(steps)) or decode(pool, steps, *a))
    model = Model(gguf, n_ctx=2048, max_tokens=8, temperature=0)
    long, *short = model.batch([words(1500), "Tell me a story.", "Tell me a poem."])
    assert 2 in widths
    assert all(reply.receipt.timings["total_s"] < long.receipt.timings["first_token_s"] for reply in short)


def test_a_lone_caller_gets_one_window_of_memory_and_a_shared_opening_is_read_once(gguf):
    model = Model(gguf, n_ctx=1024, max_tokens=2)
    model.generate("Hi")
    context = model.engine()._scheduler._pool.context
    assert (context.cells, context.sequences) == (1024, 1)
    replies = model.batch([f"Question {n}?" for n in range(4)], system_prompt=words(200))
    assert sorted(reply.receipt.cached_tokens > 200 for reply in replies) == [False, True, True, True]


@pytest.mark.parametrize("anywhere", [True, False], ids=["it can run beside others", "it must run alone"])
def test_a_replay_that_comes_during_a_long_reply_holds_up_nobody(gguf, monkeypatch, anywhere):
    monkeypatch.setattr(Probe, "in_company", Exactness(anywhere=anywhere))
    model = Model(gguf, n_ctx=2048, temperature=1, max_tokens=8, logit_bias={0: -99, 2: -99}, prepare=False)
    earlier = model.generate("Invent a story.")
    next(long := model.stream("Tell me a very long story.", max_tokens=2000))
    submit, queued = Scheduler.submit, threading.Event()
    monkeypatch.setattr(Scheduler, "submit", lambda *arguments: submit(*arguments) or queued.set())
    with ThreadPoolExecutor(1) as other:
        replay = other.submit(model.replay, earlier.receipt, earlier.history)
        queued.wait()
        assert model.generate("Name a color.").receipt.output_tokens == 8
        assert replay.result().receipt.replayable if anywhere else not replay.done()
        assert not long._run.has_ended
        long.cancel()
        assert replay.result().text == earlier.text


@LAYOUTS
def test_a_failure_ends_the_requests_under_way_and_not_the_engine(monkeypatch, flash_attn):
    model = Model(tiny.model(), max_tokens=20, temperature=0, flash_attn=flash_attn)
    prompts = [words(30, n) for n in range(4)]
    expected = [reply.text for reply in model.batch(prompts)]
    with monkeypatch.context() as patch:
        patch.setattr(Pool, "decode", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.batch(prompts)
    assert [reply.text for reply in model.batch(prompts)] == expected


@pytest.mark.parametrize("exact", [True, False])
@LAYOUTS
@pytest.mark.slow
def test_conversations_of_all_sizes_that_come_and_go_never_get_one_anothers_cells(flash_attn, exact):
    """Replies are compared with a lone model's by their first token's probabilities, which rounding hardly moves."""
    settings = {"n_ctx": 1024, "temperature": 0, "logprobs": 1, "flash_attn": flash_attn}
    model, alone = Model(tiny.model(), parallel=6, exact=exact, **settings), Model(tiny.model(), **settings)

    def converse(number):
        chance, history, turns = random.Random(number), History([("system", words(40, number % 2))]), []
        for turn in range(4):
            history += words(chance.choice([3, 30, 150]), f"{number}-{turn}")
            reply = model.generate(history, max_tokens=chance.choice([1, 5, 30]))
            turns.append((history, reply.logprobs[0].logprob))
            history = reply.history
        return turns

    with ThreadPoolExecutor(8) as callers:
        turns = [turn for conversation in callers.map(converse, range(16)) for turn in conversation]
    for history, logprob in turns:
        assert alone.generate(history, max_tokens=1).logprobs[0].logprob == pytest.approx(logprob, abs=0.02)


def test_a_queued_request_is_cancelled_without_waiting_for_its_turn(gguf):
    model = Model(gguf, parallel=1, temperature=0, max_tokens=400)
    running, ahead, queued = (model.stream("Tell me a very long story.") for _ in range(3))
    next(running), ahead._run.start(), queued.cancel()
    assert (queued.reply.state, queued.reply.text) == ("cancelled", "") and "total_s" not in running._run._times
    model.close()


@LAYOUTS
def test_when_memory_cannot_grow_requests_take_turns(monkeypatch, flash_attn):
    create = Context.__init__

    def small_only(context, weights, settings, cells, sequences, *rest, **options):
        if sequences > 1:
            raise EngineError("No room.")
        create(context, weights, settings, cells, sequences, *rest, **options)

    (model := Model(tiny.model(), max_tokens=40, flash_attn=flash_attn)).generate("Hi")
    monkeypatch.setattr(Context, "__init__", small_only)
    replies = model.batch([words(30, n) for n in range(4)])
    assert all(reply.receipt.replayable for reply in replies)


@LAYOUTS
@pytest.mark.slow
def test_replies_longer_than_expected_make_the_pool_grow(flash_attn):
    model = Model(tiny.model(), n_ctx=1024, flash_attn=flash_attn, temperature=0, logit_bias={0: -99, 2: -99})
    assert [r.receipt.input_tokens + r.receipt.output_tokens for r in model.batch(["a", "b", "c", "d", "e", "f"])] == [
        1024
    ] * 6


@LAYOUTS
def test_the_pool_stops_growing_under_a_steady_load_and_shrinks_after_it(monkeypatch, flash_attn):
    model = Model(tiny.model(), n_ctx=256, max_tokens=20, temperature=0, prepare=False, flash_attn=flash_attn)
    layout, sizes = model.engine()._started()._pool.layout, []
    create = layout._open_context
    monkeypatch.setattr(layout, "_open_context", lambda cells, count: sizes.append(cells) or create(cells, count))
    prompts = [words(5 + 7 * (n % 20), n) for n in range(60)]
    model.batch(prompts)
    assert set(sizes) <= {256, 512, 1024, 1280} and sizes[-1] == 1280 and len(sizes) <= 5

    monkeypatch.setattr("turnchain.engines.local.scheduler._SHRINK_AFTER_SECONDS", 0.1)
    before = model.generate(question := chat(2, 30) + "Why?")
    while layout.is_enlarged:
        time.sleep(0.02)
    after = model.generate(question)
    assert sizes[-1] == 256 and after.text == before.text and after.receipt.cached_tokens > 100


@pytest.mark.parametrize("make", ["phi3"], indirect=True)
@pytest.mark.parametrize("n_ctx", [1024, 2048], ids=["short factors", "long factors"])
def test_a_longrope_model_gives_the_lone_reply_when_the_pool_grows(make, n_ctx):
    prompts = [words(300, n) for n in range(3)]
    together, alone = (make(n_ctx=n_ctx, parallel=n, temperature=0, max_tokens=30, flash_attn=True) for n in (3, 1))
    assert [reply.text for reply in together.batch(prompts)] == [alone.generate(prompt).text for prompt in prompts]
    assert together.engine()._scheduler._pool.context.cells > 1024
    other = make(n_ctx=3072 - n_ctx, temperature=0, max_tokens=30)
    assert other.generate(prompts[0]).text != alone.generate(prompts[0]).text
