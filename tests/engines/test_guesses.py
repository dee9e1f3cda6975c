"""Guessing ahead changes how many steps a reply takes, and nothing else."""

from array import array

import pytest

from tests.conftest import need
from tests.support import quantized
from tests.support.samples import City, chat, words
from turnchain import Model
from turnchain.engines.local.guesses import Guesser
from turnchain.engines.local.pool import Pool
from turnchain.engines.local.probe import Probe

REPEAT = "Repeat this text exactly: The harbour froze early that year, and the boats stayed in until the end of March."
# Two tokens to choose from make a reply that often repeats itself, and as often stops doing so.
COIN = {"temperature": 50, "top_k": 2, "top_p": 1, "min_p": 0, "logit_bias": {1000: 90, 2000: 90}}


@pytest.fixture
def steps(monkeypatch):
    """The width of each decoding step."""
    decode, widths = Pool.decode, []
    monkeypatch.setattr(Pool, "decode", lambda pool, s, *a: widths.append(len(s[0][1])) or decode(pool, s, *a))
    return widths


def skip_unless_steady(model):
    need(model.engine()._scheduler._pool._probe.widest_step > 2, "needs kernels that are steady, as AVX2's are")


def test_guesses_widen_with_the_repetition_and_stay_within_the_room():
    guesser = Guesser([array("i", range(100, 140))])
    guesser.add([100, 101, 102])
    assert guesser.steps(99) == []
    guesser.add([103])
    assert guesser.steps(99) == [[103, 104]]
    guesser.add(list(range(104, 112)))
    assert guesser.steps(99) == [[111, 112], [111, 112, 113, 114], list(range(111, 119))]
    assert guesser.steps(3) == [[111, 112]]


@pytest.mark.parametrize(
    ("make", "flash_attn"),
    [("starter", False), *((kind, None) for kind in ("starter", "lfm2 Q8_0", "gemma3 Q8_0", *quantized.STARTERS))],
    indirect=["make"],
)
def test_every_logit_is_the_same_with_right_and_wrong_guesses(make, ask, flash_attn):
    guessing, plain = make(flash_attn=flash_attn), make(flash_attn=flash_attn, speculate=False)
    for request, length in ((chat(1, 30) + "Why?", 200), (chat(2, 30) + "And then?", 20)):
        assert ask(guessing, request, max_tokens=length, **COIN) == ask(plain, request, max_tokens=length, **COIN)


@pytest.mark.parametrize("make", ["starter", "gemma3 Q8_0"], indirect=True)
def test_that_reply_did_hold_right_and_wrong_guesses(make, steps):
    written = (model := make()).generate(chat(1, 30) + "Why?", max_tokens=200, **COIN).receipt.output_tokens
    skip_unless_steady(model)
    assert len(steps) < written - 1 < sum(steps)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3, "repeat_penalty": 1.02}, {"stop": "stayed"}, {"max_tokens": 13}, {"schema": City}],
    ids=["greedy", "sampled", "stop", "length", "schema"],
)
def test_a_reply_is_the_same_with_and_without_guesses(gguf, options):
    settings = {"max_tokens": 64, "temperature": 0, "seed": 1, "prepare": False}
    guessing, plain = (Model(gguf, speculate=on, **settings).generate(REPEAT, **options) for on in (True, False))
    assert (guessing.text, guessing.state) == (plain.text, plain.state)
    assert guessing.receipt.output_tokens == plain.receipt.output_tokens


def test_a_copied_text_takes_fewer_steps_unless_the_kernels_differ(gguf, steps, monkeypatch):
    reply = (model := Model(gguf, temperature=0, max_tokens=64)).generate(REPEAT)
    skip_unless_steady(model)
    assert "harbour froze" in reply.text and len(steps) < 0.7 * reply.receipt.output_tokens
    steps.clear()
    monkeypatch.setattr(Probe, "widest_step", 1)
    assert Model(gguf, temperature=0, max_tokens=64).generate(REPEAT).text == reply.text
    assert set(steps) == {1}


def test_guesses_never_pass_the_end_of_the_window(gguf):
    model = Model(gguf, n_ctx=256, temperature=0, logit_bias={1000: 90})
    receipt = model.generate(words(150)).receipt
    assert receipt.input_tokens + receipt.output_tokens == 256 == model.engine()._scheduler._pool.context.cells
