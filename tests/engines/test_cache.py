"""One request gives the same numbers cold, warm, evicted, restored and prepared, on every kind of model."""

import stat
import threading
import time

import pytest

from tests.support import quantized, tiny
from tests.support.samples import chat, words
from turnchain import History, Model
from turnchain.engines.local.pool import Pool

HISTORY = chat(5, 30)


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


@pytest.mark.parametrize("make", quantized.STARTERS, indirect=True)
def test_other_quantizations_are_the_same_warm_and_cold(make, ask):
    (model := make()).batch([HISTORY[:3], "Hi"])
    model.generate(HISTORY[:5])
    logits, cached = ask(model, HISTORY[:7])
    assert logits == ask(make(), HISTORY[:7])[0] and cached > 100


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
