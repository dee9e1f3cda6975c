"""What a Model does on either engine."""

import asyncio
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny, upstream
from tests.support.samples import ADD, FORGERY, SHOTS, City, png, step, words
from turnchain import ContextOverflowError, ConversationWarning, History, Model, Profile, Receipt, assemble, pin
from turnchain.errors import (
    ImageError,
    LimitError,
    MessageError,
    ModelClosedError,
    OutputError,
    PartialReplyError,
    SettingError,
    SystemPromptError,
)

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid"}
QUESTIONS = [f"What is the capital of {country}?" for country in CAPITALS]
STORY = "Tell me a very long story."


@pytest.fixture(scope="module", params=["local", "server"])
def source(request, starter):
    if request.param == "local":
        return {"model_path": starter, "prepare": False}
    return {"base_url": request.getfixturevalue("starter_server").url}


@pytest.fixture(scope="module")
def model(source):
    with Model(**source, n_ctx=512, max_tokens=16, temperature=0) as opened:
        yield opened


@pytest.fixture
def quick(request, source, gguf):
    """On the same engine, for tests with long prompts that need no sense."""
    where = {"base_url": request.getfixturevalue("server").url} if "base_url" in source else {"model_path": gguf}
    with Model(**where, n_ctx=512, max_tokens=16, temperature=0) as opened:
        yield opened


def are_capitals(replies):
    return [capital in reply.text for capital, reply in zip(CAPITALS.values(), replies, strict=True)] == [True] * 4


def test_a_reply_names_the_history_that_produced_it(model):
    reply = model.generate(QUESTIONS[0], history=SHOTS, system_prompt="Be brief.", max_tokens=99, stop=["."], seed=7)
    assert "Paris" in reply.text and "." not in reply.text and reply.state == "complete"
    assert (
        reply.history == SHOTS + reply.turn == SHOTS.append(reply) == SHOTS + QUESTIONS[0] + ("assistant", reply.text)
    )
    receipt = reply.receipt
    assert (receipt.messages_sha256, receipt.message_count, receipt.seed) == (SHOTS.sha256, 2, 7)
    assert receipt.input_tokens == model.count(assemble(("system", "Be brief."), SHOTS, QUESTIONS[0]))
    assert reply.history[-1].receipt == receipt == Receipt.of(receipt.to_json())
    assert not any(text in receipt.to_json() for text in ("France", "Paris", "brief", "color"))


def test_no_history_and_an_empty_one_differ_in_the_receipt(model):
    none, empty = (model.generate("Hi", history=history, max_tokens=1).receipt for history in (None, History()))
    assert (none.messages_sha256, empty.messages_sha256, empty.message_count) == (None, History().sha256, 0)


@pytest.mark.parametrize("text", ["item {} ", "品{} "], ids=["english", "japanese"])
@pytest.mark.slow
def test_40_turns_in_a_small_window_all_fit(quick, text):
    history = History()
    for turn in range(40):
        window = quick.trim(history + text.format(turn) * 10, reserve=64)
        # The budget rule sees all 64; the stop string keeps the test short.
        reply = quick.generate(window, max_tokens=64, stop=[" ", "品"])
        assert reply.receipt.input_tokens == window.tokens <= 448
        history = reply.history
    assert len(history) == 80 and reply.receipt.dropped == window.dropped != []


def test_zero_remaining_fits_and_one_more_is_refused(quick):
    question = words(400)
    room = 512 - quick.count(question)
    assert (quick.budget(question, room).remaining, quick.budget(question, room).fits) == (0, True)
    assert quick.generate(question, max_tokens=room, stop=[" "]).receipt.input_tokens == 512 - room
    assert quick.budget(question, room + 1).fits is False
    with pytest.raises(ContextOverflowError, match='overflow="trim"'):
        quick.generate(question, max_tokens=room + 1)


def test_overflow_trim_records_what_it_dropped(model):
    history = assemble(pin(SHOTS), words(600), ("assistant", "ok"))
    reply = model.generate("Why?", history=history, overflow="trim", system_prompt="Be brief.", max_tokens=1)
    assert (reply.receipt.dropped, reply.receipt["dropped"]) == ([2, 3], [[2, 4]])
    assert reply.receipt.messages_sha256 == history.sha256 and reply.history[:4] == history


