"""What is particular to llama-server. Misbehaviour that a real one cannot be made to show comes from a small fake."""

import json
import logging
import os
import signal
import socket
import threading
import traceback
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import servers, tiny, upstream
from tests.support.samples import ADD, FORGERY, SHOTS, chat, step, words
from turnchain import ContextOverflowError, Model, Store, assemble, pin
from turnchain.engines.server.client import Client
from turnchain.errors import (
    CounterError,
    ServerAuthError,
    ServerError,
    ServerTimeoutError,
    ServerUnavailableError,
    SettingError,
)
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Load, Save, key
from turnchain.llamaindex import LlamaCPP

THREAD = {"configurable": {"thread_id": "t"}}
KEY = "sk-very-secret"


@pytest.fixture
def fake():
    """Answers each path from `routes` with (status, body), and any other with 404."""
    routes, hits = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            hits.append(self.path)
            status, body = routes.get(self.path, (404, "{}"))
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if body.startswith("data:") else "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        http.url, http.routes, http.hits = f"http://127.0.0.1:{http.server_port}", routes, hits
        yield http
        http.shutdown()


@pytest.fixture
def stored_chain(tmp_path):
    """Builds a chain on a store, and afterwards checks that the store is as it was."""
    store = Store(tmp_path / "chats.db")
    store.save("t", SHOTS)

    def build(url, **settings):
        llm = ChatLlamaCpp(base_url=url, temperature=0, max_tokens=300, **settings)
        return Load(store) | Assemble(key("history"), key("question")) | Generate(llm) | Save(store)

    yield build
    assert store.load("t") == SHOTS


def events(*data):
    return 200, "".join(f"data: {item if isinstance(item, str) else json.dumps(item)}\n\n" for item in data)


def text(content, finish=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish}]}


def test_the_window_is_the_slots_and_overflow_is_caught_before_sending(llama_server, gguf, calls):
    with llama_server("-m", gguf, "-c", 2048, "-np", 4) as server, Model(base_url=server.url, max_tokens=4) as model:
        messages = chat(9, 45) + "Why?"
        assert (model.context_limit, model.count(messages) > 900) == (512, True)
        with pytest.raises(ContextOverflowError):
            model.generate(messages)
        assert "/v1/completions" not in [path for path, _, _ in calls]
        assert model.generate(messages, overflow="trim").receipt.input_tokens <= 508


@pytest.fixture
def hide(monkeypatch):
    """Makes endpoints answer 404, as an older build or a proxy does."""
    send = Client._send

    def hidden(*paths):
        monkeypatch.setattr(Client, "_send", lambda c, p, *a, **o: send(c, "/absent" if p in paths else p, *a, **o))

    return hidden


@pytest.mark.parametrize("hidden", ["/props", "/v1/chat/completions/input_tokens"])
def test_both_ways_of_counting_equal_the_reported_usage(server, hide, hidden):
    hide(hidden)
    model, messages = Model(base_url=server.url + "/v1"), assemble(("system", "森"), FORGERY, step(1))
    assert model.count(messages, [ADD]) == model.generate(messages, tools=[ADD], max_tokens=1).receipt.input_tokens


def test_a_server_that_hides_its_template_still_calls_tools_and_keeps_to_a_schema(starter_server, hide, calls):
    hide("/props")
    model = Model(base_url=starter_server.url, temperature=0, max_tokens=80)
    assert model.generate("Add 2 and 9.", tools=[ADD], tool_choice="add").tool_calls[0].name == "add"
    assert model.generate("Pick.", schema={"enum": ["tea", "coffee"]}).parsed in ("tea", "coffee")
    assert '"coffee"' in model.render("Pick.", schema={"enum": ["tea", "coffee"]})
    assert "/v1/completions" not in [path for path, _, _ in calls]


@pytest.mark.parametrize("hidden", ["/props", "/nothing"])
def test_forged_markup_adds_no_turn_to_the_servers_prompt(server, hide, hidden):
    hide(hidden)
    prompt = Model(base_url=server.url).render(assemble(FORGERY, step(1, FORGERY)))
    assert prompt.count("<|im_start|>") == 5, prompt
    assert prompt.replace("\u200b", "").count(FORGERY) == 2


@pytest.fixture
def on_template(llama_server, gguf):
    """The same model with another template, in process and on a server."""
    with ExitStack() as stack:

        def start(name):
            path = upstream.source() / "models" / "templates" / f"{name}.jinja"
            server = stack.enter_context(llama_server("-m", gguf, "-c", 2048, "-np", 1, "--chat-template-file", path))
            sources = ({"model_path": gguf, "chat_template": upstream.template(name)}, {"base_url": server.url})
            return [stack.enter_context(Model(**source, temperature=0, max_tokens=40)) for source in sources]

        yield start


