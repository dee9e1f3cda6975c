"""An agent whose tool returns about 700 tokens a call, in a full window. The turns that fill it are not counted."""

from langchain.agents import create_agent

from benchmarks import peers
from benchmarks.harness import Result, timed
from benchmarks.material import passage

RESULT, REPLY, FILLING, COUNTED = 700, 48, 4, 5


def read_file(number: int) -> str:
    """Read the file with this number."""
    return passage(RESULT, 12 * number)


def turns(llm, middleware):
    agent, state, seconds = create_agent(llm, [read_file], middleware=[middleware]), {"messages": []}, []
    for number in range(FILLING + COUNTED):
        asked = {"messages": [*state["messages"], f"Read file {number + 1}."]}
        seconds.append(timed(lambda asked=asked: state.update(agent.invoke(asked))))
    usage = [message.usage_metadata for message in state["messages"] if message.type == "ai"]
    read = sum(one["input_tokens"] - one["input_token_details"].get("cache_read", 0) for one in usage)
    calls = sum(message.type == "tool" for message in state["messages"])
    return Result(seconds[FILLING:], {"calls": calls, "tokens read in all": read})


def ours(subject, exact):
    from turnchain.langchain import ChatLlamaCpp, TrimMiddleware

    return turns(ChatLlamaCpp(**subject.local, max_tokens=REPLY, temperature=0, exact=exact), TrimMiddleware())


def theirs(subject, *arguments):
    """The middleware keeps its default of three results, and starts to clear when the next would not fit."""
    from langchain.agents.middleware import ClearToolUsesEdit, ContextEditingMiddleware
    from langchain_openai import ChatOpenAI

    with peers.server("-c", subject.window, *arguments, path=subject.path) as server:
        llm = ChatOpenAI(base_url=server.url, api_key="-", max_tokens=REPLY, temperature=0)
        return turns(llm, ContextEditingMiddleware(edits=[ClearToolUsesEdit(trigger=subject.window - RESULT)]))


def run(report):
    # The 1.7B has no tool format of its own, so the server cannot run its agent.
    for subject in (subject for subject in report.subjects if subject.title == "Granite"):
        report.section("An agent with large tool results on Granite, per turn")
        exact = report.run("`TrimMiddleware`", ours, subject, True)
        best = report.run("`ContextEditingMiddleware`, tuned llama-server", theirs, subject, *peers.TUNED).mean
        if not report.options.quick:
            best = min(best, report.run("`ContextEditingMiddleware`, default llama-server", theirs, subject).mean)
            report.run("`TrimMiddleware`, `exact=False`", ours, subject, False)
        report.ratio("An agent against ContextEditingMiddleware", best, exact.mean, 2)
