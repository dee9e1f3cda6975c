"""`exact=False` reads less, says so in its receipts, and keeps its states to itself."""

from array import array

import pytest

from tests.engines.test_cache import settle
from tests.support import tiny
from tests.support.samples import chat, png, words
from turnchain import History, Model
from turnchain.engines.local.context import Context
from turnchain.engines.local.shifting import Cut, apply_cut, find_cut

LAYOUTS = pytest.mark.parametrize("flash_attn", [True, False], ids=["log", "lanes"])
STORY = "Tell me a very long story."
RECIPE = "Here is the recipe: take three eggs, some flour, a cup of warm milk, butter, salt and a spoon of honey. " * 4


def fast(path, **settings):
    return Model(path, **{"exact": False, "n_ctx": 1024, "temperature": 0, "prepare": False, **settings})


def assert_close(reply, reference):
    """The likeliest first tokens of `reference` are about as likely in `reply`."""
    ours = {one.token: one.logprob for one in reply.logprobs[0].top}
    for theirs in reference.logprobs[0].top[:3]:
        assert ours[theirs.token] == pytest.approx(theirs.logprob, abs=0.3)


def test_the_decoded_reply_is_kept(make, script):
    script(model := make(exact=False, max_tokens=99), "The old bridge is near the market. " * 5 + "Yes.")
    first = model.generate(chat(2) + STORY)
    second = model.generate("Why?", history=first.history, logprobs=20)
    assert second.receipt.cached_tokens == first.receipt.input_tokens + first.receipt.output_tokens - 1
    assert not first.receipt.replayable and not second.receipt.replayable
    assert_close(second, make().generate("Why?", history=first.history, logprobs=20))


def test_a_model_that_cannot_rewind_falls_back_on_the_start_of_the_last_question():
    model = fast(tiny.model("mamba"), max_tokens=4)
    model.generate(chat(4) + "Why?")
    assert model.generate(chat(4) + "How?").receipt.cached_tokens > model.count(chat(4)[:-1])


@LAYOUTS
def test_any_prefix_is_reused(gguf, flash_attn):
    model = fast(gguf, max_tokens=1, flash_attn=flash_attn)
    model.generate(f"{RECIPE}How many eggs?")
    reply = model.generate(f"{RECIPE}How many cups?", logprobs=20)
    assert reply.receipt.input_tokens - reply.receipt.cached_tokens == 8
    assert_close(reply, Model(gguf).generate(f"{RECIPE}How many cups?", logprobs=20, max_tokens=1))


@LAYOUTS
@pytest.mark.parametrize("between", [[], ["Something else."], ["One thing.", "And another."]], ids=str)
@pytest.mark.slow
def test_a_cut_moves_the_cache_and_the_model_still_sees_what_was_kept(starter, flash_attn, between):
    model = fast(starter, max_tokens=1, flash_attn=flash_attn)
    system, kept = History([("system", "Be brief.")]), History([RECIPE, ("assistant", "Thank you."), "Is it sweet?"])
    before = model.generate(system + chat(3, 30) + kept, conversation="ada")
    model.batch(between)
    after_cut = system + kept + before.message + "Repeat the recipe exactly."
    reply = model.generate(after_cut, conversation="ada", max_tokens=24)
    assert reply.receipt.cached_tokens >= model.count(system + kept)
    assert "three eggs" in reply.text


def test_moved_keys_are_those_of_their_new_positions(gguf):
    """A dropped stretch that nothing after it has seen leaves no echo, so the shift alone is compared."""
    (model := fast(gguf, max_tokens=1)).generate("Hi")
    context, tokens = model.engine()._scheduler._pool.context, model.tokenize(RECIPE)

    def logits_after(start):
        context.clear()
        context.evaluate([(0, start, tokens[:-1])], "none")
        if start:
            apply_cut(context, 0, Cut(0, start, len(tokens) - 1))
        return context.logits(*context.evaluate([(0, len(tokens) - 1, tokens[-1:])])).copy()

    assert logits_after(500) == pytest.approx(logits_after(0), abs=1)


def test_a_trimmed_chat_never_reads_its_window_again(gguf):
    model, history = fast(gguf, n_ctx=512, max_tokens=8, overflow="trim", prepare=True), chat(6, 30)
    receipts = []
    for turn in range(12):
        reply = model.generate(words(30, turn), history=history)
        history = reply.history
        receipts.append(reply.receipt)
        settle(model)
    assert len({receipt.dropped for receipt in receipts}) > 2
    assert max(receipt.input_tokens - receipt.cached_tokens for receipt in receipts[1:]) < 60


def test_another_conversations_cells_are_never_moved(gguf):
    model = fast(gguf, max_tokens=1)
    model.generate([words(40), ("assistant", "Noted."), RECIPE], conversation="ada")
    assert model.generate(RECIPE, conversation="bob").receipt.cached_tokens < 30


def test_finding_a_cut():
    def cut(old, new):
        return find_cut(array("i", old), array("i", new))

    assert cut(range(500), [0, 1, *range(200, 450), 7]) == Cut(2, 200, 250)
    assert cut([0, *range(100, 170), 5, *range(100, 300)], [0, 9]) is None
    assert cut([0, 1, *range(100, 170), 5, *range(100, 300)], [0, *range(100, 300)]) == Cut(1, 73, 200)
    assert cut(range(500), range(600)) is None
    assert cut(range(500), [0, *range(200, 250), *range(900, 999)]) is None


@LAYOUTS
@pytest.mark.slow
def test_prompts_are_packed_and_each_gets_its_own_answer(starter, monkeypatch, flash_attn):
    evaluate, packed = Context.evaluate, []

    def record(context, runs, *options):
        packed.append(sum(len(tokens) > 1 for _, _, tokens in runs))
        return evaluate(context, runs, *options)

    monkeypatch.setattr(Context, "evaluate", record)
    capitals = {"France": "Paris", "Japan": "Tokyo", "the Kingdom of Spain": "Madrid", "Italy": "Rome"}
    questions = [f"What is the capital of {country}?" for country in capitals] * 5
    replies = fast(starter, max_tokens=20, flash_attn=flash_attn).batch(questions, system_prompt=f"{RECIPE}Be brief.")
    assert all(city in reply.text for city, reply in zip([*capitals.values()] * 5, replies, strict=True))
    assert max(packed) > 2


def test_its_states_on_disk_serve_its_own_kind_only(gguf, tmp_path):
    with fast(gguf, max_tokens=8, cache_dir=tmp_path) as model:
        history = model.generate(chat(3) + STORY).history + "Why?"
    for exact in (True, False):
        with fast(gguf, max_tokens=1, cache_dir=tmp_path, exact=exact) as model:
            assert (model.generate(history).receipt.cached_tokens == 0) == exact


def test_an_image_is_read_once_and_between_its_own_tokens(gguf):
    settings = {"mmproj_path": tiny.projector(), "max_tokens": 4, "logprobs": 20}
    model = fast(gguf, **settings)
    first = model.generate("Describe it.", images=[png("red")])
    assert_close(first, Model(gguf, **settings).generate("Describe it.", images=[png("red")]))
    assert model.generate("Why?", history=first.history).receipt.cached_tokens >= first.receipt.input_tokens
