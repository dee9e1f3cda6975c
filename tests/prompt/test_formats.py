"""Tool formats and thinking, as the templates write them and as models depart from that."""

import os
from contextlib import suppress
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support import upstream
from tests.support.formats import CHAT, NATIVE, calls_of, read, shipped, splits
from tests.support.samples import ADD
from turnchain import History, Message, Model, ToolCall
from turnchain.errors import TemplateError
from turnchain.messages.tools import read_tools
from turnchain.prompt.formats import markup
from turnchain.prompt.request import Delta, Prompt
from turnchain.prompt.template import ChatTemplate

HERMES, CODER, GEMMA, HARMONY = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it", "openai-gpt-oss-120b"
LLAMA, NEMO = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
ADDED = [("add", {"a": 2, "b": 9})]
JSON_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 9}}\n</tool_call>'
XML_CALL = "<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n9\n</parameter>\n</function>"


class Place(BaseModel):
    x: float
    tags: list[str]


class Book(BaseModel):
    """Book a trip."""

    city: str
    code: str
    nights: int
    pets: bool
    place: Place
    note: str | None = None
    seat: Literal["aisle", "window"] = "aisle"


class Switch(BaseModel):
    """Flip a switch."""

    on: bool
    side: Literal["left", "right"]


ARGUMENTS = {"city": "Zürich 森, it's {x}: </b>\n  two", "code": "007", "nights": -3, "pets": True, "note": None}
ARGUMENTS |= {"place": {"x": 1.5, "tags": ["a,b", ""]}, "seat": "window"}


def test_70_of_the_72_shipped_formats_are_native():
    assert [name for name in CHAT if shipped(name).native_tools] == NATIVE and len(NATIVE) == 70


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.slow
def test_a_call_rendered_by_the_template_parses_back_at_every_split(name):
    template, format = shipped(name), shipped(name).format
    calls = [ToolCall("Book", ARGUMENTS), ToolCall("Switch", {"on": False, "side": "left"})]
    calls = calls[: 1 + (format.between is not None)]
    results = [Message("tool", "RESULT", tool_call_id=call.id) for call in calls]
    messages = History(["QUESTION", Message("assistant", tool_calls=calls), *results])
    after = template.render(Prompt(messages=messages, tools=read_tools([Book, Switch]))).rpartition("QUESTION")[2]
    heads = [*format.openers, *(head.replace("@name@", "Book") for head in format.unannounced)]
    written = after[min(at for head in heads if (at := after.find(head)) >= 0) :].partition("RESULT")[0]
    # The turn's end and the result's markup follow, which the model does not write.
    leftover = read(template, [written], [Book, Switch]).text
    assert not any(word in leftover for word in ("Zürich", "left")) and len(leftover) < 200
    for pieces in splits(written):
        delta = read(template, pieces, [Book, Switch])
        assert (calls_of(delta), delta.invalid_calls) == ([(call.name, call.arguments) for call in calls], ())


FORCED = [HERMES, CODER, GEMMA, HARMONY, LLAMA, NEMO, "GLM-4.6", "Kimi-K2-Instruct", "Kimi-K3", "LFM2-8B-A1B"]
FORCED += ["deepseek-ai-DeepSeek-V4", "meetkai-functionary-medium-v3.2", "microsoft-Phi-3.5-mini-instruct"]


@pytest.mark.parametrize("name", FORCED)
@pytest.mark.slow
def test_a_forced_call_is_valid_in_every_kind_of_format(starter, name):
    # The model knows none of these formats, so the grammar alone makes the call valid.
    with Model(starter, chat_template=upstream.template(name), temperature=0, max_tokens=200, prepare=False) as model:
        options = {"template_options": {"enable_thinking": False, "thinking": False}, "parallel_tool_calls": False}
        reply = model.generate("Flip it.", tools=[Switch], tool_choice="any", **options)
    (call,) = reply.tool_calls
    assert (call.name, reply.text, reply.state) == ("Switch", "", "complete")
    assert Switch(**call.arguments).model_dump() == call.arguments


