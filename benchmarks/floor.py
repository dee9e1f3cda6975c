"""The least that a job can cost: its new tokens read once and its reply decoded, by llama.cpp alone."""

from pathlib import Path

from benchmarks.harness import Result, timed
from benchmarks.material import THREADS, passage
from turnchain import Model
from turnchain.engines.local.chunks import LONGEST
from turnchain.engines.local.context import Context, Interrupt
from turnchain.engines.local.weights import Weights
from turnchain.engines.settings import LocalSettings

LABEL = "the floor"


def floor(subject, depth, new, reply, width=1, runs=2):
    """`width` prompts each add `new` tokens to `depth` cached ones, and then decode `reply` greedy tokens together."""
    settings = LocalSettings(model_path=subject.path, n_threads=THREADS, flash_attn=False, type_k="bf16")
    weights, cells = Weights.load(Path(subject.path), settings), width * (depth + new + reply)
    context = Context(weights, settings, cells + width, width, Interrupt(), lanes=True)
    tokens = Model(subject.path).tokenize(passage(2 * (depth + new), 0))

    def read(lane, start, stop):
        for at in range(start, stop, LONGEST):
            end = min(at + LONGEST, stop)
            rows = context.evaluate([(lane, at, tokens[at:end])], "last" if end == stop else "none")
        return int(context.logits(*rows).argmax())

    def job():
        newest = [read(lane, depth, depth + new) for lane in range(width)]
        for position in range(depth + new, depth + new + reply - 1):
            rows = context.evaluate([(lane, position, [token]) for lane, token in enumerate(newest)])
            newest = [int(context.logits(row).argmax()) for row in rows]
        for lane in range(width):
            context.cut(lane, depth)

    read(0, 0, max(depth, 1))
    context.cut(0, depth)
    opening = context.save(0)
    for lane in range(1, width):
        context.put_back(lane, opening)
    return Result([timed(job) for _ in range(runs)])
