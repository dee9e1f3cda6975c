"""One request gives the same numbers cold, warm, evicted, restored and prepared, on every kind of model."""

import hashlib
import stat
import threading
import time

import pytest

from tests.support import tiny
from tests.support.samples import chat, words
from turnchain import History, Model
from turnchain.engines.local.context import Context
from turnchain.engines.local.pool import Pool
from turnchain.engines.local.sampler import Sampler
from turnchain.errors import EngineError

HISTORY = chat(5, 30)


@pytest.fixture(params=["starter", "mamba", "lfm2", "gemma3"])
def make(request, gguf):
    path = gguf if request.param == "starter" else tiny.model(request.param)
    return lambda **settings: Model(path, **{"n_ctx": 1024, "max_tokens": 6, "seed": 1, "prepare": False, **settings})


@pytest.fixture
def ask(monkeypatch):
    """Gives a reply's receipt and a hash of every logit behind it, which is far stricter than equal text."""
    choose, seen = Sampler.choose, []
    monkeypatch.setattr(
        Sampler, "choose", lambda s, c, row, no: seen.append(c.logits(row).tobytes()) or choose(s, c, row, no)
    )

    def generate(model, messages, **options):
        seen.clear()
        receipt = model.generate(messages, **options).receipt
        assert receipt.replayable
        return hashlib.sha256(b"".join(seen)).hexdigest(), receipt.cached_tokens

    return generate


def settle(model):
    scheduler = model.engine()._scheduler
    while scheduler._likely or scheduler._idling:
        time.sleep(0.02)


def test_cold_warm_displaced_forked_and_evicted(make, ask):
    request = HISTORY + "Why?"
    cold, cached = ask(make(), request)
    assert cached == 0
    model, forgetful = make(), make(cache_bytes=0)
    model.generate(HISTORY[:-1])
    for before in (
        [],
        [chat(5, 30, seed=1) + "Other?"],
        [HISTORY + "A fork?"],
        [request + ("assistant", words(150)) + "On."],
    ):
        model.batch(before)
        logits, cached = ask(model, request)
        assert logits == cold and cached > 200
    forgetful.generate(request), forgetful.generate(chat(5, 30, seed=1) + "Other?")
    logits, cached = ask(forgetful, request)
    assert logits == cold and cached < 30


