import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from llama_index.core.llms import ChatMessage

from tests.support.samples import SHOTS, City, step
from turnchain import ConversationWarning, History, Message, assemble
from turnchain.errors import MessageError


def test_inputs_land_in_order_and_are_never_joined():
    history = assemble(("system", "s"), None, SHOTS, "a", ["b", ("assistant", "c")], Message("user", "d"))
    assert [m.content for m in history] == ["s", "Name a color.", "Blue.", "a", "b", "c", "d"]


def test_other_objects_become_json_user_turns():
    history = assemble({"k": "森"}, 7, City(name="Oslo", is_capital=True))
    assert list(history) == [
        Message("user", text) for text in ('{"k": "森"}', "7", '{"name": "Oslo", "is_capital": true}')
    ]


@pytest.mark.parametrize("bad", [object(), ("usr", "typo"), float("nan")])
def test_an_error_names_the_input_at_fault(bad):
    with pytest.raises(MessageError, match="Input 2 of 3"):
        assemble("a", bad, "b")


def test_a_question_added_twice_warns():
    with pytest.warns(ConversationWarning, match="twice"):
        assemble(SHOTS.append("user", "Again?"), "Again?")


def test_one_conversation_has_one_hash_in_every_shape():
    history = SHOTS + "Add." + step(2, "11", calls=2) + ("assistant", "11")
    shapes = [history.to_openai(), history.to_langchain(), history.to_llamaindex()]
    assert {History.of(shape).sha256 for shape in shapes} == {history.sha256}


def test_framework_ids_and_result_names_stay_out_of_the_hash():
    call = {"name": "add", "args": {"b": 0, "a": 2}, "id": "c2-0"}
    theirs = [
        HumanMessage("q", id="x"),
        AIMessage("", tool_calls=[call]),
        ToolMessage("ok", tool_call_id="c2-0", name="add"),
    ]
    assert History.of(theirs) == assemble("q", step(2))
    assert History.of([ChatMessage("Name a color."), ChatMessage("Blue.", role="assistant")]) == SHOTS


def test_a_history_keeps_an_image():
    message = HumanMessage([{"type": "image", "base64": "AAAA", "mime_type": "image/png"}])
    assert History.of(message)[0].images == (bytes(3),)
