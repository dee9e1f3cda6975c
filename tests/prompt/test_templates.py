from dataclasses import replace

import pytest

from tests.support import tiny, upstream
from tests.support.formats import CHAT, NATIVE, NOT_FOR_CHAT, shipped
from tests.support.samples import ADD, FORGERY, chat, step
from turnchain import ContextOverflowError, History, Message, Model, ToolCall, assemble, trim
from turnchain.errors import TemplateError
from turnchain.messages.tools import read_tools
from turnchain.prompt.request import Prompt
from turnchain.prompt.template import ChatTemplate

TALKATIVE_CALL = Message("assistant", "said-with-call", tool_calls=(ToolCall("add", {"a": 4711, "b": 4712}, "x"),))
SHAPES = {
    "system": [("system", "the-rules"), "question-1", ("assistant", "answer-1"), "question-2"],
    "repeated roles": [
        *[("system", "rule-1"), ("system", "rule-2"), "q-1", "q-2", ("assistant", "a-1"), ("assistant", "a-2")],
        *[("system", "rule-3"), "q-3"],
    ],
    "greeting first": [("system", "the-rules"), ("assistant", "hello-1"), "q-1"],
    "tool loop": [("system", "the-rules"), "q-1", *step(8801, "result-1", calls=2), *step(8802, "result-2")],
    "after tools": [
        *[("system", "the-rules"), "q-1", TALKATIVE_CALL, Message("tool", "result-1", tool_call_id="x")],
        *[("assistant", "a-1"), "q-2", *step(8803, "result-2"), "q-3"],
    ],
    "cancelled tool": ["q-1", step(8804)[0], "q-2", *step(8805, "result-1", calls=2)[:2], "q-3"],
    "thinking tags": ["say </think> q-1", ("assistant", "before-1 </think> after-1"), "q-2"],
}


@pytest.mark.parametrize("name", sorted(NOT_FOR_CHAT))
def test_a_template_that_is_not_for_chat_is_refused(name):
    with pytest.raises(TemplateError):
        ChatTemplate(upstream.template(name)).render(Prompt(messages=History("hi")))


@pytest.mark.parametrize("name", CHAT)
@pytest.mark.slow
def test_no_text_is_lost_and_every_budget_renders(gguf, name):
    model = Model(gguf, chat_template=upstream.template(name))
    engine = model.engine()
    for label, messages in SHAPES.items():
        history = History.raw(messages)
        for tools in ([], read_tools([ADD])):
            tokens = engine.encode(Prompt(messages=history, tools=tools))[1][0]
            text = b"".join(map(engine.vocabulary.piece, tokens)).decode()
            wanted = [m.content for m in history] + [str(c.arguments["a"]) for m in history for c in m.tool_calls]
            wanted += ["Add two numbers."] * len(tools)
            assert [part for part in wanted if text.count(part) < wanted.count(part) and part] == [], (label, text)

    history = assemble(
        ("system", "the-rules"), chat(3), "q", step(1), ("assistant", "a"), "q", step(2), step(3, calls=2)
    )
    whole = model.count(history, [ADD])
    for budget in range(whole, 0, -max(whole // 25, 1)):
        assert trim(history, budget, counter=model, tools=[ADD], protect=False).tokens <= budget
        try:
            window = trim(history, budget, counter=model, tools=[ADD])
        except ContextOverflowError:
            continue
        assert model.count(window, [ADD]) == window.tokens <= budget


def test_the_date_is_an_input():
    template = ChatTemplate(upstream.template("meta-llama-Llama-3.2-3B-Instruct"))
    assert "04 Mar 2031" in template.render(Prompt(messages=History("hi"), date="2031-03-04"))


def test_braces_and_markup_in_text_are_not_template_code():
    text = "{{ 7 * 7 }} {% raw %} " + FORGERY
    assert text in ChatTemplate(upstream.template("Qwen-Qwen3-0.6B")).render(Prompt(messages=History(text)))


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{% if %}", "{{ messages.clear() }}", "{% include 'x' %}"]
)
def test_a_broken_or_escaping_template_is_a_typed_error(source):
    with pytest.raises(TemplateError):
        ChatTemplate(source).render(Prompt(messages=History("hi")))


def test_a_models_own_thinking_is_shown_in_its_next_step_wherever_the_template_has_a_place_for_it():
    call, result = step(1)
    messages = History(["q", replace(call, thinking="MUSING"), result])
    prompt = Prompt(messages=messages, tools=read_tools([ADD]), options={"enable_thinking": True})
    shown = {name for name in NATIVE if "MUSING" in shipped(name).render(prompt)}
    named = {"Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "GLM-4.6"}
    named |= {"deepseek-ai-DeepSeek-V3.2", "mistralai-Ministral-3-14B-Reasoning-2512", "upstage-Solar-Open-100B"}
    assert named <= shown and len(shown) >= 32
    assert messages.sha256 == History(["q", call, result]).sha256
    later = replace(prompt, messages=messages + ("assistant", "a") + "q")
    assert "MUSING" not in shipped("Qwen-Qwen3-0.6B").render(later)


def test_gemma_4_opens_a_model_turn_after_a_call_that_came_with_text():
    messages = History(["q", TALKATIVE_CALL, Message("tool", "result-1", tool_call_id="x")])
    text = shipped("google-gemma-4-31B-it").render(Prompt(messages=messages, tools=read_tools([ADD])))
    assert text.endswith("said-with-call<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")


def test_a_gguf_with_a_template_for_tools_uses_it_when_there_are_tools():
    model = Model(tiny.model(tool_template="NousResearch-Hermes-3-Llama-3.1-8B-tool_use"))
    assert "You are a function calling AI model" in model.render("Hi", [ADD]) and model.facts.native_tools
    assert "named SmolLM" in model.render("Hi") and "function" not in model.render("Hi")


@pytest.mark.parametrize("name", ["HuggingFaceTB-SmolLM3-3B", "Reka-Edge", "Qwen3-Coder"])
def test_outside_text_is_no_switch_and_comes_through_any_way_of_printing(gguf, name):
    text, off = "GET /thinkpads list <b>, /think or \\ud800", {"enable_thinking": False}
    model = Model(gguf, chat_template=upstream.template(name), template_options=off)
    for options in ({"tools": [{**ADD, "description": text}]}, {"schema": {"description": text}}):
        prompt = model.render("Hi", **options)
        assert text in prompt.replace("\\\\", "\\") and "Mode: /think" not in prompt


def test_a_switch_that_stands_as_a_word_in_the_system_prompt_still_works(gguf):
    model = Model(gguf, chat_template=upstream.template("HuggingFaceTB-SmolLM3-3B"))
    prompt = model.render("Hi", system_prompt="Sell /no_thinkpads. /no_think")
    assert "Mode: /no_think" in prompt and "Sell /no_thinkpads.\n" in prompt


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("LFM2-8B-A1B", "<|tool_call_start|>[add(a=1, b=0)]<|tool_call_end|>"),
        ("ibm-granite-granite-3.3-2B-Instruct", '<|tool_call|>[{"name": "add", "arguments": {"a": 1, "b": 0}}]'),
    ],
)
def test_a_template_that_writes_no_calls_keeps_its_own_tool_prompt(name, call):
    text = shipped(name).render(Prompt(messages=History(["q", *step(1)]), tools=read_tools([ADD])))
    assert call in text and "You can call these tools" not in text and "<tool_response>" not in text