def test_a_restart_resumes_from_disk_and_damage_is_only_a_miss(make, ask, tmp_path):
    cold, _ = ask(make(), HISTORY + "Why?")
    with make(cache_dir=tmp_path) as model:
        model.generate(HISTORY[:-1])
    for damage in (
        None,
        lambda data: data[:-99] + bytes(99),
        lambda data: data[: len(data) // 2],
        lambda data: b"junk",
    ):
        for path in tmp_path.rglob("*.kv") if damage else ():
            path.write_bytes(damage(path.read_bytes()))
        with make(cache_dir=tmp_path) as model:
            logits, cached = ask(model, HISTORY + "Why?")
        assert logits == cold and (cached == 0 if damage else cached > 200)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    with make(cache_dir=tmp_path, rope_freq_base=5000) as other:
        assert other.generate(HISTORY + "Why?").receipt.cached_tokens == 0


def test_a_window_prepared_in_the_pause_gives_the_cold_reply(make, ask):
    model, history = make(prepare=True, n_ctx=768), chat(30, 30)
    first = model.trim(history[:41])
    length = next(n for n in range(41, 60, 2) if model.trim(history[:n]).dropped != first.dropped)
    reply = model.generate(model.trim(history[: length - 2]))
    settle(model)
    window = model.trim(reply.history + history[length - 1] + ("assistant", words(30)) + "Why?")
    assert window.dropped != reply.receipt.dropped
    logits, cached = ask(model, window)
    assert logits == ask(make(n_ctx=768), window)[0] and cached > window.tokens / 2


@pytest.mark.parametrize("prepare", [True, False])
def test_the_last_reply_is_read_again_in_the_pause_unless_turned_off(gguf, prepare):
    model = Model(gguf, temperature=0, prepare=prepare)
    reply = model.generate("Tell me a very long story.", max_tokens=100)
    settle(model)
    assert (
        model.generate("Tell me how it goes on.", history=reply.history, max_tokens=1).receipt.cached_tokens > 130
    ) == prepare


def test_preparation_gives_way_to_a_request_and_leaves_it_exact(make, ask, monkeypatch):
    from turnchain.prompt.request import Prompt

    cold, model = ask(make(), "Why?")[0], make(prepare=True, n_ctx=2048)
    model.generate("Hi")
    settle(model)
    scheduler, read, reading, chunks = model.engine()._scheduler, Pool.read_chunk, threading.Event(), []

    def read_once_interrupted(pool, track):
        if scheduler._idling:
            chunks.append(track.read)
            reading.set()
            while not scheduler._waiting:
                time.sleep(0.001)
        return read(pool, track)

    monkeypatch.setattr(Pool, "read_chunk", read_once_interrupted)
    model.engine().prepare(lambda: [Prompt(messages=History(words(1900)))])
    reading.wait()
    assert ask(model, "Why?")[0] == cold and len(chunks) == 1


def test_memory_and_disk_stay_within_their_bounds(tmp_path):
    with Model(tiny.model(), max_tokens=1, cache_bytes=10**6, cache_dir=tmp_path, cache_dir_bytes=2 * 10**6) as model:
        for seed in range(12):
            model.generate(chat(5, 30, seed) + "Why?")
        entries = model.engine()._scheduler._pool.cache._entries
        assert 0 < sum(len(entry.state) for entry in entries) <= 10**6
    assert 10**6 < sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= 2 * 10**6


@pytest.mark.parametrize("flash_attn", [None, False])
def test_a_batch_says_replayable_only_where_it_holds(make, ask, flash_attn):
    model, cold = (
        make(flash_attn=flash_attn, temperature=1.5, max_tokens=12),
        make(flash_attn=flash_attn, temperature=1.5, max_tokens=12),
    )
    prompts = [chat(n % 3, 40, seed=n % 2) + words(5 + 20 * n, n) for n in range(6)]
    for reply, prompt in zip(model.batch(prompts), prompts, strict=True):
        assert not reply.receipt.replayable or reply.text == cold.generate(prompt).text
    assert ask(model, prompts[5])[0] == ask(cold, prompts[5])[0]


def test_batched_logits_equal_lone_ones_whenever_the_receipt_says_so(gguf, monkeypatch):
    choose, logits = Sampler.choose, {}

    def record(sampler, context, row, forbidden):
        logits.setdefault(sampler, hashlib.sha256()).update(context.logits(row).tobytes())
        return choose(sampler, context, row, forbidden)

    monkeypatch.setattr(Sampler, "choose", record)
    # Together these outgrow the first pool, so running sequences are moved; five slots make later ones join midway.
    prompts = [chat(n % 3, 40, seed=n % 2) + words(5 + 11 * n, n) for n in range(12)]
    together = Model(gguf, n_ctx=512, parallel=5, max_tokens=12, temperature=0, prepare=False).batch(prompts)
    batched = {state.digest() for state in logits.values()}
    logits.clear()
    alone = Model(gguf, n_ctx=512, parallel=1, max_tokens=12, temperature=0, prepare=False).batch(prompts)
    assert all(reply.receipt.replayable for reply in alone)
    for reply, state in zip(together, logits.values(), strict=True):
        assert state.digest() in batched or not reply.receipt.replayable


def test_callers_decode_together_and_a_long_prompt_does_not_hold_up_a_short_one(gguf, monkeypatch):
    decode, widths = Pool.decode, []
    monkeypatch.setattr(Pool, "decode", lambda pool, steps: widths.append(len(steps)) or decode(pool, steps))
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


def test_a_queued_request_is_cancelled_without_waiting_for_its_turn(gguf):
    model = Model(gguf, parallel=1, temperature=0, max_tokens=400)
    running, ahead, queued = (model.stream("Tell me a very long story.") for _ in range(3))
    next(running), ahead._run.start(), queued.cancel()
    assert (queued.reply.state, queued.reply.text) == ("cancelled", "") and "total_s" not in running._run._times
    model.close()


def test_when_memory_cannot_grow_requests_take_turns(monkeypatch):
    create = Context.__init__

    def small_only(context, weights, settings, cells, sequences, stop):
        if sequences > 1:
            raise EngineError("No room.")
        create(context, weights, settings, cells, sequences, stop)

    monkeypatch.setattr(Context, "__init__", small_only)
    replies = Model(tiny.model(), max_tokens=40).batch([words(30, n) for n in range(4)])
    assert all(reply.receipt.replayable for reply in replies)


def test_replies_longer_than_expected_make_the_pool_grow():
    model = Model(tiny.model(), n_ctx=1024, temperature=0, logit_bias={0: -99, 2: -99})
    assert [r.receipt.input_tokens + r.receipt.output_tokens for r in model.batch(["a", "b", "c", "d", "e", "f"])] == [
        1024
    ] * 6
