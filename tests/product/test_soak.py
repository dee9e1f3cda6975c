import asyncio
import gc
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.samples import python, words
from turnchain import Model, TurnchainError

ROOT = Path(__file__).parents[2]
WORDS = "apple river seven window tiger music paper green cloud horse bread night".split()  # noqa: SIM905
PROMPTS = [f"Repeat: {word}" for word in WORDS]


@pytest.mark.slow
def test_2000_mixed_requests_from_16_callers(gguf):
    # In a process of its own, so that the memory measured is this model's alone.
    print(python("import sys; from tests.product.test_soak import soak; soak(sys.argv[1])", gguf, cwd=ROOT))


def soak(gguf):
    model = Model(gguf, n_ctx=256, max_tokens=3, temperature=0, cache_bytes=2**24)
    expected = {prompt: model.generate(prompt) for prompt in PROMPTS}
    assert len({reply.text for reply in expected.values()}) > 6

    def check(reply, prompt):
        assert reply.receipt.prompt_sha256 == expected[prompt].receipt.prompt_sha256
        assert reply.receipt.replayable and reply.text == expected[prompt].text

    def request(number):
        dice = random.Random(number)
        prompt, kind = dice.choice(PROMPTS), dice.randrange(8)
        if kind == 0:
            with pytest.raises(TurnchainError):
                model.generate(dice.choice([words(400), "\ud800", 7, [], {"role": "wizard", "content": "x"}]))
        elif kind == 1:
            next(model.stream(prompt, max_tokens=200))
        elif kind == 2:
            (stream := model.stream(prompt)).cancel()
            assert expected[prompt].text.startswith(stream.reply.text)
        elif kind == 3:
            assert model.generate(prompt, grammar=f'root ::= "{number}"', max_tokens=9).text == str(number)
        elif kind == 4:
            check(asyncio.run(model.agenerate(prompt)), prompt)
        else:
            check(model.stream(prompt).reply if kind == 5 else model.generate(prompt), prompt)

    memory = []
    with ThreadPoolExecutor(16) as callers:
        for start in range(0, 2000, 500):
            list(callers.map(request, range(start, start + 500)))
            gc.collect()
            memory.append(psutil.Process().memory_info().rss / 2**20)
    print("resident MiB after each 500 requests:", memory)
    assert memory[-1] < memory[0] + 30, memory
    check(model.generate(PROMPTS[0]), PROMPTS[0])
