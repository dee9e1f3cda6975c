import copy
import dataclasses
import hashlib
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import SHOTS, chat, step
from turnchain import History, Message, ToolCall, assemble, pin
from turnchain.errors import LimitError, MessageError, SystemPromptError
from turnchain.messages import chain
from turnchain.messages.indices import Indices


def test_append_leaves_the_old_value_and_forks_share_it():
    left, right = SHOTS.append("user", "left"), SHOTS.append("user", "right")
    assert (len(SHOTS), left[-1].content, right[-1].content) == (2, "left", "right")
    assert left.tip.parent is right.tip.parent is SHOTS.tip


def test_messages_and_their_calls_are_frozen():
    message = step(1)[0]
    message.tool_calls[0].arguments["a"] = 99
    assert message.tool_calls[0].arguments["a"] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        message.content = "other"


@pytest.mark.parametrize(
    "build",
    [
        lambda: History([("system", "a"), ("system", "b")]),
        lambda: SHOTS.append("system", "late"),
        lambda: SHOTS + History([("system", "late")]),
        lambda: assemble(("system", "a"), History([("system", "b")])),
    ],
)
def test_a_second_or_late_system_message_is_an_error(build):
    with pytest.raises(SystemPromptError, match="at most one system message"):
        build()


@given(st.integers(0, 70), st.slices(70))
def test_it_indexes_and_slices_like_a_list(length, cut):
    messages = [Message("user", str(n)) for n in range(length)]
    history = History(messages)
    assert list(history[cut]) == messages[cut]
    assert [history[n] for n in range(-length, length)] == messages * 2
    assert list(reversed(history)) == messages[::-1]


def test_100000_messages_pickle_copy_hash_and_free():
    history = History([Message("user", str(n)) for n in range(100_000)])
    assert pickle.loads(pickle.dumps(history)) == copy.deepcopy(history) == history
    assert history[:777].sha256 == hashlib.sha256(history[:777].to_json().encode()).hexdigest()


def test_a_pair_that_json_turned_into_a_list_is_still_a_pair():
    assert History.of([["user", "Name a color."], ["assistant", "Blue."]]) == SHOTS


def test_pickling_keeps_pins():
    assert all(message.pinned for message in pickle.loads(pickle.dumps(pin(SHOTS))))


def test_the_hash_ignores_pins_and_partial_marks():
    assert pin(SHOTS).sha256 == SHOTS[:1].append("assistant", "Blue.", partial=True).sha256 == SHOTS.sha256


def test_a_growing_history_behind_a_changing_opening_is_always_joined_rightly():
    history = chat(30)
    for opening in [SHOTS, SHOTS, pin(SHOTS), History([("system", "s")]), SHOTS]:
        history = history.append("user", "more")
        joined = assemble(opening, history)
        assert [(m, m.pinned) for m in joined] == [(m, m.pinned) for m in [*opening, *history]]


def test_the_same_opening_is_not_linked_twice():
    history = chat(30)
    assert assemble(SHOTS, history).tip is assemble(SHOTS, history.append("user", "next")).tip.parent


def test_tool_call_ids_are_deterministic_and_arguments_canonical():
    assert ToolCall("f", '{"b": 1.0, "a": {"y": 1, "x": 2}}') == ToolCall("f", {"a": {"x": 2, "y": 1}, "b": 1})


def test_what_a_model_cannot_be_shown_is_kept_beside_the_message():
    audio = {"role": "user", "content": [{"type": "audio"}]}
    asked, answered = History.of([audio, {"role": "assistant", "tool_calls": [{"name": "f", "args": "[1]"}]}])
    assert asked.attachments == ('{"type":"audio"}',) and not answered.tool_calls
    assert answered.invalid_calls[0].text == "[1]" and "JSON object" in answered.invalid_calls[0].error


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([("user", "ok"), ("wizard", "hi")], "Message 1.*wizard"),
        ({"role": "tool", "content": "1"}, "tool_call_id"),
        (("wizard", "hi"), "wizard"),
        ("\ud800", "lone surrogate"),
        (7, "int is not a message"),
        (b"bytes", "bytes is not a message"),
    ],
)
def test_bad_input_names_its_cause(value, cause):
    with pytest.raises(MessageError, match=cause):
        History.of(value)


def test_the_message_limit_is_enforced(monkeypatch):
    monkeypatch.setattr(chain, "MAX_MESSAGES", 2)
    with pytest.raises(LimitError):
        SHOTS.append("user", "one too many")


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_indices_behave_like_sorted_lists(outer, inner):
    indices, picks = (Indices((n, n + 1) for n in numbers) for numbers in (outer, inner))
    assert indices == sorted(outer) == [indices[n] for n in range(len(outer))]
    assert indices.complement(30) == [n for n in range(30) if n not in outer]
    assert indices.select(picks) == [n for at, n in enumerate(sorted(outer)) if at in inner]
