import json
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.load import dumpd
from langchain_core.messages import AIMessageChunk, HumanMessage, ToolMessage, messages_to_dict

from tests.messages.test_snapshot import messages, values
from tests.support.samples import SHOTS, step
from turnchain import History, assemble
from turnchain.errors import IntegrityError, LimitError, SnapshotError


def chat_store(**histories):
    """What SimpleChatStore writes. Its own dump fails on pydantic 2.14."""
    store = {key: [m.model_dump(mode="json") for m in history.to_llamaindex()] for key, history in histories.items()}
    return {"store": store, "class_name": "SimpleChatStore"}


CHAT = assemble(("system", 'Reply like {"ok": true}'), SHOTS, "Add 🦉 森\r\n", step(2, "11"), ("assistant", "11"))
LANGCHAIN = CHAT.to_langchain()
LANGCHAIN[3] = HumanMessage([{"type": "text", "text": CHAT[3].content}], id="lc_1")
LANGCHAIN[5] = ToolMessage("11", tool_call_id="c2-0", name="add")
LANGCHAIN[6] = AIMessageChunk("11")
DOCUMENTS = {
    "snapshot": json.loads(CHAT.to_json()),
    "openai": CHAT.to_openai(),
    "request body": {"model": "m", "messages": CHAT.to_openai(), "temperature": 0},
    "batch line": {"custom_id": "1", "body": {"messages": CHAT.to_openai()}},
    "dumpd": dumpd(LANGCHAIN),
    "messages_to_dict": messages_to_dict(LANGCHAIN),
    "chat store": chat_store(u=CHAT),
    "memory buffer": {
        "chat_store": chat_store(chat_history=CHAT),
        "chat_store_key": "chat_history",
        "token_limit": 3000,
    },
}
SAVED_AS = {
    "compact": lambda document: json.dumps(document, ensure_ascii=False).encode(),
    "bom": lambda document: json.dumps(document, ensure_ascii=False).encode("utf-8-sig"),
    "indented crlf": lambda document: (json.dumps(document, indent=4) + "\n").replace("\n", "\r\n").encode(),
    "powershell": lambda document: json.dumps(document, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("style", SAVED_AS)
@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_format_however_saved_gives_one_hash(load, name, style):
    assert load(SAVED_AS[style](DOCUMENTS[name])).sha256 == CHAT.sha256


def test_json_lines_of_messages(load):
    assert load("\r\n\r\n".join(map(json.dumps, CHAT.to_openai())).encode()) == CHAT


def test_sharegpt(load):
    turns = [{"from": "human", "value": "Name a color."}, {"from": "gpt", "value": "Blue."}]
    assert load([{"id": "a", "system": "s", "conversations": turns}]) == assemble(("system", "s"), SHOTS)


def test_a_file_with_several_conversations_says_so_and_lets_you_choose(load):
    store = chat_store(ann=CHAT, bo=SHOTS)
    with pytest.raises(SnapshotError, match=r"2 conversations.*'ann', 'bo'"):
        load(store)
    assert load(store, conversation="bo") == load(store, conversation=1) == SHOTS
    lines = "\n".join(json.dumps({"messages": history.to_openai()}) for history in (CHAT, SHOTS)).encode()
    assert load(lines, conversation=1) == SHOTS
    with pytest.raises(SnapshotError, match="no conversation 2"):
        load(lines, conversation=2)


def test_nothing_that_a_file_names_is_imported(load):
    named = {"lc": 1, "type": "constructor", "id": ["this", "s"], "kwargs": {"type": "human", "content": "hi"}}
    assert load([named]) == History("hi")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        ('[{"role":"user","content":"café"}]'.encode("cp1252"), "Save the file as UTF-8"),
        (b'[{"role":"user","content":"a"},\n]', "trailing comma.*line 1"),
        (b'[{"role":"user","content":"a"}, {"speaker":"b"}]', "Message 1"),
        (b'{"name": "package"}', "no list of messages"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(load, data, cause):
    with pytest.raises(SnapshotError, match=f"chat.json.*{cause}"):
        load(data)


@pytest.mark.parametrize("levels", [300, 5000, 200_000])
def test_deep_nesting_is_refused_even_in_a_field_that_is_only_copied(load, levels):
    saved = (Path(__file__).parents[1] / "data" / "saved_v1.json").read_bytes()
    deep = b'"deep":' + b"[" * levels + b"]" * levels + b',"total_s"'
    with pytest.raises(LimitError, match="nested too deeply"):
        load(saved.replace(b'"total_s"', deep, 1))


keys = st.sampled_from(
    "role content messages type data kwargs lc blocks tool_calls function name store from value schema_version "  # noqa: SIM905
    "turnchain_file marks snapshot additional_kwargs response_metadata receipt system block_type text mapping "
    "chat_messages history prompt completion conversations parent current_node author sender".split()
)
message_like = st.recursive(
    values | st.sampled_from(["user", "assistant", "tool", "ai", "text", "image", "tool_call", 1, 2]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=5),
)


@given(
    document=message_like
    | st.binary()
    | st.lists(
        st.fixed_dictionaries(
            {"role": st.just("assistant")},
            optional=dict.fromkeys(["content", "tool_calls", "name", "blocks"], message_like),
        )
    )
)
def test_any_file_loads_or_gives_our_error(load, document):
    try:
        history = load(document)
    except SnapshotError:
        return
    assert History.from_json(history.to_json()) == history


@given(st.lists(messages, max_size=5))
def test_save_and_openai_export_round_trip(tmp_path, load, given_messages):
    (history := History.raw(given_messages)).save(tmp_path / "saved.json")
    assert [(m, m.marks()) for m in History.load(tmp_path / "saved.json")] == [(m, m.marks()) for m in history]
    assert load(history.to_openai()) == history


def test_an_edited_file_is_noticed(tmp_path):
    SHOTS.save(path := tmp_path / "chat.json")
    path.write_text(path.read_text().replace("Blue", "Red"))
    with pytest.raises(IntegrityError, match="edited"):
        History.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    SHOTS.save(path := tmp_path / "chat.json")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError):
        CHAT.save(path)
    assert History.load(path) == SHOTS
    assert list(tmp_path.iterdir()) == [path]


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "big.json").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(LimitError, match="256 MiB"):
        History.load(path)


def test_a_version_1_file_opens_with_all_its_marks():
    history = History.load(Path(__file__).parents[1] / "data" / "saved_v1.json")
    assert [m.pinned for m in history] == [True, True, False, False]
    assert history[-1].partial
    assert history[-1].receipt.messages_sha256 == SHOTS.sha256