@pytest.mark.parametrize(
    ("name", "rendered", "reply", "thinking"),
    [
        ("Qwen3.5-4B", "<think>\n", f"Hmm.\n\n<tool_call>\n{XML_CALL}\n</tool_call>", "Hmm."),
        ("Qwen3.5-4B", "<think>\n", f"Hmm.\n<tool_call>\n{XML_CALL}\n</tool_call>\n</think>\n", "Hmm."),
        (GEMMA, "", "<|channel>thought\nHmm.<|tool_call>call:add{a:2,b:9}<tool_call|>", "Hmm."),
        (GEMMA, "", '<|tool_call>call:add{<|"|>a<|"|>:2,"b": 9}<tool_call|>', ""),
        (CODER, "", XML_CALL, ""),
        (CODER, "", f"{XML_CALL}\n</tool_call>", ""),
        (HARMONY, "", '<|channel|>analysis to=functions.add <|constrain|>json<|message|>{"a":2,"b":9}', ""),
        (HARMONY, "", ' to=functions.add<|channel|>analysis code<|message|>{"a":2,"b":9}', ""),
        (
            HARMONY,
            "",
            "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 2, "b": 9}',
            "Hmm.",
        ),
        (HERMES, "", '<tool_call>{"arguments": {"a": 2, "b": 9}, "name": "add"}</tool_call>', ""),
        (HERMES, "", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 2, \\"b\\": 9}"}', ""),
        (LLAMA, "", '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 2, "b": 9}}', ""),
        (NEMO, "", '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 2, "b": 9}}]', ""),
        ("LFM2-8B-A1B", "", "<|tool_call_start|>[add(b=9,a=2)]<|tool_call_end|>", ""),
    ],
)
def test_what_models_write_beyond_their_template_is_the_call(name, rendered, reply, thinking):
    for pieces in splits(reply):
        delta = read(shipped(name), pieces, [ADD], rendered)
        assert (calls_of(delta), delta.text, delta.thinking, delta.invalid_calls) == (ADDED, "", thinking, ())


@pytest.mark.parametrize("answer", ["11", JSON_CALL])
def test_a_call_that_is_only_thought_about_stays_thinking(answer):
    thought = f"I could write {JSON_CALL}, or\nuse <tool_call> later."
    for pieces in splits(f"<think>{thought}</think>\n{answer}"):
        delta = read(shipped(HERMES), pieces, [ADD])
        assert (delta.thinking, delta.text or calls_of(delta)) == (thought, "11" if answer == "11" else ADDED)


def test_a_format_that_nobody_has_listed_is_read_off_its_template_and_streams():
    template = ChatTemplate(
        "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
        "[CALL]{{ c.function.name }} {{ c.function.arguments | tojson }}[/CALL]{% endfor %}[END]{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    reader = template.reader(Prompt(tools=read_tools([ADD])), "", id_seed="")
    streamed = sum(map(reader.feed, 'Sure. [CALL]add {"a": 2, "b": 9}[/CALL]'), Delta())
    assert (template.native_tools, streamed.text, calls_of(streamed)) == (True, "Sure.", ADDED)


@pytest.mark.parametrize(
    ("name", "reply", "called", "error"),
    [
        (HERMES, JSON_CALL.replace("add", "erase"), "erase", "No tool is named 'erase'"),
        (HERMES, JSON_CALL.replace("2", '"two"'), "add", "a: 'two' is not of type 'integer'"),
        (HERMES, JSON_CALL.replace("2", "2.5"), "add", "a: 2.5 is not of type 'integer'"),
        (HERMES, JSON_CALL.replace('"b"', '"a"'), "add", "cannot be read"),
        (HERMES, JSON_CALL.replace("2", '"\\ud83d"'), "add", "lone surrogate"),
        (HERMES, JSON_CALL.replace("2", "[" * 5000 + "]" * 5000), "add", "cannot be read"),
        (HERMES, "<tool_call>oops", "", "cannot be read"),
        (LLAMA, '{"name": "erase", "parameters": {}}', "erase", "No tool is named"),
        (HARMONY, '<|channel|>analysis to=browser.open code<|message|>{"id": 1}', "", "cannot be read"),
        (CODER, XML_CALL.replace("9\n</parameter>", "9"), "add", "cannot be read"),
    ],
    ids=range(10),
)
def test_a_bad_call_is_invalid_and_neither_good_nor_text(name, reply, called, error):
    for pieces in ([reply], list(reply)):
        delta = read(shipped(name), pieces, [ADD])
        (invalid,) = delta.invalid_calls
        assert (delta.text, delta.tool_calls, invalid.name) == ("", (), called) and error in invalid.error


def test_a_good_call_after_an_unreadable_one_is_found():
    delta = read(shipped(HERMES), list(JSON_CALL.replace("}}", "") + "\n" + JSON_CALL), [ADD])
    assert (calls_of(delta), [call.name for call in delta.invalid_calls]) == (ADDED, ["add"])


def test_null_for_an_optional_argument_leaves_it_out_unless_it_may_be_null():
    arguments = '{"city": "", "code": "", "nights": 1, "pets": true, "place": {"x": 1, "tags": []}, '
    reply = '<tool_call>{"name": "Book", "arguments": ' + arguments + '"note": null, "seat": null}}</tool_call>'
    ((_, given),) = calls_of(read(shipped(HERMES), [reply], [Book]))
    assert given["note"] is None and "seat" not in given


@pytest.mark.parametrize(
    ("name", "reply", "text", "thinking"),
    [
        (LLAMA, '{"name": "Ann"}', '{"name": "Ann"}', ""),
        (CODER, "#include <functional>", "#include <functional>", ""),
        ("meetkai-functionary-medium-v3.2", "all\n{}\n>>> 1 + 1", "{}\n>>> 1 + 1", ""),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>11",
            "11",
            "Hmm.",
        ),
    ],
)
def test_text_that_looks_a_little_like_a_call_is_text(name, reply, text, thinking):
    assert read(shipped(name), list(reply), [ADD]) == Delta(text=text, thinking=thinking)


