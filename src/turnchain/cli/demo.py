"""A tour on a real model."""

from turnchain.cli import output
from turnchain.cli.options import OptionalModel, open_model
from turnchain.messages.assembly import assemble, pin
from turnchain.messages.history import History
from turnchain.model.reply import Reply

_RECALL = 100
_PLACES = (
    "Japan",
    "Kenya",
    "Peru",
    "Norway",
    "India",
    "Canada",
    "Egypt",
    "Italy",
    "Brazil",
    "Vietnam",
    "Spain",
    "Chile",
)


def demo(model: OptionalModel = None) -> None:
    """Draft and refine with examples, chat past a small window, and recall. By default on a 135M starter model."""
    if model is None:
        from turnchain.cli.starter import starter_model

        model = str(starter_model())
    with open_model(
        model, n_ctx=512, max_tokens=48, temperature=0, template_options={"enable_thinking": False}
    ) as opened:

        def ask(messages: History, recall: int = 0) -> Reply:
            output.say(f"\n> {messages[-1].content}")
            stream = opened.stream(opened.trim(messages, recall=recall))
            for chunk in stream:
                output.say(chunk, end="")
            reply, receipt = stream.reply, stream.reply.receipt
            output.say(
                f"{'' if reply.state == 'complete' else '...'}\n  history {reply.history.sha256[:12]} | "
                f"{receipt.input_tokens} tokens kept, {receipt.cached_tokens} reused | "
                f"{len(receipt.dropped)} messages dropped | {receipt.timings['total_s']:.2f} s"
            )
            return reply

        output.say("1. A draft from two examples, and a refinement")
        shots = History().append("user", "Describe a lemon.").append("assistant", "A lemon is a sour yellow fruit.")
        shots = shots.append("user", "Describe a violin.").append("assistant", "A violin is a small string instrument.")
        opening = assemble(("system", "Answer in one sentence."), pin(shots))
        reply = ask(ask(opening + "Describe a lighthouse.").history + "Now say what it is for.")

        output.say("\n2. A chat that outgrows its window of 512 tokens")
        reply = ask(reply.history + "My dog is called Biscuit.")
        for place in _PLACES:
            reply = ask(reply.history + f"Describe the food of {place}.")

        output.say("\n3. A fact that has left the window is recalled")
        asked = reply.history + "What is my dog called?"
        opened.trim(asked, recall=_RECALL).show()
        reply = ask(asked, recall=_RECALL)
        if reply.receipt.replayable:
            opened.replay(reply.receipt, reply.history)
            output.say("\nThe last reply was replayed from its receipt, and came out the same.")
