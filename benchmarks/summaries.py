"""The turns on which a summary lands, on Granite in a 2,048-token window, beside SummarizationMiddleware."""

import statistics
import time

from benchmarks import locomo
from benchmarks.harness import Result, duration, timed
from benchmarks.material import THREADS
from tests.support import trained
from tests.support.servers import llama_server

WINDOW, REPLY, SUMMARY, EARLIER, LANDINGS, PAUSE = 2048, 48, 200, 24, 2, 10


def chat(folder, llm, middleware, summary_in, pause=0):
    """An agent hears one LoCoMo speaker, four turns at a time, until LANDINGS summaries have landed."""
    from langchain.agents import create_agent

    history = locomo.conversations(folder)[0].history
    said = [message.content for message in history[EARLIER:] if message.role == "user"]
    agent, state = create_agent(llm, middleware=[middleware]), {"messages": history[:EARLIER].to_langchain()}
    landings, others, summary = [], [], None
    for turn in range(len(said) // 4):
        asked = {"messages": [*state["messages"], " ".join(said[4 * turn : 4 * turn + 4])]}
        seconds = timed(lambda asked=asked: state.update(agent.invoke(asked)))
        earlier, summary = summary, summary_in(state["messages"])
        if turn:
            (others if summary == earlier else landings).append(seconds)
        if len(landings) == LANDINGS:
            break
        time.sleep(pause)
    return Result(landings, {"other turns": f"{duration(statistics.median(others))}, at most {duration(max(others))}"})


def ours(folder, pause):
    from turnchain.langchain import ChatLlamaCpp, TrimMiddleware

    llm = ChatLlamaCpp(model_path=trained.path("granite"), n_ctx=WINDOW, n_threads=THREADS, max_tokens=REPLY, seed=0)

    def summary_in(messages):
        return messages[-1].response_metadata["receipt"]["inputs"].get("summary")

    return chat(folder, llm, TrimMiddleware(summary=SUMMARY), summary_in, pause)


def theirs(folder):
    """It keeps as much as turnchain does at the least, and its summary has the same limit."""
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_openai import ChatOpenAI

    from turnchain import Model

    with llama_server("-m", trained.path("granite"), "-t", THREADS, "-c", 2 * WINDOW, "-np", 1) as server:
        llm, writer = (ChatOpenAI(base_url=server.url, api_key="-", max_tokens=n, seed=0) for n in (REPLY, SUMMARY))
        limits = {"trigger": ("tokens", WINDOW - REPLY), "keep": ("tokens", int(0.55 * (WINDOW - REPLY - SUMMARY)))}
        middleware = SummarizationMiddleware(writer, token_counter=Model(trained.path("granite")).count, **limits)
        return chat(folder, llm, middleware, lambda messages: messages[0].text)


def run(report):
    if not (folder := report.options.locomo):
        return print("\nsummaries needs --locomo FOLDER.")
    report.section("A turn on which a summary lands")
    mine = report.run("`TrimMiddleware(summary=200)`", ours, folder, 0)
    report.run(f"the same, with {PAUSE} s pauses", ours, folder, PAUSE)
    peer = report.run("`SummarizationMiddleware` on llama-server", theirs, folder)
    report.ratio("A summary's turn against SummarizationMiddleware", peer.mean, mine.mean, 2)
