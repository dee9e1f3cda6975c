"""Each native format's prompt beside the one that llama-server makes from the same template."""

import re

import httpx
import pytest

from tests.support import tiny, upstream
from tests.support.formats import NATIVE
from turnchain import History, Message, ToolCall
from turnchain.prompt.request import Prompt
from turnchain.prompt.template import ChatTemplate

NUMBERS = {key: {"type": "integer", "description": "A number."} for key in "ab"}
PARAMETERS = {"type": "object", "properties": NUMBERS, "required": ["a", "b"]}
TOOL = {"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}}
CALL = Message("assistant", tool_calls=(ToolCall("add", {"a": 2, "b": 9}, "call12345"),), thinking="Hmm.")
ASKED = History([("system", "Be brief."), "Hi", ("assistant", "Hello."), "Add 2 and 9."])
ANSWERED = ASKED + CALL + Message("tool", "11", tool_call_id="call12345")

# Each difference: its reason, what it covers in either prompt, and the templates that have it.
DIFFERENCES = [
    (
        "The template writes no calls, so the server loses them. turnchain writes them as the model does.",
        r"<\|tool_call(_start)?\|>\[(add|\{\"name\": \"add\").*?\](<\|tool_call_end\|>)?",
        ["LFM2-8B-A1B", "LFM2.5-Instruct", "ibm-granite-granite-3.3-2B-Instruct"],
    ),
    (
        "The template does not describe tools, so the server leaves them out. turnchain puts them in the system text.",
        r"\n\nYou can call these tools:.*?just answer\.",
        ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-V3.1"],
    ),
    (
        "The template takes its tools as `functions`, which the server does not pass.",
        r"(?<=JSON spec:\n)\[.*?\n\]",
        ["fireworks-ai-llama-3-firefunction-v2"],
    ),
    (
        "The template takes arguments as text. The server passes on the client's spacing.",
        r'(?<=>>>add\n)\{"a": ?2, ?"b": ?9\}',
        ["meetkai-functionary-medium-v3.2"],
    ),
    (
        "The server passes today's date. turnchain keeps the template's own, as transformers does.",
        r"(?<=Today Date: )[^\n]*",
        ["meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"],
    ),
    (
        "The template loses the system text after a tool result. turnchain moves it to the first question.",
        r"Be brief\.\n\n",
        ["mistralai-Mistral-Nemo-Instruct-2407"],
    ),
    (
        "The template reads thinking from `reasoning`, which the server does not fill.",
        r"<\|think\|>Hmm\.<\|end\|><\|begin\|>assistant",
        ["upstage-Solar-Open-100B"],
    ),
]
EXPLAINED = {name: re.compile(pattern, re.S) for _, pattern, names in DIFFERENCES for name in names}


def on_the_wire(history):
    messages = history.to_openai()
    if history == ANSWERED:
        messages[-2]["reasoning_content"], messages[-1]["name"] = CALL.thinking, "add"
    return messages


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.slow
def test_the_prompt_is_llama_servers_but_for_what_is_explained(llama_server, name):
    path, options = upstream.source() / "models" / "templates" / f"{name}.jinja", {"enable_thinking": True}
    with (
        llama_server("-m", tiny.model(), "-c", 256, "-np", 1, "--no-warmup", "--chat-template-file", path) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        properties = client.get("/props").json()
        # The server's own default would keep the thinking of earlier turns, against the templates' defaults.
        request = {"tools": [TOOL], "chat_template_kwargs": options | {"preserve_reasoning": None}}
        answers = [
            client.post("/apply-template", json=request | {"messages": on_the_wire(h)}) for h in (ASKED, ANSWERED)
        ]
    template = ChatTemplate(upstream.template(name), bos=properties["bos_token"], eos=properties["eos_token"])
    theirs = [answer.json()["prompt"] for answer in answers]
    ours = [template.render(Prompt(messages=history, tools=[TOOL], options=options)) for history in (ASKED, ANSWERED)]
    if difference := EXPLAINED.get(name):
        assert ours != theirs
        ours, theirs = ([difference.sub("", prompt) for prompt in prompts] for prompts in (ours, theirs))
    assert ours == theirs
