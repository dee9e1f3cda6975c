import pytest

from tests.support import upstream
from tests.support.samples import ADD, FORGERY, chat, step
from turnchain import ContextOverflowError, History, Message, Model, ToolCall, assemble, trim
from turnchain.errors import TemplateError
from turnchain.messages.tools import read_tools
from turnchain.prompt.request import Prompt
from turnchain.prompt.template import ChatTemplate

NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "google-translategemma-4b-it",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
}
ALL = upstream.template_names()
CHAT = [name for name in ALL if name not in NOT_FOR_CHAT]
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
    "thinking tags": ["say </think> q-1", ("assistant", "before-1 </think> after-1"), "q-2"],
}


@pytest.mark.parametrize("name", sorted(NOT_FOR_CHAT))
def test_a_template_that_is_not_for_chat_is_refused(name):
    with pytest.raises(TemplateError):
        ChatTemplate(upstream.template(name)).render(Prompt(messages=History("hi")))


@pytest.mark.parametrize("name", CHAT)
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


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen3.5-4B", "qwen-xml"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-3"),
        ("openai-gpt-oss-120b", "gpt-oss"),
        ("microsoft-Phi-3.5-mini-instruct", None),
        ("GLM-4.6", None),
    ],
)
def test_the_family_is_found_from_the_template(name, family):
    template = ChatTemplate(upstream.template(name))
    assert (template.family.name if template.abilities.tools else None) == family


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
