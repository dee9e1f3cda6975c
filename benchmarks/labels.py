"""48 one-word labels behind a system prompt and 16 shared examples, from a cold cache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import peers
from benchmarks.floor import LABEL, floor
from benchmarks.harness import Result, timed
from benchmarks.material import passage
from turnchain import History, Model

COUNT, EXAMPLES, TOKENS, WIDTH = 48, 16, 2, 16
TOPICS = ("functions", "classes", "statements", "values")
SYSTEM = f"Give the topic of each text in one word: {', '.join(TOPICS)}."


def opening():
    pairs = [(("user", passage(30, n)), ("assistant", TOPICS[n % len(TOPICS)])) for n in range(EXAMPLES)]
    return History([("system", SYSTEM), *(message for pair in pairs for message in pair)])


def prompts():
    examples = opening()
    return [examples + passage(20 + n % 21, EXAMPLES + n) for n in range(COUNT)]


def ours(subject, settings):
    model, asked = Model(**subject.local, temperature=0, logit_bias=subject.endless, **settings), prompts()
    model.generate("Hi", max_tokens=1)
    return Result([timed(model.batch, asked, max_tokens=TOKENS)])


def server(subject, slots):
    arguments = ("-c", 1024 * slots, "-np", slots, *peers.BEST_KERNELS)
    with peers.server_chat(*arguments, path=subject.path) as ask, ThreadPoolExecutor(slots) as pool:
        asked, label = [prompt.to_openai() for prompt in prompts()], partial(ask, max_tokens=TOKENS)
        return Result([timed(lambda: list(pool.map(partial(label, logit_bias=subject.endless), asked)))])


def least(subject):
    model = Model(subject.path)
    shared = model.count(opening())
    own = round(sum(map(model.count, prompts())) / COUNT) - shared
    examples, labels = floor(subject, 0, shared, 1, runs=1), floor(subject, shared, own, TOKENS, WIDTH, COUNT // WIDTH)
    return Result([sum(examples.seconds + labels.seconds)])


def run(report):
    for subject in report.subjects:
        report.section(f"48 labels behind shared examples on {subject.title}")
        contenders = {
            "turnchain": partial(ours, subject, {}),
            "llama-server, one slot, the best kernels": partial(server, subject, 1),
            "turnchain, `exact=False`": partial(ours, subject, {"exact": False}),
            LABEL: partial(least, subject),
        }
        exact, theirs, fast, _ = report.run_in_turns(report.size(2, 1), contenders)
        report.ratio(f"Labels on {subject.title} against llama-server", theirs.mean, exact.mean, 0.95)
        report.ratio(f"Labels on {subject.title}, exact=False, against llama-server", theirs.mean, fast.mean, 1.1)
