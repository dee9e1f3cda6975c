"""One stream of 256 tokens through each interface, against a loop that only decodes and takes the argmax."""

from collections import deque
from functools import partial

from benchmarks import floor
from benchmarks.harness import Result, timed
from benchmarks.material import THREADS
from turnchain import Model

TOKENS, PROMPT = 256, "Tell me a story."
INTERFACES = ("core", "LangChain", "LlamaIndex")


def ours(subject, interface):
    # This measures overhead, which guesses would hide: a long greedy reply mostly repeats itself.
    settings = {"logit_bias": subject.endless, "prepare": False, "speculate": False}
    if interface == "core":
        stream = Model(**subject.local, temperature=0, **settings).stream
    elif interface == "LangChain":
        from turnchain.langchain import ChatLlamaCpp

        stream = ChatLlamaCpp(**subject.local, temperature=0, model_kwargs=settings).stream
    else:
        from turnchain.llamaindex import LlamaCPP

        settings |= {"n_threads": THREADS}
        llm = LlamaCPP(model_path=subject.path, context_window=subject.window, temperature=0, model_kwargs=settings)
        stream = llm.stream_complete

    def generate(count):
        deque(stream(PROMPT, max_tokens=count), 1)

    generate(2)
    return Result([timed(generate, TOKENS)])


def run(report):
    for subject in report.subjects:
        report.section(f"One stream of {TOKENS} tokens on {subject.title}")
        model, new = Model(subject.path), len(Model(subject.path).tokenize(PROMPT))
        bare = {floor.LABEL: partial(floor.floor, subject, model.count(PROMPT) - new, new, TOKENS, runs=1)}
        streams = {f"turnchain, {interface}": partial(ours, subject, interface) for interface in INTERFACES}
        loop, *results = report.run_in_turns(report.size(3, 1), bare | streams)
        for interface, mine in zip(INTERFACES, results, strict=True):
            report.ratio(f"Stream on {subject.title}, {interface}, against the floor", loop.median, mine.median, 0.95)
