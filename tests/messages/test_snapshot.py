import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import SHOTS, step
from turnchain import History, Message, ToolCall
from turnchain.errors import LimitError, SnapshotError

V1 = (
    '{"schema_version":1,"messages":[{"role":"user","content":"Name a color."},{"role":"assistant","content":"Blue."}]}'
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
calls = st.builds(ToolCall, st.text(min_size=1), st.dictionaries(st.text(), values, max_size=3))
messages = st.one_of(
    st.builds(Message, st.sampled_from(["system", "user", "assistant"]), st.text(), name=st.none() | st.text()),
    st.builds(Message, st.just("assistant"), st.text(), tool_calls=st.tuples(calls)),
    st.builds(Message, st.just("tool"), st.text(), tool_call_id=st.text(), pinned=st.booleans()),
)


def test_version_1_is_the_comfyui_packs_bytes_and_hash():
    assert SHOTS.to_json() == SHOTS.to_json(portable=True) == V1
    assert SHOTS.sha256 == "9405c38603909eb07712acae84a87aa6b312a640b254accab423068b960f2393"
    assert History().sha256 == "0c6a35509a3b0c55a295fe39b644b579e83ad2ed60867523fa63f557b89317be"
    assert '"森 🦉\\n"' in History("森 🦉\n").to_json()


def test_version_2_has_fixed_bytes():
    assert History(step(2, "2")).to_json() == (
        '{"schema_version":2,"messages":[{"role":"assistant","content":"","tool_calls":'
        '[{"id":"c2-0","name":"add","arguments":{"a":2,"b":0}}]},{"role":"tool","content":"2","tool_call_id":"c2-0"}]}'
    )


@given(st.lists(messages, max_size=6), st.integers(0, 70))
def test_snapshots_round_trip_and_every_prefix_hashes_its_own_json(tail, plain):
    history = History.raw(["plain"] * plain + tail)
    assert list(History.from_json(history.to_json())) == list(history)
    for length in range(len(history), -1, -1):
        assert history[:length].sha256 == hashlib.sha256(history[:length].to_json().encode()).hexdigest()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (V1.replace('"role":"user"', '"role":"user","role":"user"'), "duplicate key 'role'"),
        (V1.replace('"Blue."', "NaN"), "NaN"),
        (V1.replace("Blue.", "\\ud800"), "lone surrogate"),
        (V1.replace(":1,", ":4,"), "version 4 is unknown"),
        (V1.replace(":1,", ":true,"), "version True is unknown"),
        (V1.replace(":1,", ":2,"), "Set schema_version to 1"),
        (V1.replace("Blue.", ""), "non-empty text"),
        (V1.replace('"assistant"', '"system"'), "system first"),
        (V1.replace('"Blue."', '"Blue.","extra":1'), "role and content"),
        (V1[:-5], "Not valid JSON"),
        ("[]", "exactly the keys"),
    ],
)
def test_a_malformed_snapshot_names_its_fault(text, cause):
    with pytest.raises(SnapshotError, match=cause):
        History.from_json(text)


@pytest.mark.parametrize("history", [["x"] * 129, ["x" * 262_145], ["森" * 200_000] * 2, step(1), [""]])
def test_portable_refuses_what_the_pack_refuses(history):
    with pytest.raises(SnapshotError, match="portable"):
        History(history).to_json(portable=True)


def test_portable_takes_the_packs_largest():
    assert History.from_json(History(["x"] * 127 + ["x" * 262_144]).to_json(portable=True))[-1].content == "x" * 262_144


def test_deep_nesting_is_refused():
    with pytest.raises(LimitError):
        History.from_json("[" * 100_000)
    with pytest.raises(LimitError):
        ToolCall("f", '{"a":' * 100 + "1" + "}" * 100)
