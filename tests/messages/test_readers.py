"""Exports of chat apps, and data sets. The samples are written here, in the shapes that each format documents."""

import base64
import html
import io
import json
import zipfile

import pytest

from tests.support.samples import png
from turnchain import History
from turnchain.errors import LimitError, SnapshotError

OSLO, ROME = {"city": "Oslo"}, {"city": "Rome"}
WEATHER = [
    ("system", "Be brief.", []),
    ("user", "Weather in Oslo? ☃", []),
    ("assistant", "", [("weather", OSLO)]),
    ("tool", "Snow.", []),
    ("assistant", "It snows.", []),
]


def node(id, parent, role, content, **more):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    return id, {"id": id, "parent": parent, "message": {"author": {"role": role}, "content": content, **more}}


def chatgpt(title="Weather"):
    instructions = {"content_type": "user_editable_context", "user_profile": "", "user_instructions": "Be brief."}
    nodes = [
        ("root", {"id": "root", "parent": None, "message": None}),
        node("s", "root", "system", ""),
        node("i", "s", "user", instructions),
        node("q", "i", "user", "Weather in Oslo? ☃"),
        node("t", "q", "assistant", {"content_type": "thoughts", "thoughts": [{"content": "Hm."}]}),
        node("c", "t", "assistant", {"content_type": "code", "text": json.dumps(OSLO)}, recipient="weather"),
        node("r", "c", "tool", {"content_type": "execution_output", "text": "Snow."}),
        node("a", "r", "assistant", "It snows.", recipient="all"),
        node("x", "q", "assistant", "An answer that was abandoned."),
    ]
    return {"title": title, "mapping": dict(nodes), "current_node": "a"}


def claude():
    steps = [
        {"type": "tool_use", "name": "weather", "input": OSLO},
        {"type": "tool_result", "name": "weather", "content": [{"type": "text", "text": "Snow."}]},
        {"type": "text", "text": "It snows."},
    ]
    messages = [
        {"uuid": "q", "parent_message_uuid": "0", "sender": "human", "text": "Weather in Oslo? ☃", "content": []},
        {"uuid": "x", "parent_message_uuid": "q", "sender": "assistant", "text": "An answer that was abandoned."},
        {"uuid": "a", "parent_message_uuid": "q", "sender": "assistant", "text": "Not shown.", "content": steps},
    ]
    return {"name": "Weather", "chat_messages": messages}


def open_webui():
    arguments, result = (html.escape(json.dumps(value)) for value in (json.dumps(OSLO), "Snow."))
    answer = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> Hm.\n</details>\n'
        f'<details type="tool_calls" done="true" id="c" name="weather" arguments="{arguments}" result="{result}">\n'
        "<summary>Tool Executed</summary>\n</details>\nIt snows."
    )
    messages = {
        "q": {"parentId": None, "role": "user", "content": "Weather in Oslo? ☃"},
        "a": {"parentId": "q", "role": "assistant", "content": answer},
        "x": {"parentId": "q", "role": "assistant", "content": "An answer that was abandoned."},
    }
    history = {"currentId": "a", "messages": messages}
    return {"chat": {"title": "Weather", "params": {"system": "Be brief."}, "history": history, "messages": []}}


def anthropic():
    messages = [
        {"role": "user", "content": "Weather in Oslo? ☃"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "weather", "input": OSLO}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "Snow."}]},
        {"role": "assistant", "content": [{"type": "text", "text": "It snows."}]},
    ]
    return {"model": "m", "system": [{"type": "text", "text": "Be brief."}], "messages": messages}


def sharegpt(call, result):
    turns = [("human", "Weather in Oslo? ☃"), call, result, ("gpt", "It snows.")]
    return {"system": "Be brief.", "conversations": [{"from": who, "value": text} for who, text in turns], "tools": ""}


def fine_tuning(arguments):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather in Oslo? ☃"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]},
        {"role": "tool", "name": "weather", "content": "Snow."},
        {"role": "assistant", "content": "It snows."},
    ]


CALL = json.dumps({"name": "weather", "arguments": OSLO})
DOCUMENTS = {
    "chatgpt": [chatgpt()],
    "claude": [claude()],
    "open webui": [open_webui()],
    "open webui, bare": [open_webui()["chat"]],
    "anthropic": anthropic(),
    "anthropic batch": {"custom_id": "1", "params": anthropic()},
    "sharegpt": [sharegpt(("function_call", CALL), ("observation", "Snow."))],
    "hermes": sharegpt(
        ("gpt", f"<tool_call>\n{CALL}\n</tool_call>"), ("tool", "<tool_response>\nSnow.</tool_response>")
    ),
    "no ids": {"messages": fine_tuning(OSLO)},
    "encoded twice": {"messages": fine_tuning(json.dumps(json.dumps(OSLO)))},
    "prompt and completion": {"prompt": fine_tuning(OSLO)[:2], "completion": fine_tuning(OSLO)[2:]},
}


