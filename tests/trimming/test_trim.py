import dataclasses
import itertools
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import ADD, SHOTS, chat, python, step, words
from turnchain import ContextOverflowError, History, Message, assemble, pin, trim
from turnchain.errors import CounterError, SettingError


def characters(history):
    return 3 + sum(4 + len(message.content) + 9 * len(message.tool_calls) for message in history)


@st.composite
def conversations(draw):
    text = st.integers(1, 60).map(lambda size: "x" * size)
    messages = [Message("system", draw(text))] * draw(st.booleans())
    for turn in range(draw(st.integers(1, 12))):
        messages.append(Message("user", draw(text)))
        for number in range(draw(st.integers(0, 3))):
            messages += step(10 * turn + number, draw(text), draw(st.integers(1, 2)))
        messages.append(Message("assistant", draw(text)))
    pins = draw(st.sets(st.integers(0, len(messages)), max_size=2))
    return History([dataclasses.replace(m, pinned=n in pins) for n, m in enumerate(messages[:-1])])


@given(
    conversations(), st.integers(0, 1500), st.sampled_from([0, 0.2, 0.45, 0.9]), st.sampled_from(["oldest", "newest"])
)
def test_a_protected_window_fits_keeps_order_and_stays_well_formed(history, budget, step, drop):
    try:
        window = trim(history, budget, counter=characters, step=step, drop=drop)
    except ContextOverflowError as error:
        assert sum(error.parts.values()) > budget
        return
    kept = window.history
    assert window.tokens == characters(kept) <= budget
    assert list(kept) == [m for n, m in enumerate(history) if n not in window.dropped]
    assert not any(history[n].pinned or history[n].role == "system" for n in window.dropped)
    assert history.tip.last_user - 1 not in window.dropped and len(history) - 1 not in window.dropped
    assert [call.id for m in kept for call in m.tool_calls] == [m.tool_call_id for m in kept if m.role == "tool"]
    spoken = [m.role for m in kept if m.role in ("user", "assistant") and not m.tool_calls]
    assert spoken == ["user", "assistant"] * (len(spoken) // 2) + ["user"]
    assert window == trim(list(history), budget, counter=characters, step=step, drop=drop)
    if window.dropped:
        fullest = trim(history, budget, counter=characters, step=0, drop=drop).tokens
        assert characters(history) > budget
        assert window.tokens >= min((1 - step) * budget, fullest)


@given(conversations(), st.integers(0, 1500), st.booleans())
def test_the_plain_rule_removes_messages_until_the_rest_fits(history, budget, newest):
    rest = list(history)
    while rest and characters(rest) > budget:
        rest.pop(-newest)
    window = trim(history, budget, counter=characters, protect=False, step=0, drop="newest" if newest else "oldest")
    assert list(window.history) == rest


def test_an_oversized_question_is_an_error_with_each_parts_tokens(model):
    messages = assemble(("system", "Be brief."), words(500))
    with pytest.raises(ContextOverflowError, match=r"budget is 100 \(system message \d+, question \d+") as caught:
        trim(messages, 100, counter=model)
    assert sum(caught.value.parts.values()) == model.count(messages)
    assert min(caught.value.parts.values()) > 0


def test_a_call_and_its_result_stay_together_at_every_budget(model):
    history = assemble(("system", "Be brief."), "Add.", step(2), ("assistant", "2"), "Thanks.")
    seen = set()
    for budget in range(model.count(history) + 1):
        try:
            seen.add("".join(message.role[0] for message in trim(history, budget, counter=model).history))
        except ContextOverflowError:
            seen.add("error")
    assert seen == {"error", "su", "suatau"}


def test_a_long_tool_loop_loses_its_oldest_pairs(model):
    history = assemble(("system", "Be brief."), "Go.", *(step(n, words(20)) for n in range(30)))
    window = model.trim(history)
    assert window.dropped == range(2, 2 + len(window.dropped))
    assert window.dropped and len(window.dropped) % 2 == 0


@pytest.mark.parametrize("step", [0, 0.45, 0.99])
def test_messages_that_all_fit_are_all_kept(model, step):
    history = chat(4) + " " * 3000 + "Why?"
    assert trim(history, model.count(history), counter=model, step=step).history == history


def test_an_empty_list_and_a_budget_of_zero(model):
    assert (trim([], 0, counter=model).tokens, len(trim([]).history)) == (0, 0)
    with pytest.raises(ContextOverflowError, match="budget is 0"):
        trim("Why?", 0, counter=model)


def test_pinned_examples_are_in_every_one_of_200_windows(model):
    history = chat(200)
    for turn in range(200):
        assert model.trim(assemble(pin(SHOTS), history[: 2 * turn + 1])).history[:2] == SHOTS


def test_a_raw_list_may_have_several_system_messages():
    window = trim([("system", "a"), *chat(20), ("system", "b"), *chat(20), "Why?"], 200, counter=characters)
    assert [m.content for m in window.history if m.role == "system"] == ["a", "b"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("budget", [2500, 4064, 7000])
def test_the_cut_moves_about_as_rarely_as_the_step_allows(model, budget, seed):
    sizes = random.Random(seed)
    history = History([(("user", "assistant")[n % 2], words(sizes.randint(10, 80), n + seed)) for n in range(600)])
    windows = [trim(history[:length], budget, counter=model) for length in range(201, 600, 2)]
    cuts = sum(before.dropped != after.dropped for before, after in itertools.pairwise(windows))
    fewest = (model.count(history) - model.count(history[:201])) / (0.45 * budget)
    assert cuts <= 1.25 * fewest + 1
    assert min(window.tokens for window in windows) >= 0.55 * budget
    assert sum(window.tokens for window in windows) / len(windows) >= 0.72 * budget


def test_a_window_foretells_the_next_cut(model):
    history = chat(300, 40)
    windows = [trim(history[:length], 4000, counter=model) for length in range(201, 600, 2)]
    moves = [(before, after) for before, after in itertools.pairwise(windows) if before.dropped != after.dropped]
    assert len(moves) > 5
    assert all(before.upcoming(3) == after.dropped for before, after in moves)


def test_it_foretells_as_many_turns_ahead_as_it_is_asked_to(model):
    history = chat(300, 40)
    windows = [trim(history[:length], 4000, counter=model) for length in range(201, 400, 2)]
    cut = next(at for at in range(8, len(windows)) if windows[at].dropped != windows[at - 1].dropped)
    assert windows[cut - 8].upcoming(3) is None and windows[cut - 8].upcoming(12) == windows[cut].dropped


def test_cost_follows_the_window_not_the_history():
    counted = []
    trim(chat(1) + ["x" * 50] * 100_000, 2000, counter=lambda h: counted.append(len(h)) or characters(h), step=0.45)
    assert sum(counted) < 400


def test_a_huge_old_message_is_dropped_without_being_counted(model):
    assert model.trim(["x" * 30_000_000, ("assistant", "ok"), "Why?"]).dropped == [0, 1]


def test_tiktoken_counts_special_text_and_tools():
    bare = trim("It ends with <|endoftext|> here.").tokens
    assert bare == 18
    assert trim("It ends with <|endoftext|> here.", tools=[ADD]).tokens > bare + 30


def test_tiktoken_offline_is_a_clear_error(tmp_path):
    code = """
        import socket, turnchain
        def refuse(*args, **kwargs): raise OSError("offline")
        socket.getaddrinfo = socket.socket.connect = refuse
        try: turnchain.trim("hi")
        except turnchain.errors.CounterError as error: print(error)
    """
    assert "cannot download" in python(code, env={**os.environ, "TIKTOKEN_CACHE_DIR": str(tmp_path)})


@pytest.mark.parametrize(
    "bad", [{"max_tokens": -1}, {"drop": "middle"}, {"step": 1}, {"counter": "nope"}, {"counter": 3}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(SettingError):
        trim("hi", **bad)


def test_a_counter_must_give_an_integer():
    with pytest.raises(CounterError, match="list"):
        trim("hi", counter=list)
