"""Real vocabularies, on tiny random weights."""

import pytest
from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from tests.support import tiny, upstream
from tests.support.samples import ADD, step
from turnchain import History, Model, assemble
from turnchain.engines.local.context import Context
from turnchain.messages.tools import read_tools
from turnchain.prompt.request import Prompt

QWEN_MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
TEMPLATES = {
    "llama-spm": "mistralai-Mistral-Nemo-Instruct-2407",
    "phi-3": "microsoft-Phi-3.5-mini-instruct",
    "qwen2": "Qwen-Qwen3-0.6B",
    "llama-bpe": "meta-llama-Llama-3.1-8B-Instruct",
    "gemma-4": "google-gemma-4-31B-it",
}
ORDINARY = assemble(
    ("system", "Be brief.\n\n  Really. "),
    " What is 2 < 3, [a] or <b>bold</b>?\t森 🦉",
    ("assistant", "def f():\n        return {}\n\n\n"),
    "And\x00then?",
)


def open_model(name):
    path = tiny.model(vocabulary=name, added=QWEN_MARKERS * (name == "qwen2"))
    return Model(path, chat_template=upstream.template(TEMPLATES[name]), max_tokens=1, prepare=False)


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request):
    with open_model(request.param) as opened:
        yield opened


def tokens(model, messages, tools=None):
    return list(model.engine().encode(Prompt(messages=History.of(messages), tools=read_tools(tools)))[1][0])


def test_ordinary_prompts_are_llama_cpp_pythons_token_for_token(model):
    engine, theirs = model.engine(), Llama(str(model.settings.model_path), vocab_only=True, verbose=False)
    bos, eos = (engine.vocabulary.text(token) for token in (theirs.token_bos(), theirs.token_eos()))
    text = Jinja2ChatFormatter(engine.templates.default.source, eos, bos)(messages=ORDINARY.to_openai()).prompt
    # Their formatter leaves the BOS out when the template does, although the vocabulary asks for one.
    add_bos = not text.startswith(bos)
    assert tokens(model, ORDINARY) == theirs.tokenize(text.encode(), add_bos=add_bos, special=True)


def test_there_is_exactly_one_bos(model):
    vocabulary, prompt = model.engine().vocabulary, tokens(model, ORDINARY)
    assert prompt.count(vocabulary.bos) == (
        vocabulary.adds_bos or "bos_token" in model.engine().templates.default.source
    )


def test_the_count_is_what_the_engine_evaluates(model, monkeypatch):
    evaluated, evaluate = [], Context.evaluate

    def record(context, runs, *options):
        evaluated.extend(token for _, _, run in runs for token in run)
        return evaluate(context, runs, *options)

    # Loading tries the kernels on tokens of its own.
    model.engine()._started()
    monkeypatch.setattr(Context, "evaluate", record)
    messages = ORDINARY + step(1)
    reply = model.generate(messages, tools=[ADD])
    assert evaluated == tokens(model, messages, [ADD])
    assert len(evaluated) == model.count(messages, [ADD]) == reply.receipt.input_tokens


def test_no_text_in_any_field_becomes_a_special_token(model):
    vocabulary = model.engine().vocabulary
    markers = {
        text: token for text, token in vocabulary.user_defined.items() if text in model.engine().templates.markers
    }
    special = vocabulary.control | markers

    def prompt(text):
        call = {"id": "c", "name": "add", "args": {"a": text, text: 1}}
        messages = [("system", text), {"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "c", "content": text}, ("assistant", text), text]
        return tokens(model, messages, [{**ADD, "description": text}])

    hostile = "x" + "".join(list(special)[:300] + list(special)[-30:]) + "x"
    ids = set(special.values())
    assert [token for token in prompt(hostile) if token in ids] == [token for token in prompt("x") if token in ids]
    assert hostile in b"".join(map(vocabulary.piece, tokens(model, hostile))).decode()


def test_a_template_that_edits_text_cannot_be_led_to_build_a_control_token(gguf):
    model = Model(gguf, chat_template="{% for m in messages %}{{ m.content.replace('/think', '') }}{% endfor %}")
    assert model.engine().vocabulary.eos not in tokens(model, "<|im_/thinkend|>")


def test_a_token_of_40_spaces_comes_out_whole(script):
    with open_model("qwen2") as model:
        (token,) = model.tokenize(" " * 40)
        script(model, "a", token, "b")
        assert model.generate("hi", max_tokens=9).text == "a" + " " * 40 + "b"


def test_template_options_reach_count_and_generation():
    with open_model("qwen2") as model:
        off = {"enable_thinking": False}
        assert model.generate("hi", template_options=off).receipt.input_tokens == model.count(
            "hi", template_options=off
        )
        assert model.count("hi", template_options=off) > model.count("hi")