def said(history):
    return [(m.role, m.content, [(call.name, call.arguments) for call in m.tool_calls]) for m in history]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", DOCUMENTS)
def test_each_format_gives_the_live_branch_with_its_tool_step(load, name, encoding):
    text = json.dumps(DOCUMENTS[name], ensure_ascii=False, indent=2).replace("\n", "\r\n")
    history = load(text.encode(encoding))
    # Claude's export has no system prompt.
    assert said(history) == WEATHER[name == "claude" :]
    assert history[-2].tool_call_id == history[-3].tool_calls[0].id


def test_lines_of_a_prompt_and_a_completion(load):
    lines = "\n".join(json.dumps({"prompt": f"{n}+1 ->", "completion": f" {n + 1}"}) for n in range(3))
    assert load(lines.encode(), conversation=2) == History(["2+1 ->", ("assistant", " 3")])


def test_results_without_ids_find_their_calls_by_name_and_then_in_order(load):
    calls = [{"name": name, "arguments": OSLO} for name in ("weather", "weather", "time")]
    results = [{"role": "tool", "name": name, "content": {"n": 1}} for name in ("time", "weather", None)]
    _, reply, *answers = load([{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": calls}, *results])
    ids = [call.id for call in reply.tool_calls]
    assert len(set(ids)) == 3 and [answer.tool_call_id for answer in answers] == [ids[2], ids[0], ids[1]]
    assert answers[0].content == '{"n":1}'


def test_one_observation_answers_parallel_calls(load):
    calls = json.dumps([{"name": "weather", "arguments": city} for city in (OSLO, ROME)])
    history = load(sharegpt(("function_call", calls), ("observation", '["Snow.", "Sun."]')))
    assert [(m.tool_call_id, m.content) for m in history[3:5]] == list(
        zip([call.id for call in history[2].tool_calls], ["Snow.", "Sun."], strict=True)
    )


def test_tags_with_no_result_after_them_stay_text(load):
    text = f"Write <tool_call>{CALL}</tool_call>"
    assert load([{"from": "gpt", "value": text}])[0].content == text


def test_what_an_anthropic_user_says_after_a_result_is_a_message_of_its_own(load):
    (body := anthropic())["messages"][2]["content"].append({"type": "text", "text": "And Rome?"})
    assert said(load(body))[3:5] == [("tool", "Snow.", []), ("user", "And Rome?", [])]


def test_pasted_text_images_and_pointers_to_files_are_kept(load):
    (export := claude())["chat_messages"][0] |= {
        "attachments": [{"file_name": "paste.txt", "extracted_content": "A long paste."}],
        "files": [{"file_name": "map.png"}],
    }
    question = load([export])[0]
    assert question.content == "A long paste.\nWeather in Oslo? ☃" and "map.png" in question.attachments[0]

    address = f"data:image/png;base64,{base64.b64encode(png('red')).decode()}"
    (export := open_webui())["chat"]["history"]["messages"]["q"]["files"] = [{"type": "image", "url": address}]
    assert load([export])[1].images == (png("red"),)

    pointer = {"content_type": "image_asset_pointer", "asset_pointer": "file-service://f"}
    (export := chatgpt())["mapping"]["q"]["message"]["content"]["parts"].insert(0, pointer)
    question = load([export])[1]
    assert question.content == "Weather in Oslo? ☃" and "file-service://f" in question.attachments[0]


def zipped(**files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(f"{name}.json", text)
    return data.getvalue()


def test_an_export_loads_from_its_archive_by_title(load):
    archive = zipped(user="{}", conversations=json.dumps([chatgpt(title) for title in ("Weather", "Twin", "Twin")]))
    assert said(load(archive, conversation="Weather")) == WEATHER
    with pytest.raises(SnapshotError, match=r"3 conversations.*0 'Weather', 1 'Twin'"):
        load(archive)
    with pytest.raises(SnapshotError, match=r"2 conversations titled 'Twin'.*: 1 'Twin', 2 'Twin'"):
        load(archive, conversation="Twin")


def test_an_archive_that_would_unpack_past_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr("turnchain.messages.snapshot.MAX_BYTES", 10_000)
    with pytest.raises(LimitError):
        load(zipped(conversations=" " * 20_000))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([chatgpt() | {"current_node": "gone"}], "'gone' is missing"),
        ({"mapping": dict([node("a", "b", "user", "?"), node("b", "a", "user", "?")]), "current_node": "a"}, "circle"),
        ({"chat_messages": [{"text": "?"}]}, "sender"),
        (sharegpt(("function_call", "weather(Oslo)"), ("observation", "Snow.")), "Message 1 is a function call"),
        ([{"role": "user", "content": "?"}, {"role": "tool", "content": "Snow."}], "no call before it"),
        (zipped(notes="[]"), "no conversations.json"),
        (zipped(conversations="[]")[:40], "ZIP archive cannot be read"),
    ],
    ids=range(7),
)
def test_a_broken_export_is_named_with_its_cause(load, data, cause):
    with pytest.raises(SnapshotError, match=f"chat.json.*{cause}"):
        load(data)
