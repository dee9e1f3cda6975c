import os
from contextlib import suppress
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support import upstream
from turnchain import History, Message, Model, ToolCall
from turnchain.errors import TemplateError
from turnchain.messages.tools import read_tools
from turnchain.prompt.families import FAMILIES, THINKING
from turnchain.prompt.reader import ReplyReader
from turnchain.prompt.request import Prompt
from turnchain.prompt.template import ChatTemplate

# Each template, and the token at which its model stops after a call.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "meta-llama-Llama-3.3-70B-Instruct": "<|eot_id|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "openai-gpt-oss-120b": "<|call|>",
}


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


ARGUMENTS = {"city": 'Zürich "森", {x}: </b>\n  two', "code": "007", "nights": -3, "pets": True, "note": None}
ARGUMENTS |= {"place": {"x": 1.5, "tags": ["a,b", ""]}, "seat": "window"}


def read(pieces, **options):
    reader = ReplyReader(**options)
    deltas = [*map(reader.feed, pieces), reader.finish(complete=True)]
    calls = [(call.name, call.arguments) for delta in deltas for call in delta.tool_calls]
    return "".join(d.text for d in deltas), "".join(d.thinking for d in deltas), calls


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_rendered_by_the_template_parses_back_at_every_split(name):
    template = ChatTemplate(upstream.template(name), eos="</s>")
    calls = [ToolCall("Book", ARGUMENTS), ToolCall("Switch", {"on": False, "side": "left"})]
    calls = calls[: 1 + (template.family.between is not None)]
    results = [Message("tool", "done", tool_call_id=call.id) for call in calls]
    prompt = Prompt(
        messages=History(["QUESTION", Message("assistant", tool_calls=calls), *results]),
        tools=read_tools([Book, Switch]),
    )
    assert template.abilities.tools
    after = template.render(prompt).rpartition("QUESTION")[2]
    start = min(
        at
        for opener in (*template.family.openers, '{"name": "Book"', " to=functions.")
        if (at := after.find(opener)) >= 0
    )
    reply = after[start:].partition(TEMPLATES[name])[0]
    options = {"family": template.family, "thinking": template.thinking, "tools": prompt.callable_tools}
    for pieces in [list(reply), *([reply[:at], reply[at:]] for at in range(len(reply)))]:
        assert read(pieces, **options) == ("", "", [(call.name, call.arguments) for call in calls])


@pytest.mark.parametrize("name", [*TEMPLATES, "microsoft-Phi-3.5-mini-instruct"])
def test_a_forced_call_is_valid_in_every_familys_format(gguf, name):
    # The model knows none of these formats, so the grammar alone makes the call valid.
    with Model(gguf, chat_template=upstream.template(name), temperature=0, max_tokens=120, prepare=False) as model:
        options = {"template_options": {"enable_thinking": False}, "parallel_tool_calls": False}
        reply = model.generate("Flip it.", tools=[Switch], tool_choice="any", **options)
    (call,) = reply.tool_calls
    assert (call.name, reply.text, reply.state) == ("Switch", "", "complete")
    assert Switch(**call.arguments).model_dump() == call.arguments


@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "mistralai-Mistral-Nemo-Instruct-2407"]
)
def test_the_grammar_accepts_what_the_template_writes_and_no_wrong_type(gguf, name):
    engine = Model(gguf, chat_template=upstream.template(name)).engine()
    engine.template._constants["eos_token"] = "</s>"

    class Trip(BaseModel):
        city: str
        nights: int
        note: str | None = None
        place: Place

    def accepted(nights):
        call = ToolCall("Trip", {"city": "Oslo", "nights": nights, "place": {"tags": ["a"], "x": 1.5}})
        prompt = Prompt(
            messages=History(["QUESTION", Message("assistant", tool_calls=[call])]), tools=read_tools([Trip])
        )
        prompt.tools[0]["function"]["parameters"]["$defs"]["Place"]["properties"] = dict(
            sorted(Place.model_json_schema()["properties"].items())
        )
        after = engine.template.render(prompt).rpartition("QUESTION")[2]
        text = after[after.index(engine.template.family.openers[0]) :].partition(TEMPLATES[name])[0]
        return engine._grammars.constraint(prompt, "").begin(text.replace(', "id": "' + call.id + '"', ""))

    assert accepted(3) and not accepted("three")


