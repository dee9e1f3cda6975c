"""Decoding 128 tokens behind a cached prompt of 3,000, per token."""

from benchmarks import peers
from benchmarks.harness import Result
from benchmarks.material import LONG_REPLY, THREADS, passage
from turnchain import Model

DEPTH, WINDOW, RUNS = 3000, 4096, 3


def prompt(subject):
    model = Model(subject.path)
    tokens = model.tokenize(passage(2 * DEPTH, 0))[:DEPTH]
    return b"".join(map(model.engine().vocabulary.piece, tokens)).decode()


def ours(subject, settings):
    # Guesses would hide the kernel.
    model = Model(subject.path, n_ctx=WINDOW, n_threads=THREADS, speculate=False, prepare=False, **settings)
    text = prompt(subject)
    timings = [model.generate(text, max_tokens=LONG_REPLY, **subject.chat).receipt.timings for _ in range(RUNS)]
    seconds = [(one["total_s"] - one["first_token_s"]) / (LONG_REPLY - 1) for one in timings]
    return Result(seconds, {"cold read": f"{timings[0]['first_token_s']:.1f} s"})


def server(subject):
    messages = [{"role": "user", "content": prompt(subject)}]
    with peers.server_answers("-c", WINDOW, path=subject.path) as ask:
        timings = [ask(messages, LONG_REPLY, **subject.chat)["timings"] for _ in range(RUNS)]
    seconds = [one["predicted_ms"] / 1000 / (LONG_REPLY - 1) for one in timings]
    return Result(seconds, {"cold read": f"{timings[0]['prompt_ms'] / 1000:.1f} s"})


def run(report):
    for subject in report.subjects:
        report.section(f"Decoding at a depth of 3,000 on {subject.title}, per token")
        mine, theirs = report.run("turnchain", ours, subject, {}), report.run("default llama-server", server, subject)
        if not report.options.quick:
            report.run("turnchain, `flash_attn=True`", ours, subject, {"flash_attn": True})
        target = 1.5 if subject.title == "Granite" else 2
        report.ratio(
            f"Decoding at depth on {subject.title} against a default server", theirs.median, mine.median, target
        )
