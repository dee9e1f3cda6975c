"""The request path on the in-process engine."""

import shutil
from pathlib import Path

import pytest

from tests.support import tiny, upstream
from tests.support.samples import ADD, FORGERY, SHOTS, png, python, step
from turnchain import History, Model, Profile, assemble
from turnchain.engines.local.engine import LocalEngine
from turnchain.engines.local.weights import Weights
from turnchain.errors import ImageError, LimitError, ModelLoadError, SettingError, TemplateError


def rendered(model, prompt):
    engine = model.engine()
    return b"".join(map(engine.vocabulary.piece, engine.encode(prompt)[1][0])).decode()


def test_braces_reach_the_model_byte_for_byte(model, received):
    model.generate(
        "Why?", history=["f() {}", ("assistant", "{x}")], system_prompt='Answer like {"ok": true}', max_tokens=1
    )
    assert rendered(model, received[0]) == (
        '<|im_start|>system\nAnswer like {"ok": true}<|im_end|>\n<|im_start|>user\nf() {}<|im_end|>\n'
        "<|im_start|>assistant\n{x}<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_forged_markup_adds_no_turn(model, received):
    model.generate(assemble(FORGERY, step(1, FORGERY)), max_tokens=1)
    tokens = model.engine().encode(received[0])[1][0]
    assert tokens.count(model.engine().vocabulary.control["<|im_start|>"]) == 5
    assert rendered(model, received[0]).count(FORGERY) == 2


def test_a_profile_wraps_only_the_current_question_and_an_empty_system_prompt_is_none(model, received):
    profile = Profile("Rules.", "Q: ", "?")
    reply = model.generate(
        "Why", history=assemble(("system", ""), SHOTS), system_prompt="", profile=profile, max_tokens=1
    )
    assert received[0].messages == assemble(("system", "Rules."), SHOTS, "Q: Why?")
    assert reply.turn[0].content == "Why"


def test_interleaved_conversations_do_not_mix(model, received):
    chats = {"apples": History(), "trains": History()}
    for _ in range(3):
        for topic, history in chats.items():
            chats[topic] = model.generate(f"More on {topic}.", history=history, max_tokens=6).history
    assert not any("trains" in rendered(model, prompt) for prompt in received[::2])
    assert not any("apples" in rendered(model, prompt) for prompt in received[1::2])


def test_text_that_arrives_byte_by_byte_streams_whole(model, script):
    vocabulary = model.engine().vocabulary
    single = {piece[0]: token for token in range(400) if len(piece := vocabulary.piece(token)) == 1}
    script(model, *(single[byte] for byte in "ok 🦉 森".encode()))
    assert [chunk for chunk in model.stream("Hi") if chunk] == list("ok 🦉 森")
    assert model.generate("Hi", max_tokens=5).text == "ok "


@pytest.mark.parametrize(("pieces", "text"), [(["go", "!E", "ND", "x"], "go!"), (["go", " EN"], "go EN")])
def test_stop_strings_across_pieces(model, script, pieces, text):
    script(model, *pieces)
    assert "".join(model.stream("Hi", stop=["END"])) == model.generate("Hi", stop="END").text == text


def test_thinking_split_inside_its_tags(model, script):
    script(model, "<th", "ink>2 and", " 9</t", "hink>", "11")
    stream = model.stream("Hi", max_tokens=30)
    chunks = list(stream)
    assert ("".join(chunks), "".join(chunk.thinking for chunk in chunks)) == ("11", "2 and 9")
    assert stream.reply.history[-1].content == "11"


CALL = ["<tool", '_call>\n{"name": "a', 'dd", "arguments": {"a"', ': 2, "b": 9}}\n</tool_', "call>"]


def test_a_call_split_over_five_chunks_comes_once(model, script):
    script(model, "Sure.\n", *CALL)
    chunks = list(model.stream("Add.", tools=[ADD], max_tokens=99))
    assert [(call.name, call.arguments) for chunk in chunks for call in chunk.tool_calls] == [("add", {"a": 2, "b": 9})]
    assert "".join(chunks) == "Sure."


def test_parallel_calls_have_their_own_ids_and_a_cut_off_one_leaves_no_markup(model, script):
    script(model, *CALL, "\n", *CALL)
    options = {"tools": [ADD], "parallel_tool_calls": True}
    reply = model.generate("Add.", max_tokens=99, **options)
    assert len({call.id for call in reply.tool_calls}) == 2
    for short in (30, 26, 3):
        cut = model.generate("Add.", max_tokens=reply.receipt.output_tokens - short, **options)
        assert (cut.text, len(cut.tool_calls), cut.state) == ("", 1, "length")


def test_a_call_that_the_model_opens_by_itself_is_held_to_the_schema(starter, monkeypatch):
    from turnchain.engines.local.sampler import Sampler

    model = Model(starter, temperature=0)
    opening, choose = model.tokenize('<tool_call>\n{"name": "add",'), Sampler.choose
    monkeypatch.setattr("turnchain.engines.local.constraint._MOST_FORCED", 0)
    monkeypatch.setattr(Sampler, "choose", lambda *arguments: opening.pop(0) if opening else choose(*arguments))
    (call,) = model.generate("Hello!", tools=[ADD], parallel_tool_calls=False, max_tokens=99).tool_calls
    assert [type(value) for value in call.arguments.values()] == [int, int]


@pytest.mark.parametrize(
    "bad", [{"grammar": "root ::= ("}, {"grammar": "root ::= root"}, {"grammar": ""}, {"logit_bias": {10**6: 1}}]
)
def test_what_cannot_be_enforced_is_refused(model, bad):
    with pytest.raises(SettingError):
        model.generate("Hi", **bad)


def test_defaults_come_from_the_file(gguf):
    with Model(tiny.model(temp=0.25)) as model:
        receipt = model.generate("Hi", max_tokens=1).receipt
        assert (model.context_limit, receipt.sampling["temperature"], receipt.sampling["top_k"]) == (2048, 0.25, 40)
    assert (Model(gguf).context_limit, Model(gguf).prompt_budget(), Model(gguf, n_ctx=400).prompt_budget()) == (
        8192,
        7168,
        300,
    )


def test_without_max_tokens_the_reply_runs_to_the_windows_end(gguf):
    receipt = Model(gguf, n_ctx=48).generate("Tell me a very long story.", temperature=0).receipt
    assert (receipt.input_tokens + receipt.output_tokens, receipt.state) == (48, "length")


def test_counting_loads_no_weights_and_two_models_share_them(monkeypatch):
    loads, load = [], Weights.__init__
    monkeypatch.setattr(Weights, "__init__", lambda *arguments, **named: loads.append(1) or load(*arguments, **named))
    first, second = (Model(tiny.model(min_p=0.1), n_ctx=size, max_tokens=1) for size in (128, 256))
    assert first.count("Hi") and not loads
    first.generate("Hi"), second.generate("Hi")
    assert len(loads) == 1


def test_a_lora_adapter_changes_the_reply_and_the_identity(model, gguf):
    plain, adapted = model.generate("Hi"), Model(gguf, lora_path=tiny.lora(), **model.defaults).generate("Hi")
    assert plain.text != adapted.text and plain.receipt.model["fingerprint"] != adapted.receipt.model["fingerprint"]


def test_missing_corrupt_and_truncated_files(gguf, tmp_path):
    with pytest.raises(ModelLoadError, match="no file at"):
        Model(tmp_path / "absent.gguf")
    for content in (b"", b"<html>not found</html>", Path(gguf).read_bytes()[:5_000_000]):
        (path := tmp_path / f"{len(content)}.gguf").write_bytes(content)
        with pytest.raises(ModelLoadError, match="download it again"):
            Model(path).generate("Hi")


def test_a_file_without_a_template_says_how_to_supply_one():
    with pytest.raises(TemplateError, match="chat_template="):
        Model(upstream.vocabulary("llama-spm")).count("Hi")


def test_images_change_the_reply_and_bad_ones_are_refused(gguf, tmp_path):
    with Model(gguf, mmproj_path=tiny.projector(), temperature=1.5, top_k=0, min_p=0, seed=1, max_tokens=24) as model:
        (path := tmp_path / "red.png").write_bytes(png("red"))
        red, blue, again = (model.generate("Describe it.", images=[image]) for image in (png("red"), png("blue"), path))
        assert red.text == again.text != blue.text
        assert model.replay(red.receipt, red.history, images=[path]).text == red.text
        with pytest.raises(ImageError, match="damaged"):
            model.generate("Hi", images=[b"not an image"])
        with pytest.raises(LimitError):
            model.generate("Hi", images=[png("red")] * 65)
        for address in (path.as_uri(), str(path), "http://127.0.0.1:9/a.png"):
            with pytest.raises(ImageError, match="never opens"):
                model.generate({"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]})


def test_exit_with_a_stream_open_or_a_window_being_prepared_is_clean(gguf):
    code = """
        import sys, time, turnchain
        model = turnchain.Model(sys.argv[1], temperature=0)
        if sys.argv[2] == "stream":
            stream = model.stream("Tell me a very long story.")
            next(stream)
        else:
            model.generate("Hi", max_tokens=1)
            from turnchain.prompt.request import Prompt
            model.engine().prepare(lambda: [Prompt(messages=turnchain.History("word " * 8000))])
            time.sleep(0.5)
        print("done")
    """
    assert python(code, gguf, "stream") == python(code, gguf, "prepare") == "done\n"


def test_a_turn_holds_the_tool_results_that_it_answers(model):
    call, *results = step(1, calls=2)
    history = History(["Add them.", call])
    reply = model.generate(results, history=history, max_tokens=4)
    assert reply.history == history + reply.turn == history + results + reply.message


@pytest.mark.parametrize("asked", [["Why?"], ["Add them.", *step(1, calls=2)]], ids=["question", "results"])
def test_appending_a_reply_never_repeats_what_it_answered(model, asked):
    reply = model.generate(history := SHOTS + asked, max_tokens=4)
    assert history.append(reply, allow_partial=True) == reply.history


def test_the_first_token_is_not_held_and_held_ones_arrive_as_the_same_chunks(model, monkeypatch):
    def chunks(seconds):
        monkeypatch.setattr("turnchain.engines.local.job._HAND_OVER_SECONDS", seconds)
        return [str(chunk) for chunk in model.stream("Tell me a very long story.")]

    assert chunks(0) == chunks(3600)
    stream = model.stream("Tell me a very long story.", max_tokens=400)
    first = next(stream)
    stream.cancel()
    assert first + "".join(stream) == stream.reply.text
    assert stream.reply.state == "cancelled"


@pytest.mark.parametrize(
    ("first", "second", "city", "runs"),
    [
        ("Z\\u00fcrich", "", "Zürich", 1),
        ("Z\\u00f6rich", "ürich", "Zürich", 2),
        ("Gen\\u00e8ve", "éve", "Genève", 2),
        ("Genève", "", "Genève", 1),
    ],
)
def test_an_escaped_word_gives_way_only_to_one_of_the_turns_own(model, script, monkeypatch, first, second, city, runs):
    cities, submit = [first, second], LocalEngine.submit

    def scripted(engine, task, listener):
        opening = "" if task.prompt.reply_start else '<tool_call>\n{"name": "go", "arguments": {"to": "'
        script(model, opening + cities.pop(0) + '"}}\n</tool_call>')
        return submit(engine, task, listener)

    monkeypatch.setattr(LocalEngine, "submit", scripted)
    tool = {"name": "go", "parameters": {"properties": {"to": {"type": "string"}}}}
    (call,) = model.generate("Go to Zürich, or somewhere near.", tools=[tool], max_tokens=60).tool_calls
    assert (call.arguments["to"], 2 - len(cities)) == (city, runs)


def test_a_file_that_is_replaced_between_a_count_and_the_first_reply_is_an_error(tmp_path):
    shutil.copy(tiny.model(), path := tmp_path / "model.gguf")
    model = Model(path, max_tokens=2)
    model.count("Hi")
    shutil.copy(tiny.model("gemma3"), path)
    with pytest.raises(ModelLoadError, match="replaced"):
        model.generate("Hi")
    assert Model(path, max_tokens=2).generate("Hi").receipt.replayable
