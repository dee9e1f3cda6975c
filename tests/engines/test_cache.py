"""One request gives the same numbers cold, warm, evicted, restored and prepared, on every kind of model."""

import stat
import threading
import time
from functools import partial

import pytest

from tests.support import quantized, tiny
from tests.support.samples import ADD, chat, words
from turnchain import History, Message, Model
from turnchain.engines.local.context import Context
from turnchain.engines.local.pauses import Pace, turns_ahead
from turnchain.prompt.request import Prompt

HISTORY = chat(5, 30)
# The starter's tokens after a question: <|im_end|>, a line break, <|im_start|>, two for the role, and a line break.
ENDING = 6


def settle(model):
    scheduler = model.engine()._scheduler
    while scheduler._likely or scheduler._idling:
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("make", "flash_attn"),
    [("shallow", True), *((name, None) for name in ("shallow", "mamba", "lfm2", "gemma3"))],
    indirect=["make"],
)
def test_cold_warm_displaced_forked_and_evicted(make, ask, flash_attn):
    make = partial(make, flash_attn=flash_attn)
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


@pytest.mark.parametrize("make", [pytest.param("starter", marks=pytest.mark.slow), *quantized.SHALLOW], indirect=True)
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
        lambda data: data[:-99] + bytes(255 - byte for byte in data[-99:]),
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


def test_so_is_a_short_reply_and_the_call_before_a_tools_result(gguf, script):
    model = Model(gguf, temperature=0, flash_attn=False)
    reply = model.generate("Name a color.", max_tokens=2)
    settle(model)
    receipt = model.generate("Why?", history=reply.history, max_tokens=1).receipt
    assert receipt.input_tokens - receipt.cached_tokens == len(model.tokenize("Why?")) + ENDING

    script(model, '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 9}}\n</tool_call>')
    reply = model.generate("Add 2 and 9.", tools=[ADD], max_tokens=60)
    settle(model)
    result = Message("tool", "11", tool_call_id=reply.tool_calls[0].id)
    receipt = model.generate(reply.history + result, tools=[ADD], max_tokens=1).receipt
    assert receipt.cached_tokens > reply.receipt.input_tokens + reply.receipt.output_tokens


@pytest.fixture
def held_pause(monkeypatch):
    """Starts a pause's work on a prompt, and holds its first evaluation until a request has come."""
    evaluate, reading, outcomes = Context.evaluate, threading.Event(), []

    def start(model, messages):
        model.generate("Hi")
        settle(model)
        scheduler = model.engine()._scheduler

        def held(*arguments):
            if not scheduler._idling:
                return evaluate(*arguments)
            reading.set()
            while not scheduler._waiting:
                time.sleep(0.001)
            scheduler._is_wanted()  # Takes the lock, so the request's submit has ended.
            outcomes.append("stopped")
            rows = evaluate(*arguments)
            outcomes[-1] = "finished"
            return rows

        monkeypatch.setattr(Context, "evaluate", held)
        model.engine().prepare(lambda: [Prompt(messages=History(messages))])
        reading.wait()
        model.engine().prepare = lambda *likely: None
        return outcomes

    return start


def test_preparation_gives_way_to_a_request_and_leaves_it_exact(make, ask, held_pause):
    cold, model = ask(make(), "Why?")[0], make(prepare=True, n_ctx=2048)
    outcomes = held_pause(model, [("system", words(1900)), "Why?"])
    assert ask(model, "Why?")[0] == cold and outcomes == ["stopped"]


def test_a_chunk_that_the_request_needs_too_is_finished(make, ask, held_pause):
    request = [("system", words(400)), "Why?"]
    cold, model = ask(make(), request)[0], make(prepare=True)
    outcomes = held_pause(model, request)
    logits, cached = ask(model, request)
    assert logits == cold and outcomes == ["finished"] and cached > 200


def test_slower_reading_and_shorter_pauses_start_on_the_next_window_earlier():
    assert [turns_ahead(seconds, pause=10) for seconds in (1, 10, 20, 40, 1000)] == [3, 3, 5, 9, 12]
    assert [turns_ahead(10, pause) for pause in (60, 4, 0)] == [3, 6, 12]


def test_with_short_pauses_the_next_window_is_ready_long_before_the_cut(monkeypatch):
    history, readings = chat(60, 30), {}
    for pause in (3600, 1e-6):
        monkeypatch.setattr(Pace, "note_busy", lambda pace, pause=pause: pace._pauses.append(pause))
        model = Model(tiny.model(), n_ctx=2048, max_tokens=1)
        windows = [model.trim(history[:length]) for length in range(61, 120, 2)]
        cut = next(at for at in range(6, len(windows)) if windows[at].dropped != windows[at - 1].dropped)
        model.generate(windows[cut - 6])
        settle(model)
        readings[pause] = model.generate(windows[cut]).receipt.cached_tokens
    assert readings[3600] < 100 and readings[1e-6] > 500


def test_memory_and_disk_stay_within_their_bounds(tmp_path):
    with Model(tiny.model(), max_tokens=1, cache_bytes=10**6, cache_dir=tmp_path, cache_dir_bytes=2 * 10**6) as model:
        for seed in range(12):
            model.generate(chat(5, 30, seed) + "Why?")
        entries = model.engine()._scheduler._pool.cache._entries
        assert 0 < sum(len(entry.state) for entry in entries) <= 10**6
    assert 10**6 < sum(path.stat().st_size for path in tmp_path.rglob("*.kv")) <= 2 * 10**6
