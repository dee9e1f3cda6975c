"""Guessing ahead changes how many steps a reply takes, and nothing else."""

from array import array
from types import SimpleNamespace

import pytest

from tests.conftest import need
from tests.support import quantized
from tests.support.samples import City, chat, words
from turnchain import Model
from turnchain.engines.local.guesses import WIDTHS, Guesser, StepCosts, best_width
from turnchain.engines.local.pool import Pool
from turnchain.engines.local.probe import Probe

REPEAT = "Repeat this text exactly: The harbour froze early that year, and the boats stayed in until the end of March."
FIXED_COSTS = SimpleNamespace(note=lambda width, seconds: None, of=lambda width: 0.8 + 0.2 * width)
# Two tokens to choose from make a reply that often repeats itself, and as often stops doing so.
COIN = {"temperature": 50, "top_k": 2, "top_p": 1, "min_p": 0, "logit_bias": {1000: 90, 2000: 90}}


@pytest.fixture(autouse=True)
def cheap_steps(monkeypatch):
    """Whether the engine guesses must not hang on how busy the machine is."""
    monkeypatch.setattr("turnchain.engines.local.scheduler.StepCosts", lambda: FIXED_COSTS)


@pytest.fixture
def steps(monkeypatch):
    """The width of each decoding step."""
    decode, widths = Pool.decode, []
    monkeypatch.setattr(Pool, "decode", lambda pool, s, *a: widths.append(len(s[0][1])) or decode(pool, s, *a))
    return widths


def skip_unless_steady(model):
    need(model.engine()._scheduler._pool.probe.widest_step > 2, "needs kernels that are steady, as AVX2's are")


def test_guesses_follow_the_longest_match_and_grow_surer_with_it():
    guesser = Guesser([array("i", [*range(100, 140), 7, 102, 55])])
    guesser.add([99])
    assert guesser.guesses(3) == guesser.chances(3) == []
    guesser.add([102])
    assert guesser.guesses(1) == [55]
    guesser.add([103])
    unsure = guesser.chances(3)
    guesser.add(list(range(104, 112)))
    assert guesser.guesses(3) == [112, 113, 114]
    assert guesser.chances(3) == sorted(guesser.chances(3), reverse=True) and guesser.chances(3)[2] > unsure[0]


def test_a_match_is_of_whole_tokens_and_a_loop_is_followed_round():
    guesser = Guesser([array("i", [1, 9, 256, 0, 5])])
    guesser.add([1])
    assert guesser.guesses(1) == [9]
    guesser.add([3, 4, 3, 4])
    assert guesser.guesses(5) == [3, 4, 3, 4, 3]


def test_a_reply_whose_matches_lead_nowhere_learns_that():
    fresh, misled = (Guesser([array("i", [1, 2, 3, 4, 5])]) for _ in range(2))
    for other in range(100, 120):
        misled.add([1, 2, 3, 4, other])
    for guesser in (fresh, misled):
        guesser.add([1, 2, 3, 4])
    assert best_width(misled.chances(7), StepCosts()) == 1
    assert misled.chances(1)[0] < fresh.chances(1)[0] / 4


@pytest.mark.parametrize(
    ("chance", "cost_of_a_token", "width"), [(0.95, 0.3, 8), (0.95, 1, 1), (0.6, 0.3, 2), (0.2, 0.3, 1), (0.3, 0, 8)]
)
def test_the_width_follows_from_the_chances_and_the_measured_costs(chance, cost_of_a_token, width):
    costs, chances = StepCosts(), [chance**ahead for ahead in range(1, 8)]
    for tokens in (1, *WIDTHS) * 5:
        costs.note(tokens, 0.02 * (1 + cost_of_a_token * (tokens - 1)))
    assert best_width(chances, costs) == width and best_width(chances[:2], costs) == min(width, 3)


def test_a_width_that_was_timed_in_a_busy_moment_is_tried_again():
    costs = StepCosts()
    for tokens in (1, *WIDTHS) * 5:
        costs.note(tokens, tokens**2)
    assert best_width([1] * 7, costs) == 1
    for _ in range(800):
        costs.note(1, 1)
    assert best_width([1] * 7, costs) == 8


@pytest.mark.parametrize(
    ("make", "flash_attn"),
    [
        ("shallow", True),
        ("shallow", False),
        *((kind, None) for kind in ("shallow", "lfm2 Q8_0", "gemma3 Q8_0", *quantized.SHALLOW)),
    ],
    indirect=["make"],
)
@pytest.mark.slow
def test_every_logit_is_the_same_with_right_and_wrong_guesses(make, ask, flash_attn):
    guessing, plain = make(flash_attn=flash_attn), make(flash_attn=flash_attn, speculate=False)
    for request, length in ((chat(1, 30) + "Why?", 200), (chat(2, 30) + "And then?", 20)):
        assert ask(guessing, request, max_tokens=length, **COIN) == ask(plain, request, max_tokens=length, **COIN)


@pytest.mark.parametrize("make", ["shallow", "gemma3 Q8_0"], indirect=True)
def test_that_reply_did_hold_right_and_wrong_guesses(make, steps):
    written = (model := make()).generate(chat(1, 30) + "Why?", max_tokens=200, **COIN).receipt.output_tokens
    skip_unless_steady(model)
    assert len(steps) < written - 1 < sum(steps)


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3, "repeat_penalty": 1.02}, {"stop": "stayed"}, {"max_tokens": 13}, {"schema": City}],
    ids=["greedy", "sampled", "stop", "length", "schema"],
)
@pytest.mark.slow
def test_a_reply_is_the_same_with_and_without_guesses(starter, options):
    settings = {"max_tokens": 64, "temperature": 0, "seed": 1, "prepare": False}
    guessing, plain = (Model(starter, speculate=on, **settings).generate(REPEAT, **options) for on in (True, False))
    assert (guessing.text, guessing.state) == (plain.text, plain.state)
    assert guessing.receipt.output_tokens == plain.receipt.output_tokens


def test_a_copied_text_takes_fewer_steps_unless_the_kernels_differ(starter, steps, monkeypatch):
    reply = (model := Model(starter, temperature=0, max_tokens=64)).generate(REPEAT)
    skip_unless_steady(model)
    assert "harbour froze" in reply.text and len(steps) < 0.7 * reply.receipt.output_tokens
    steps.clear()
    monkeypatch.setattr(Probe, "widest_step", 1)
    assert Model(starter, temperature=0, max_tokens=64).generate(REPEAT).text == reply.text
    assert set(steps) == {1}


def test_without_the_reference_kernels_the_trial_still_keeps_replies_exact(gguf, ask, monkeypatch):
    monkeypatch.setattr("turnchain.engines.local.context.reference_switch", lambda context: lambda on: None)
    guessing, plain = (Model(gguf, speculate=on, temperature=0, max_tokens=30, seed=1) for on in (True, False))
    assert ask(guessing, REPEAT) == ask(plain, REPEAT)


def test_guesses_never_pass_the_end_of_the_window(gguf):
    model = Model(gguf, n_ctx=256, temperature=0, logit_bias={1000: 90})
    receipt = model.generate(words(150)).receipt
    assert receipt.input_tokens + receipt.output_tokens == 256 == model.engine()._scheduler._pool.context.cells
