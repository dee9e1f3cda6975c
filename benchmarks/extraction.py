"""How many fields Granite extracts rightly by each route to structured output."""

import json
import time

import httpx

from benchmarks.extraction_texts import EXAMPLES
from benchmarks.harness import Result
from benchmarks.material import THREADS
from tests.support import trained
from tests.support.servers import llama_server

WINDOW, MAX_TOKENS = 2048, 200


def _plain(value):
    text = "null" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
    return text.lower()


def scored(extract):
    """An answer that is refused loses all its fields."""
    right, refused, seconds = 0, 0, []
    extract(*EXAMPLES[-1][:2])
    for schema, text, wanted in EXAMPLES:
        start = time.perf_counter()
        try:
            found = extract(schema, text)
            right += sum(_plain(getattr(found, name)) == value.lower() for name, value in wanted.items())
        except ValueError:
            refused += 1
        seconds.append(time.perf_counter() - start)
    return Result(seconds, {"right": f"{right} of {sum(len(wanted) for *_, wanted in EXAMPLES)}", "refused": refused})


def langchain(method):
    from turnchain.langchain import ChatLlamaCpp

    settings = {"n_ctx": WINDOW, "n_threads": THREADS, "temperature": 0, "max_tokens": MAX_TOKENS}
    llm = ChatLlamaCpp(model_path=trained.fetch("granite"), **settings)
    return scored(lambda schema, text: llm.with_structured_output(schema, method=method).invoke(text))


def llamaindex():
    from llama_index.core.prompts import PromptTemplate

    from turnchain.llamaindex import LlamaCPP

    settings = {"context_window": WINDOW, "temperature": 0, "max_new_tokens": MAX_TOKENS}
    llm = LlamaCPP(model_path=trained.fetch("granite"), model_kwargs={"n_threads": THREADS}, **settings)
    return scored(lambda schema, text: llm.structured_predict(schema, PromptTemplate("{text}"), text=text))


def server(as_tool):
    def extract(schema, text):
        body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": MAX_TOKENS}
        if as_tool:
            function = {"name": schema.__name__, "description": schema.__doc__ or ""}
            tool = {"type": "function", "function": function | {"parameters": schema.model_json_schema()}}
            body |= {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
        else:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema.model_json_schema()}}
        message = client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]["message"]
        calls = message.get("tool_calls")
        return schema.model_validate(json.loads(calls[0]["function"]["arguments"] if calls else message["content"]))

    with (
        llama_server("-m", trained.fetch("granite"), "-t", THREADS, "-c", WINDOW, "-np", 1) as running,
        httpx.Client(base_url=running.url, timeout=600, trust_env=False) as client,
    ):
        return scored(extract)


def run(report):
    report.section("Extraction on Granite")
    report.run("`with_structured_output`, the default", langchain, "json_schema")
    report.run("`function_calling`", langchain, "function_calling")
    report.run("`structured_predict`", llamaindex)
    report.run("llama-server, `response_format`", server, False)
    report.run("llama-server, a required tool", server, True)