def test_a_call_with_no_opener_can_follow_text():
    delta = read(shipped("meetkai-functionary-medium-v3.2"), list('all\nOne moment.>>>add\n{"a": 2, "b": 9}'), [ADD])
    assert (delta.text, calls_of(delta)) == ("One moment.", ADDED)


def test_a_prompt_can_open_the_thinking_and_a_later_tag_is_text():
    delta = read(shipped(HERMES), ["\nhm", "m\n</think>\n\na <think> b"], rendered="<think>")
    assert delta == Delta(text="a <think> b", thinking="hmm")


def written_reply(template):
    """A prompt, and a reply that thinks as the template writes it. None if it leaves thinking out."""
    question = {"role": "user", "content": "QUESTION"}
    answer = {"role": "assistant", "content": "ANSWER", "reasoning_content": "MUSING", "thinking": "MUSING"}
    options = {"bos_token": "", "eos_token": "", "strftime_now": str, "enable_thinking": True}
    with suppress(TemplateError):
        prompt, whole = (
            template._run(
                messages=messages, add_generation_prompt=len(messages) == 1, reasoning_effort="high", **options
            )
            for messages in ([question], [question, answer])
        )
        if "MUSING" in whole and "ANSWER" in whole:
            start = whole.index("MUSING")
            if template.stage(prompt) != "in thought":
                start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
            return prompt, whole[start : whole.index("ANSWER")] + "ANSWER"


def test_every_template_that_writes_thinking_has_it_read_back_apart():
    results = {}
    # Qwen3-ASR puts a language's name where thinking would stand.
    for name in set(CHAT) - {"Qwen3-ASR"}:
        if found := written_reply(shipped(name)):
            results[name] = read(shipped(name), list(found[1]), rendered=found[0])
    assert len(results) > 20
    assert {name: got for name, got in results.items() if got != Delta(text="ANSWER", thinking="MUSING")} == {}


@pytest.mark.parametrize("name", ["Kimi-K3", "Cohere2MoE", "upstage-Solar-Open-100B", "tencent-Hy3"])
@pytest.mark.slow
def test_a_schema_follows_the_frame_that_the_prompt_leaves_open(starter, name):
    options = {"thinking": False, "enable_thinking": False, "reasoning": False}
    with Model(starter, chat_template=upstream.template(name), temperature=0, max_tokens=60, prepare=False) as model:
        no_thinking = dict.fromkeys(model.tokenize("think"), -100)
        reply = model.generate("Flip it.", schema=Switch, template_options=options, logit_bias=no_thinking)
    assert reply.parsed == Switch.model_validate_json(reply.text)


@pytest.mark.parametrize("name", FORCED)
@given(st.data())
def test_any_reply_reads_the_same_however_it_is_split(name, data):
    template, format = shipped(name), shipped(name).format
    parts = [part for form in format.forms[:3] for part in markup.SLOT.split(form)[::2]]
    parts += [format.start, format.between or "", format.end, format.arguments.markup, *template.thinking.markup]
    parts += ["add", '{"a": 1, "b": 2}', "{}", " ", "\n", "text", "<", "]", "0"]
    pieces = data.draw(st.lists(st.sampled_from(parts), max_size=14))
    whole = read(template, ["".join(pieces)], [ADD])
    assert read(template, pieces, [ADD]) == whole == read(template, list("".join(pieces)), [ADD])


@given(st.lists(st.text("ENDab <", max_size=4)))
def test_plain_text_is_kept_up_to_the_stop_string(pieces):
    assert read(shipped(HERMES), pieces, stop=["END"]).text == "".join(pieces).partition("END")[0]
