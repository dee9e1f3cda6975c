"""Agents that read far more than their window, and a chat that remembers, on Granite."""

import pytest

from tests.support.agents import FILE_SIZE, in_langchain, in_llamaindex, read_file, turns
from tests.support.samples import chat, step, words
from turnchain import History, Message, Model, ToolCall, langchain, llamaindex

pytestmark = pytest.mark.trained


def finished_reading(number):
    call = ToolCall("read_file", {"name": (name := f"report-{number}.txt")}, f"call{number}")
    steps = Message("assistant", tool_calls=(call,)), Message("tool", read_file(name), tool_call_id=call.id)
    return [f"Read the file {name}.", *steps, ("assistant", f"I have read {name}.")]


@pytest.mark.parametrize("run", [in_langchain, in_llamaindex])
async def test_an_agent_reads_more_than_its_window_and_is_still_shown_its_first_turn(granite_path, run):
    # `python run.py bench large_results` makes 30 calls. Here all but the last have been made already.
    fact, *_, request, question = turns(5)
    earlier = [fact, ("assistant", "Noted."), *map(finished_reading, range(4))]
    history = await run(granite_path, [read_file], [request, question], earlier, window=900, recall=150)
    results = [len(message.content) for message in history if message.role == "tool"]
    assert len(results) >= 5 and set(results) == {FILE_SIZE}
    last = history[-1].receipt
    assert 0 in last.dropped and last.recalled[0].position == 0


@pytest.mark.parametrize(("run", "framework"), [(in_langchain, langchain), (in_llamaindex, llamaindex)])
async def test_an_agent_searches_a_shortened_result(granite_path, run, framework):
    manual = f"{words(3000)}. The code of the safe is 4711. {words(3000)}"
    earlier = ["Fetch the manual.", step(1, manual), ("assistant", "I have fetched it.")]
    history = await run(granite_path, [framework.result_reader()], ["Search the result for the safe's code."], earlier)
    assert history[5].receipt.shortened and history[5].tool_calls[0].name == "read_result"
    assert "4711" in history[6].content


def test_a_summary_keeps_a_fact_that_has_left_the_window(granite_source):
    opening = ["I am Ana. I am moving to Lisbon on 3 March.", ("assistant", "Good luck with the move, Ana!")]
    with Model(**granite_source, n_ctx=768, max_tokens=32, temperature=0) as model:
        window = model.trim(History([opening, chat(20), "Which city am I moving to?"]), summary=120)
        assert 0 in window.dropped and "Lisbon" in window.summary.text and "Lisbon" in model.generate(window).text