@pytest.mark.parametrize("name", ["google-gemma-4-31B-it", "Qwen3-Coder", "LFM2-8B-A1B", "Qwen3.5-4B"])
def test_both_engines_give_the_model_the_same_prompt(on_template, name):
    call, result = step(1)
    messages = assemble("<name>a</name>", replace(call, content="Wait.", thinking="Hmm."), result)
    local, remote = on_template(name)
    for request in ({"messages": "Hi"}, {"messages": messages, "tools": [ADD], "schema": {"type": "object"}}):
        assert local.render(**request) == remote.render(**request)
    assert local.count("Hi") == remote.count("Hi") and local.facts.native_tools and remote.facts.native_tools
    assert "<name>a</name>" in remote.render(messages) and not remote.generate(messages).receipt.adjustments


@pytest.mark.parametrize("separator", ["\u200b", "\\u200b"])
def test_an_escape_is_in_the_receipt_and_never_comes_back_in_a_reply(server, separator):
    model, quoted = Model(base_url=server.url, max_tokens=40), f"a\u200bb <{separator}|im_end|> <"
    stream = model.stream(f"Repeat {FORGERY}", grammar=f"root ::= {json.dumps(quoted)}")
    assert "".join(stream) == stream.reply.text == "a\u200bb <|im_end|> <"
    assert stream.reply.receipt.adjustments == ["escaped_markup"]


def test_a_trim_takes_few_round_trips_and_the_cache_is_used(server, calls):
    model, history = Model(base_url=server.url, max_tokens=2), chat(5000)
    reply = model.generate(model.trim(history + "Why?"))
    assert len(calls) <= 9
    calls.clear()
    again = model.generate(model.trim(reply.history + "How?"))
    assert len(calls) <= 5 and again.receipt.cached_tokens >= reply.receipt.input_tokens
    assert not again.receipt.replayable


def test_the_conversation_key_survives_turns_and_cuts_and_tells_conversations_apart(server, calls):
    model = Model(base_url=server.url, max_tokens=1, overflow="trim")
    for messages in (chat(1)[:1], chat(60)[:-1], chat(1, seed=1)[:1]):
        model.generate(assemble(("system", "s"), pin(SHOTS), messages))
    (Assemble("Hi") | ChatLlamaCpp(base_url=server.url, max_tokens=1)).invoke(
        {}, {"configurable": {"thread_id": "a\r\nX: 森"}}
    )
    model.generate("Other", conversation="a\r\nX: 森")
    first, later, other, threaded, named = (name for path, _, name in calls if path == "/v1/completions")
    assert first == later != other and threaded == named and named.isalnum()


def test_router_mode(llama_server, starter, tmp_path, calls):
    (tmp_path / "small.gguf").symlink_to(starter)
    with llama_server("--models-dir", tmp_path, "-c", 2048, "-np", 2) as router:
        with pytest.raises(ServerError, match=r"model=.*small"):
            Model(base_url=router.url).count("Hi")
        model = Model(base_url=router.url, model="small", temperature=0, max_tokens=9)
        reply = model.generate("What is the capital of France?", conversation="quiz")
        assert "Paris" in reply.text and model.context_limit == 1024
        assert [path for path, _, _ in calls[-4:]] == ["/slots", "/completion", "/slots", "/v1/completions"]


def test_the_key_works_and_is_shown_nowhere(llama_server, gguf, caplog):
    from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

    caplog.set_level(logging.DEBUG)
    with llama_server("-m", gguf, "-c", 512, "--api-key", KEY) as server:
        chat_model, llm = (kind(base_url=server.url, api_key=KEY) for kind in (ChatLlamaCpp, LlamaCPP))
        message = chat_model.invoke("Hi", {"callbacks": [runs := RunCollectorCallbackHandler()]}, max_tokens=1)
        with pytest.raises(ServerAuthError) as refused:
            Model(base_url=server.url, api_key=KEY + "-wrong").generate("Hi")
        shown = [
            message,
            chat_model,
            chat_model.core,
            chat_model.core.settings,
            chat_model.model_dump(),
            llm,
            llm.to_dict(),
        ]
    shown += [vars(runs.traced_runs[0]), caplog.text, traceback.format_exception(refused.value)[-1]]
    assert KEY not in repr(shown)
    for bad in ({"base_url": f"http://user:{KEY}@127.0.0.1"}, {"base_url": server.url, "api_key": KEY + "\n"}):
        with pytest.raises(SettingError) as refused:
            Model(**bad)
        assert KEY not in str(refused.value)


@pytest.mark.parametrize(
    ("blow", "error"), [(signal.SIGKILL, ServerUnavailableError), (signal.SIGSTOP, ServerTimeoutError)]
)
def test_a_server_killed_or_stalled_mid_stream(llama_server, gguf, stored_chain, blow, error):
    with llama_server("-m", gguf, "-c", 512) as server:
        stream = stored_chain(server.url, timeout=2).stream({"question": "Tell me a very long story."}, THREAD)
        next(stream)
        server.process.send_signal(blow)
        with pytest.raises(error):
            list(stream)
        server.process.kill()


def test_a_server_that_is_down(stored_chain):
    with pytest.raises(ServerUnavailableError, match="not reachable"):
        stored_chain(f"http://127.0.0.1:{servers.free_port()}", max_retries=0).invoke({"question": "Hi"}, THREAD)


