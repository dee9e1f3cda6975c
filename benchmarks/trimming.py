"""An exact trim to 4,000 tokens, on first sight and after each append; and an append with its hash."""

import hashlib
import json
import subprocess
import sys
import timeit

from benchmarks import peers
from benchmarks.harness import Result, timed
from benchmarks.material import conversation, gguf, question
from turnchain import Model, trim

BUDGET, RUNS = 4000, 7


def after_appends(messages, add, cut):
    seconds = []
    for turn in range(RUNS + 1):
        messages = add(messages, question(10**6 + turn))
        seconds.append(timed(cut, messages))
    return Result(seconds[1:])


def add_to_list(messages, text):
    return [*messages, type(messages[0])(text)]


def ours(size, shape, first_sight):
    history = conversation(size // 2)
    messages = history if shape == "History" else getattr(history, f"to_{shape.lower()}")()
    add = (lambda history, text: history.append("user", text)) if shape == "History" else add_to_list
    # A new Model has tokenized nothing yet.
    models = [Model(gguf()) for _ in range(RUNS + 1 if first_sight else 1)]
    for model in models:
        model.count("Hi")
    return after_appends(messages, add, lambda m: trim(m, BUDGET, counter=models.pop() if first_sight else models[0]))


def theirs(size):
    return after_appends(conversation(size // 2).to_langchain(), add_to_list, peers.sliding_window(BUDGET))


def per_call(function):
    return Result([seconds / 5000 for seconds in timeit.repeat(function, number=5000, repeat=RUNS)])


def append(size):
    history, text = conversation(size // 2), question(0)
    assert history.sha256
    return per_call(lambda: history.append("user", text).sha256)


def encode_and_hash():
    message = {"role": "user", "content": question(0)}
    return per_call(lambda: hashlib.sha256(json.dumps(message).encode()).hexdigest())


def importing(statement):
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return Result([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(RUNS)])


def run(report):
    report.section("An exact trim after one append")
    for size in (1000, 10_000):
        peer = report.run(f"`trim_messages`, {size:,} messages", theirs, size)
        for shape, first_sight in [
            ("History", False),
            ("LangChain", False),
            ("LlamaIndex", False),
            ("LangChain", True),
        ]:
            label = f"{size:,} messages, {shape}{' list' * (shape != 'History')}{', first sight' * first_sight}"
            mine = report.run(f"turnchain, {label}", ours, size, shape, first_sight)
            report.ratio(f"Trim of {label}", peer.median, mine.median, 10 if first_sight else 50)
    report.run("turnchain, 100,000 messages, History", ours, 100_000, "History", False)

    report.section("Append with hash, and import")
    floor = report.run("`json.dumps` and SHA-256 of one message", encode_and_hash)
    for size in (100, 100_000):
        mine = report.run(f"append and hash at {size:,} messages", append, size)
        report.ratio(f"Append at {size:,} messages against encoding and hashing one", floor.median, mine.median, 0.1)
    base = report.show("import `BaseChatModel`", importing("from langchain_core.language_models import BaseChatModel"))
    mine = report.show("import turnchain", importing("import turnchain"))
    report.ratio("Import against BaseChatModel", base.median, mine.median, 5)
