"""Guessing ahead, on sampled replies that copy from their prompt and on ones that do not."""

import inspect
import textwrap

from benchmarks.harness import Result, repeat
from benchmarks.material import ENDLESS, THREADS, gguf
from turnchain import Model

TOKENS, RUNS = 200, 5
PROMPTS = {
    "an edit of code": "Add comments to this code:\n" + inspect.getsource(textwrap.indent),
    "a story": "Tell me a story.",
}


def ours(prompt, speculate):
    model, seeds = Model(gguf(), n_threads=THREADS, speculate=speculate, prepare=False), iter(range(RUNS + 1))
    return Result(repeat(lambda: model.generate(prompt, max_tokens=TOKENS, seed=next(seeds), logit_bias=ENDLESS), RUNS))


def run(report):
    report.section("Guessing ahead, 200 tokens at the default temperature")
    for name, prompt in PROMPTS.items():
        for speculate in (True, False):
            report.run(f"{name}, `speculate={speculate}`", ours, prompt, speculate)
