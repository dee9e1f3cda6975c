"""Tool calls on BFCL: turnchain in process, the same with no grammar, and llama-server's own chat endpoint."""

import json
import time
from collections import Counter
from unittest.mock import patch

import httpx

from benchmarks import bfcl
from benchmarks.harness import Result
from benchmarks.material import THREADS
from tests.support import trained
from tests.support.servers import llama_server

PER_KIND = {"granite": 50, "smollm2": 5}
WINDOW, MAX_TOKENS = 8192, 256


def scored(requests, right, seconds, **notes):
    kinds = Counter(request.kind for request in requests if request.id in right)
    by_kind = ", ".join(f"{kind} {kinds[kind]}" for kind in bfcl.KINDS)
    return Result(seconds, {"right": f"{len(right)} of {len(requests)} ({by_kind})", **notes})


def ours(name):
    from turnchain import Model
    from turnchain.engines.local.constraint import Constraint, Grammars

    def is_right(request):
        reply = model.generate(request.messages, tools=request.tools)
        # To make an invalid call is no way to decline.
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        return not reply.invalid_calls and request.is_answered_by(calls)

    def one_call_unless_parallel(_, grammar):
        return Unconstrained(grammar.many_calls)

    class Unconstrained(Constraint):
        """It stops where turnchain would, so that the grammar is the only difference."""

        def __init__(self, many_calls):
            self.many_calls = many_calls

        def follow(self, reader):
            self.finished = not self.many_calls and reader.calls.count > 0

    requests, seconds, right, right_unconstrained = bfcl.sample(PER_KIND[name]), [], set(), set()
    settings = {"n_ctx": WINDOW, "n_threads": THREADS, "temperature": 0, "max_tokens": MAX_TOKENS, "prepare": False}
    with Model(trained.fetch(name), **settings) as model:
        model.generate("Hi", max_tokens=1)
        for request in requests:
            start = time.perf_counter()
            right |= {request.id} if is_right(request) else set()
            seconds.append(time.perf_counter() - start)
            with patch.object(Grammars, "constraint", one_call_unless_parallel):
                right_unconstrained |= {request.id} if is_right(request) else set()
    notes = {"with no grammar": len(right_unconstrained), "lost to the grammar": sorted(right_unconstrained - right)}
    return scored(requests, right, seconds, **notes)


def server(name):
    requests, seconds, right = bfcl.sample(PER_KIND[name]), [], set()
    with (
        llama_server("-m", trained.fetch(name), "-t", THREADS, "-c", WINDOW, "-np", 1) as running,
        httpx.Client(base_url=running.url, timeout=600, trust_env=False) as client,
    ):
        for request in requests:
            body = {"messages": request.messages, "tools": request.tools, "temperature": 0, "max_tokens": MAX_TOKENS}
            start = time.perf_counter()
            response = client.post("/v1/chat/completions", json=body)
            seconds.append(time.perf_counter() - start)
            if (calls := _calls(response)) is not None and request.is_answered_by(calls):
                right.add(request.id)
    return scored(requests, right, seconds)


def _calls(response):
    """None if the server failed, or a call's arguments are not JSON."""
    try:
        made = response.raise_for_status().json()["choices"][0]["message"].get("tool_calls", ())
        return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in made]
    except httpx.HTTPStatusError, ValueError:
        return None


def run(report):
    for name in PER_KIND:
        report.section(f"Tool calls on BFCL, {trained.path(name).stem}")
        report.run("turnchain", ours, name)
        report.run("llama-server", server, name)