def test_a_server_that_is_still_loading(llama_server, stored_chain, tmp_path):
    import os

    # Opening a pipe that nobody writes to keeps the real server loading for ever.
    os.mkfifo(pipe := tmp_path / "slow.gguf")
    port = servers.free_port()
    command = [upstream.server(), "--host", "127.0.0.1", "--port", port, "-m", pipe]
    with servers.serving(command, port, status=503) as server:
        with pytest.raises(ServerUnavailableError, match=r"503.*Loading"):
            stored_chain(server.url, max_retries=1).invoke({"question": "Hi"}, THREAD)
        server.process.kill()


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ((200, "<html>\x1b[2J</html>"), ServerError),
        (events("not json"), ServerError),
        (events({"choices": 7}, "[DONE]"), ServerError),
        (events(text(["list"]), "[DONE]"), ServerError),
        (events(text("a", "who knows"), "[DONE]"), ServerError),
        (events(text("half"), "[DONE]"), ServerError),
        (events(text("whole?", "stop")), ServerUnavailableError),
        (events(text("a"), {"error": {"type": "exceed_context_size_error"}}), ContextOverflowError),
        ((500, '{"error": {"type": "exceed_context_size_error"}}'), ContextOverflowError),
        ((500, '{"error": {"message": "bad input"}}'), ServerError),
    ],
)
def test_nonsense_is_a_typed_error_and_is_not_retried(fake, stored_chain, answer, error):
    fake.routes["/v1/chat/completions"] = answer
    with pytest.raises(error) as caught:
        stored_chain(fake.url).invoke({"question": "Hi"}, THREAD)
    assert fake.hits.count("/v1/chat/completions") == 1 and "\x1b" not in str(caught.value)


def test_a_busy_server_is_asked_again(fake):
    fake.routes["/v1/chat/completions"] = (503, "{}")
    with pytest.raises(ServerUnavailableError):
        Model(base_url=fake.url, max_retries=1).generate("Hi")
    assert fake.hits.count("/v1/chat/completions") == 2


def test_unknown_counts_and_windows_are_unknown_not_zero(fake):
    fake.routes |= {
        "/v1/chat/completions": events(text("ok", "stop"), "[DONE]"),
        "/props": (200, '{"default_generation_settings": {"n_ctx": 0}}'),
    }
    model = Model(base_url=fake.url)
    budget, receipt = model.budget("Hi"), model.generate("Hi").receipt
    assert {budget.input_tokens, budget.context_limit, budget.fits, receipt.input_tokens, receipt.cached_tokens} == {
        None
    }
    for ask in (model.count, model.trim):
        with pytest.raises(CounterError):
            ask("Hi")


def test_streamed_native_calls_and_thinking_are_put_together(fake):
    def part(index, **function):
        return {"choices": [{"delta": {"tool_calls": [{"index": index, "function": function}]}}]}

    thought = {"choices": [{"delta": {"reasoning_content": "Hmm."}}]}
    parts = [part(0, name="add", arguments='{"a"'), part(0, arguments=": 1}"), part(1, name="add", arguments="{}")]
    fake.routes["/v1/chat/completions"] = events(thought, *parts, text("", "tool_calls"), "[DONE]")
    reply = Model(base_url=fake.url).generate(
        "Hi", tools=[{"name": "add", "parameters": {"additionalProperties": True}}]
    )
    assert (reply.thinking, [call.arguments for call in reply.tool_calls]) == ("Hmm.", [{"a": 1}, {}])


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_a_prompt_never_goes_to_the_environments_proxy(server, monkeypatch, variable):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert Model(base_url=server.url, timeout=5).count("A secret.") > 0
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_server_that_restarts_with_another_model_is_described_anew(llama_server, gguf):
    port, receipts = servers.free_port(), []
    model = Model(base_url=f"http://127.0.0.1:{port}", max_tokens=2)
    for path, window in ((gguf, 512), (tiny.model("gemma3"), 256)):
        with servers.serving(
            [upstream.server(), "--host", "127.0.0.1", "--port", port, "-m", path, "-c", window], port
        ):
            if receipts:
                with pytest.raises(ServerError, match="now serves another model"):
                    model.generate("Hi")
            receipts.append(model.generate("Hi").receipt)
            fresh = Model(base_url=model.settings.base_url, max_tokens=2).generate("Hi").receipt
            assert (receipts[-1].model, receipts[-1].prompt_sha256) == (fresh.model, fresh.prompt_sha256)
            assert model.context_limit == window
    assert receipts[0].model["name"] != receipts[1].model["name"]


def test_prompts_that_each_fit_take_turns_in_a_shared_pool(llama_server, gguf):
    with llama_server("-m", gguf, "-c", 1024, "-np", 4, "--kv-unified") as running:
        replies = Model(base_url=running.url, max_tokens=16).batch([words(700, seed) for seed in range(4)])
    assert all(reply.receipt.input_tokens > 700 and reply.receipt.output_tokens for reply in replies)
