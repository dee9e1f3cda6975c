"""Guessing ahead, on sampled replies that copy from their prompt and on ones that do not."""

import inspect
import textwrap

from benchmarks import peers
from benchmarks.harness import Result, repeat
from benchmarks.material import ENDLESS, THREADS, gguf
from turnchain import Model

TOKENS, RUNS = 200, 5
PROMPTS = {
    "an edit of code": "Add comments to this code:\n" + inspect.getsource(textwrap.indent),
    "a story": "Tell me a story.",
}
# The server's own guessing ahead. Its default lengths, and longer guesses, were slower on repeating text.
N_GRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 4, "--spec-ngram-simple-size-m", 8)


def ours(prompt, speculate):
    model, seeds = Model(gguf(), n_threads=THREADS, speculate=speculate, prepare=False), iter(range(RUNS + 1))
    return Result(repeat(lambda: model.generate(prompt, max_tokens=TOKENS, seed=next(seeds), logit_bias=ENDLESS), RUNS))


def server(prompt):
    messages, seeds = [{"role": "user", "content": prompt}], iter(range(RUNS + 1))
    with peers.server_chat("-np", 1, *N_GRAMS) as ask:
        return Result(repeat(lambda: ask(messages, TOKENS, temperature=0.8, seed=next(seeds)), RUNS))


def run(report):
    report.section("Guessing ahead, 200 tokens at the default temperature")
    for name, prompt in PROMPTS.items():
        for speculate in (True, False):
            report.run(f"{name}, `speculate={speculate}`", ours, prompt, speculate)
        report.run(f"{name}, llama-server with n-gram guesses", server, prompt)
