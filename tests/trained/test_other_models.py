"""SmolVLM for images and, once fetched, SmolLM3 for thinking with tools and SmolLM2 for the generic format."""

from contextlib import ExitStack

import pytest

from tests.conftest import trained_model
from tests.support import trained
from tests.support.samples import STRIP, png
from turnchain import Model

pytestmark = pytest.mark.trained
CITY = {"city": {"type": "string", "description": "The city to get the weather for"}}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city", "parameters": {"properties": CITY}}
QUESTION = "Hello! How is the weather today in Copenhagen?"


@pytest.fixture(params=["local", "server"])
def open_model(request, llama_server):
    with ExitStack() as stack:

        def start(name, projector=None):
            source = {"model_path": trained_model(name), "mmproj_path": projector, "prepare": False}
            if request.param == "server":
                arguments = [
                    "-m",
                    source["model_path"],
                    "-c",
                    2048,
                    "-np",
                    1,
                    *(["--mmproj", projector] * bool(projector)),
                ]
                source = {"base_url": stack.enter_context(llama_server(*arguments)).url}
            return stack.enter_context(Model(**source, n_ctx=2048, temperature=0))

        yield start


def test_an_image_stands_where_the_template_puts_it_and_is_seen(open_model):
    model, options = (
        open_model("smolvlm", trained.projector_path("smolvlm")),
        {"images": [png("red", STRIP)], "max_tokens": 12},
    )
    assert (
        model.render("What color is this?", **options)
        == "<|im_start|>User:<image>What color is this?<end_of_utterance>\nAssistant:"
    )
    reply = model.generate("What color is this?", **options)
    assert "red" in reply.text.lower() and reply.receipt.input_tokens == model.count("What color is this?", **options)


@pytest.mark.parametrize("thinking", [False, True])
def test_smollm3s_example_from_its_card(open_model, thinking):
    model, options = open_model("smollm3"), {"tools": [WEATHER], "template_options": {"enable_thinking": thinking}}
    assert "### Tools" in model.render(QUESTION, **options) and model.facts.native_tools
    reply = model.generate(QUESTION, max_tokens=600, **options)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get_weather", {"city": "Copenhagen"})]
    assert bool(reply.thinking) == thinking and "<" not in reply.text


def test_smollm3_keeps_a_tools_text_and_its_thinking_off():
    model = Model(trained_model("smollm3"), template_options={"enable_thinking": False})
    prompt = model.render("Hi", [{**WEATHER, "description": "GET /thinkpads list <all>"}])
    assert "'GET /thinkpads list <all>'" in prompt and "Reasoning Mode: /no_think" in prompt


def test_smollm2_decides_to_call_in_the_generic_format(open_model):
    model = open_model("smollm2")
    (call,) = model.generate(QUESTION, tools=[WEATHER], max_tokens=60).tool_calls
    assert call.arguments == {"city": "Copenhagen"} and not model.facts.native_tools