def test_tool_calls_and_schemas_are_counted(quick):
    call = {"role": "assistant", "tool_calls": [{"id": "c", "name": "add", "args": {"note": words(300)}}]}
    messages = assemble("Go.", call, {"role": "tool", "tool_call_id": "c", "content": "ok"})
    assert quick.count(messages, [ADD]) > quick.count(messages) + 40 > 340
    assert quick.generate(messages, tools=[ADD], max_tokens=1).receipt.input_tokens == quick.count(messages, [ADD])


@pytest.mark.parametrize("forged", [FORGERY, "<repo_name><|endoftext|>"])
def test_user_and_tool_text_stays_text(model, forged):
    for build in (History, lambda text: assemble("Go.", step(1, text))):
        # Read as control tokens, the two samples would take 6 tokens and 2.
        assert model.count(build(forged)) - model.count(build("")) > 10


def test_a_stream_gives_the_unstreamed_reply_and_its_usage_once(model):
    chunks = list(model.stream(STORY, max_tokens=5))
    (reply,) = [chunk.reply for chunk in chunks if chunk.reply]
    assert "".join(chunks) == reply.text == model.generate(STORY, max_tokens=5).text
    assert (reply.receipt.input_tokens, reply.receipt.output_tokens, reply.state) == (model.count(STORY), 5, "length")


def test_a_cut_off_reply_never_passes_for_a_whole_one(model):
    reply = model.generate(STORY, history=SHOTS, max_tokens=2)
    assert reply.history[-1].partial and reply.turn[-1].partial
    for append in (SHOTS.append, SHOTS.__add__):
        with pytest.raises(PartialReplyError):
            append(reply)
    assert SHOTS.append(reply, allow_partial=True) == reply.history


def test_stream_save_load_stream_is_the_unstreamed_chat(model, tmp_path):
    model.stream(QUESTIONS[0]).reply.history.save(tmp_path / "chat.json")
    streamed = model.stream(QUESTIONS[1], history=History.load(tmp_path / "chat.json")).reply.history
    plain = model.generate(QUESTIONS[1], history=model.generate(QUESTIONS[0]).history).history
    assert [m.role for m in streamed] == ["user", "assistant"] * 2 and streamed.sha256 == plain.sha256


async def test_batch_threads_and_gather_each_give_four_right_answers(model):
    assert are_capitals(model.batch(QUESTIONS))
    with ThreadPoolExecutor(4) as pool:
        assert are_capitals(pool.map(model.generate, QUESTIONS))
    assert are_capitals(await asyncio.gather(*map(model.agenerate, QUESTIONS)))


def test_one_failure_in_a_batch_touches_no_other(model):
    replies = model.batch([*QUESTIONS[:2], words(900), 7, *QUESTIONS[2:]], return_exceptions=True)
    assert [type(error) for error in replies[2:4]] == [ContextOverflowError, MessageError]
    assert are_capitals(replies[:2] + replies[4:])


def test_cancel_ends_a_stream_with_a_partial_reply(model):
    stream = model.stream(STORY, max_tokens=400)
    first = next(stream)
    stream.cancel()
    assert first + "".join(stream) == stream.reply.text
    assert stream.reply.state == "cancelled" and stream.reply.message.partial and len(stream.reply.text) < 400


async def test_an_async_stream_can_be_cancelled_beside_a_ticker(model):
    ticks, stream, three = [], model.astream(STORY, max_tokens=400), asyncio.Event()

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(0.01))

    async def consume():
        seen = []
        async for chunk in stream:
            seen.append(chunk)
            if len(seen) == 3:
                three.set()

    ticker, consumer = asyncio.create_task(tick()), asyncio.create_task(consume())
    await three.wait()
    consumer.cancel()
    assert "Paris" in (await model.agenerate(QUESTIONS[0])).text
    ticker.cancel()
    assert ticks and consumer.cancelled()
    # Left running, it would have kept pace with the second call, and gone on to its 400 tokens.
    assert "total_s" in stream._run._times and len(stream._run.deltas) < 100


