import json

import pytest

from tests.support import tiny
from tests.support.samples import ADD, SHOTS, City, chat, python, words
from turnchain import History, Model, Profile
from turnchain.errors import ReplayError, SnapshotError

FRESH = """
    import json, sys, turnchain
    history, options = turnchain.History.from_json(sys.argv[2]), json.loads(sys.argv[3])
    reply = turnchain.Model(sys.argv[1], n_ctx=1024).generate(history, **options)
    print(json.dumps({"text": reply.text, "receipt": dict(reply.receipt)}))
"""


def fresh_process(gguf, messages, **options):
    return json.loads(python(FRESH, gguf, History.of(messages).to_json(), json.dumps(options)))


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.8, "seed": 5}], ids=["greedy", "seeded"])
@pytest.mark.slow
def test_every_warm_reply_of_12_turns_equals_a_fresh_processes(gguf, sampling):
    history, options = History(), {**sampling, "max_tokens": 24}
    with Model(gguf, n_ctx=1024) as model:
        for turn in range(12):
            messages = history + f"Tell me about {words(4 + 5 * (turn % 3), turn)}."
            reply, cold = model.generate(messages, **options), fresh_process(gguf, messages, **options)
            assert (reply.text, cold["receipt"]["cached_tokens"]) == (cold["text"], 0)
            assert reply.receipt.cached_tokens > reply.receipt.input_tokens - 130
            history = reply.history


def test_unseeded_replies_differ_and_each_replays(model, gguf):
    runs = [fresh_process(gguf, "Invent a story.", temperature=1, max_tokens=32) for _ in range(3)]
    assert len({run["text"] for run in runs}) == 3
    assert all(model.replay(run["receipt"], "Invent a story.").text == run["text"] for run in runs)


def test_a_trimmed_turn_replays_from_a_later_history(model):
    reply = model.generate("Why?", history=chat(60), overflow="trim", temperature=1, repeat_penalty=1.2)
    assert reply.receipt.dropped
    assert model.replay(reply.receipt.to_json(), reply.history + "Later.").history == reply.history


def test_a_cancelled_reply_replays_as_far_as_it_went(model):
    stream = model.stream("Tell me a very long story.", max_tokens=400)
    next(stream), stream.cancel()
    assert model.replay(stream.reply.receipt, stream.reply.history).text == stream.reply.text


@pytest.mark.slow
def test_replay_names_the_input_that_differs(starter):
    model = Model(starter, temperature=0, prepare=False)
    inputs = {"system_prompt": "Be brief.", "profile": Profile(prefix="Q: "), "tools": [ADD], "schema": City}
    others = {
        "system_prompt": "Be long.",
        "profile": Profile(prefix="A: "),
        "tools": [City],
        "schema": {"type": "null"},
    }
    reply = model.generate("Describe Paris.", history=SHOTS, max_tokens=80, parallel_tool_calls=False, **inputs)
    assert model.replay(reply.receipt, reply.history, **inputs).message == reply.message
    for name in inputs:
        # A bare snapshot has lost the inputs that were kept beside the reply.
        for value, history in ((others[name], reply.history), (None, History.from_json(reply.history.to_json()))):
            with pytest.raises(ReplayError, match=name):
                model.replay(reply.receipt, history, **inputs | {name: value})
    with pytest.raises(ReplayError, match="first 2 messages"):
        model.replay(reply.receipt, chat(2), **inputs)
    with pytest.raises(ReplayError, match="question"):
        model.replay(reply.receipt, SHOTS + "Describe Rome.", **inputs)
    with pytest.raises(ReplayError, match="model file"):
        Model(tiny.model()).replay(reply.receipt, reply.history, **inputs)


def test_an_edited_or_unknown_receipt_is_noticed(model):
    reply = model.generate("Invent a story.", temperature=1, seed=1)
    with pytest.raises(ReplayError, match="reply differs"):
        model.replay({**reply.receipt, "seed": 2}, reply.history)
    for change in ({"receipt_version": 3}, {"seed": "x"}, {"dropped": [3]}):
        with pytest.raises(SnapshotError):
            model.replay({**reply.receipt, **change}, reply.history)


@pytest.mark.parametrize("made", [{"flash_attn": True}, {"flash_attn": False, "type_k": "q8_0"}, {}])
@pytest.mark.parametrize("replayed", [{}, {"exact": False}])
def test_a_replay_takes_its_kernels_from_the_receipt(gguf, made, replayed):
    with Model(gguf, n_ctx=1024, **made) as maker:
        reply = maker.generate(chat(4) + "Why?", max_tokens=12, logprobs=0)
    with Model(gguf, n_ctx=1024, **replayed) as other:
        other.generate(reply.history + "And then?", max_tokens=4)
        again = other.replay(reply.receipt, reply.history)
    assert again.logprobs == reply.logprobs and again.receipt.replayable


@pytest.mark.filterwarnings("error::turnchain.GpuWarning")
def test_a_receipt_that_names_no_kernels_is_replayed_with_flash_attention(model, gguf):
    reply = Model(gguf, n_ctx=1024, flash_attn=True).generate(chat(4) + "Why?", max_tokens=12, logprobs=0)
    old = reply.receipt.to_dict()
    old["model"]["runtime"] = old["model"]["runtime"].partition(" flash_attn")[0]
    assert model.replay(old, reply.history).logprobs == reply.logprobs


def test_a_receipt_whose_prompt_has_changed_since_says_so(model):
    old = model.generate("Describe Paris.", schema=City, max_tokens=80).receipt.to_dict()
    # The first release did not show the schema, so its prompt was the bare question's.
    bare = model.generate("Describe Paris.", max_tokens=1).receipt
    old |= {"prompt_sha256": bare.prompt_sha256, "input_tokens": bare.input_tokens}
    with pytest.raises(
        ReplayError, match=rf"another prompt.*receipt has {bare.input_tokens}.*shown the model its schema"
    ):
        model.replay(old, "Describe Paris.", schema=City)