def test_gpt_oss_channels_come_apart():
    harmony, family = THINKING[0], next(family for family in FAMILIES if family.name == "gpt-oss")
    thought = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    assert read(list(thought + "<|channel|>final<|message|>11"), thinking=harmony) == ("11", "Hmm.", [])
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}'
    assert read(list(thought + call), thinking=harmony, family=family, tools={"f": {}}) == (
        "",
        "Hmm.",
        [("f", {"a": 1})],
    )


def test_json_that_names_no_tool_is_text_for_llama_3():
    family = next(family for family in FAMILIES if family.name == "llama-3")
    assert read(list('{"name": "Ann"}'), family=family, tools={"f": {}}) == ('{"name": "Ann"}', "", [])


def test_a_prompt_can_open_the_thinking_and_a_later_tag_is_text():
    assert read(["\nhm", "m\n</think>\n\na <think> b"], in_thought=True) == ("a <think> b", "hmm", [])


def written_reply(template):
    """A reply that thinks, from the end of its prompt on, as the template writes it. None if it leaves thinking out."""
    question = {"role": "user", "content": "QUESTION"}
    answer = {"role": "assistant", "content": "ANSWER", "reasoning_content": "MUSING", "thinking": "MUSING"}
    options = {
        "bos_token": "",
        "eos_token": "",
        "strftime_now": str,
        "enable_thinking": True,
        "reasoning_effort": "high",
    }
    with suppress(TemplateError):
        prompt, whole = (
            template._render(messages=messages, add_generation_prompt=len(messages) == 1, **options)
            for messages in ([question], [question, answer])
        )
        if "MUSING" in whole and "ANSWER" in whole:
            start = whole.index("MUSING")
            if template.stage(prompt) != "in thought":
                start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
            return template.stage(prompt), whole[start : whole.index("ANSWER")] + "ANSWER"


def test_every_template_that_writes_thinking_has_it_read_back_apart():
    results = {}
    # Qwen3-ASR puts a language's name where thinking would stand.
    for name in set(upstream.template_names()) - {"Qwen3-ASR"}:
        if found := written_reply(template := ChatTemplate(upstream.template(name))):
            results[name] = read(list(found[1]), thinking=template.thinking, in_thought=found[0] == "in thought")
    assert len(results) > 20
    assert {name: result for name, result in results.items() if result != ("ANSWER", "MUSING", [])} == {}


@pytest.mark.parametrize("name", ["Kimi-K3", "Cohere2MoE", "upstage-Solar-Open-100B", "tencent-Hy3"])
def test_a_schema_follows_the_frame_that_the_prompt_leaves_open(gguf, name):
    options = {"thinking": False, "enable_thinking": False, "reasoning": False}
    with Model(gguf, chat_template=upstream.template(name), temperature=0, max_tokens=60, prepare=False) as model:
        no_thinking = dict.fromkeys(model.tokenize("think"), -100)
        reply = model.generate("Flip it.", schema=Switch, template_options=options, logit_bias=no_thinking)
    assert reply.parsed == Switch.model_validate_json(reply.text)


def test_a_malformed_call_stays_as_text():
    assert read(["<tool_call>oops"], family=FAMILIES[0], tools={"f": {}}) == ("<tool_call>oops", "", [])


MARKUP = [*{part for family in FAMILIES for form in family.forms for part in family.slots(form) if part}]
MARKUP += ["<think>", "</think>", "f", '{"a": 1}', "{}", " ", "\n", "text", "<", "]", ", ", "[TOOL_CALLS][", '<|"|>']


@given(st.sampled_from(FAMILIES), st.lists(st.sampled_from(MARKUP), max_size=14))
def test_any_reply_reads_the_same_however_it_is_split(family, pieces):
    options = {"family": family, "tools": {"f": {}}}
    assert read(pieces, **options) == read(["".join(pieces)], **options) == read(list("".join(pieces)), **options)


@given(st.lists(st.text("ENDab <", max_size=4)))
def test_plain_text_is_kept_up_to_the_stop_string(pieces):
    assert read(pieces, stop=["END"])[0] == "".join(pieces).partition("END")[0]