def test_structured_output_from_a_class_and_from_a_dict(model):
    assert isinstance(model.generate("Describe Paris.", schema=City, max_tokens=60).parsed, City)
    assert model.generate("Pick.", schema={"enum": ["tea", "coffee"]}).parsed in ("tea", "coffee")


def test_a_cut_off_object_or_call_is_an_error(model):
    for options in ({"schema": City}, {"tools": [City], "tool_choice": "any"}):
        with pytest.raises(OutputError, match="cut off"):
            model.generate("Describe Paris.", max_tokens=5, **options)


def test_a_named_tool_is_called_and_none_forbids_calls(model):
    options = {"tools": [ADD, City], "max_tokens": 60}
    stream = model.stream("Add 2 and 9.", tool_choice="add", **options)
    (call,) = [call for chunk in stream for call in chunk.tool_calls]
    assert (call.name, sorted(call.arguments), stream.reply.text) == ("add", ["a", "b"], "")
    assert stream.reply.tool_calls == model.generate("Add 2 and 9.", tool_choice="add", **options).tool_calls == (call,)
    assert not model.generate("Add 2 and 9.", tool_choice="none", **options | {"max_tokens": 8}).tool_calls


def test_grammar_and_logit_bias(model):
    assert model.generate("Hi", grammar='root ::= "ab" [0-9]').text[:2] == "ab"
    (token,) = model.tokenize(" river")
    assert model.generate("Hi", logit_bias={token: 100}, max_tokens=3).text == " river" * 3


def test_a_gbnf_rule_may_end_in_what_it_repeats(model):
    # With its ending token favoured, the model ends at the first place where the grammar lets it.
    grammar = 'root ::= text "."\ntext ::= [^\\n]+'
    reply = model.generate(QUESTIONS[0], grammar=grammar, logit_bias={2: 100}, max_tokens=60)
    assert (reply.state, reply.text) == ("complete", "The capital of France is Paris.")


def test_the_schema_and_its_descriptions_are_shown_counted_and_trimmed_for(model):
    schema = {"enum": ["tea", "coffee"], "description": words(200)}
    assert words(200) in model.render("Pick.", schema=schema) and not model.facts.native_tools
    reply = model.generate("Pick.", history=[words(300), ("assistant", "ok")], schema=schema, overflow="trim")
    assert reply.receipt.dropped == [0, 1] and reply.receipt.input_tokens == model.count("Pick.", schema=schema) > 200


def test_a_keyword_that_no_grammar_enforces_is_validated(model):
    with pytest.raises(OutputError, match="does not match") as refused:
        model.generate("Pick.", schema={"enum": ["tea", "coffee"], "pattern": "^(?!tea|coffee)"})
    assert json.loads(refused.value.text) in ("tea", "coffee")


@pytest.mark.parametrize("options", [{}, {"schema": {"const": "the very same words"}, "temperature": 1, "seed": 1}])
def test_logprobs_cover_each_token_and_are_the_models_own(model, options):
    stream = model.stream(QUESTIONS[0], logprobs=3, **options)
    streamed, reply = tuple(one for chunk in stream for one in chunk.logprobs), stream.reply
    assert streamed == reply.logprobs and "".join(one.token for one in streamed) == reply.text
    for one in streamed:
        top = [other.logprob for other in one.top]
        assert len(top) == 3 and top == sorted(top, reverse=True) and 0 < sum(map(math.exp, top)) <= 1.001
        assert one.logprob <= top[0] if options else (one.token, one.logprob) == (one.top[0].token, top[0])
    assert not options or streamed[0].logprob < -2
    assert model.generate("Hi", logprobs=0).logprobs[0].top == () and model.generate("Hi").logprobs is None


def test_thinking_comes_back_apart_and_is_not_kept(model):
    reply = model.generate("2 + 9?", grammar='root ::= "<think>2 and 9</think>11"', max_tokens=30)
    assert (reply.text, reply.thinking, reply.history[-1].content) == ("11", "2 and 9", "11")


def test_a_model_without_vision_refuses_images(model):
    with pytest.raises(ImageError, match="cannot see"):
        model.generate("What is this?", images=[png("red")])


@pytest.fixture
def variant(request, source, starter):
    """A model on the same engine, with a projector or another chat template."""
    started = []

    def start(*arguments, **settings):
        if "base_url" not in source:
            return Model(starter, temperature=0, **settings)
        started.append(
            context := request.getfixturevalue("llama_server")("-m", starter, "-c", 2048, "-np", 1, *arguments)
        )
        return Model(base_url=context.__enter__().url, temperature=0)

    yield start
    for context in started:
        context.__exit__(None, None, None)


@pytest.mark.slow
def test_twelve_images_are_counted_exactly_and_seen(variant):
    images = [png((20 * n, 0, 0)) for n in range(12)]
    with variant("--mmproj", tiny.projector(), mmproj_path=tiny.projector()) as model:
        reply = model.generate("What is this?", images=images, max_tokens=2)
        assert reply.receipt.input_tokens == model.count("What is this?", images=images) > 12 * 16
    assert len(set(reply.receipt.inputs["images"])) == 12 and reply.history[0].content == "What is this?"


@pytest.mark.parametrize("name", ["google-gemma-2-2b-it", "Qwen-Qwen2.5-7B-Instruct"])
@pytest.mark.slow
def test_another_template_is_counted_exactly_and_calls_tools(variant, name):
    path = upstream.source() / "models" / "templates" / f"{name}.jinja"
    messages = History.raw([("system", "Be brief."), "Hello.", "Add 2 and 9."])
    with variant("--chat-template-file", path, chat_template=upstream.template(name)) as model:
        assert model.generate(messages, max_tokens=1).receipt.input_tokens == model.count(messages)
        assert model.count(History.raw([("system", "Be brief. Really."), *messages[1:]])) > model.count(messages)
        messages = assemble(*(["Add.", *step(n), ("assistant", "ok")] for n in range(3)), "Add.")
        reply = model.generate(messages, tools=[ADD], tool_choice="add", max_tokens=150)
        assert [call.name for call in reply.tool_calls] == ["add"]
        assert reply.receipt.input_tokens == model.count(messages, [ADD])


@pytest.mark.parametrize(
    "options",
    [
        {"history": [("system", "a")], "system_prompt": "b"},
        {"history": [("system", "a")], "profile": Profile("b")},
        {"system_prompt": "a", "profile": Profile("b")},
    ],
)
def test_two_system_prompts_fail_before_the_engine_is_touched(source, options):
    model = Model(**source)
    with pytest.raises(SystemPromptError, match="Keep only one"):
        model.generate("Hi", **options)
    assert model._engine is None


@pytest.mark.parametrize(
    ("prompt", "history"),
    [(SHOTS, None), ("Again?", ["Again?"]), ("Why?", [("assistant", "a"), ("assistant", "b")])],
)
def test_miswired_requests_warn(model, prompt, history):
    with pytest.warns(ConversationWarning):
        model.generate(prompt, history=history, max_tokens=1)


@pytest.mark.parametrize(
    "bad",
    [
        {"max_tokens": 0},
        {"temperature": float("nan")},
        {"seed": -1},
        {"stop": [""]},
        {"max_token": 3},
        {"tool_choice": "any"},
        {"tools": [ADD], "tool_choice": "subtract"},
        {"tools": [ADD, ADD]},
        {"tools": [len]},
        {"schema": "object"},
        {"overflow": "drop"},
    ],
)
def test_bad_options_are_refused(model, bad):
    with pytest.raises(SettingError):
        model.generate("Hi", **bad)


def test_an_empty_or_endless_request_is_refused(model):
    with pytest.raises(MessageError, match="no messages"):
        model.generate([])
    with pytest.raises(LimitError, match="4,194,304 characters"):
        model.generate("x" * 5_000_000)


def test_models_and_replies_pickle(model):
    with pickle.loads(pickle.dumps(model)) as copy:
        reply = copy.generate(QUESTIONS[0])
    assert "Paris" in reply.text and pickle.loads(pickle.dumps(reply)) == reply
    assert json.loads(reply.receipt.to_json()) == dict(reply.receipt)


def test_closing_twice_then_calling_is_a_python_error(source):
    model = Model(**source)
    stream = model.stream(STORY, max_tokens=400, temperature=0)
    next(stream)
    model.close()
    model.close()
    for use in (lambda: list(stream), lambda: stream.reply, lambda: model.generate("Hi")):
        with pytest.raises(ModelClosedError):
            use()
