"""Rebuilds a request from its receipt, and names whatever differs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from turnchain.engines.images import Image
from turnchain.errors import ReplayError, SettingError
from turnchain.messages import canonical, frames
from turnchain.messages.history import History
from turnchain.messages.kinds import Schema, Tool
from turnchain.messages.message import Message
from turnchain.messages.receipt import Receipt
from turnchain.model.options import Profile, merged
from turnchain.model.request import Request
from turnchain.trimming.edits import Edits
from turnchain.trimming.summarising import INSTRUCTION
from turnchain.trimming.summary import WrittenSummary
from turnchain.trimming.window import Window


class Inputs(TypedDict, total=False):
    """What a request held besides its messages. `replay` needs those that were not kept with the reply."""

    system_prompt: str | None
    profile: Profile | None
    context: str | None
    summary: WrittenSummary | Mapping[str, Any] | None
    tools: Sequence[Tool] | None
    schema: Schema | None
    grammar: str | None
    images: Image | Sequence[Image] | None
    template_options: Mapping[str, Any] | None


_INPUTS = set(Inputs.__annotations__)


def request_from(receipt: Receipt, history: History, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    """Inputs are those `given`, or else those kept beside the reply, or else the model's `defaults`."""
    if unknown := given.keys() - _INPUTS:
        raise SettingError(
            f"replay takes {', '.join(sorted(_INPUTS))}; the receipt has the rest. Remove {min(unknown)}."
        )
    if _place_of(receipt, history) is None:
        history = _behind_summary(receipt, history) or history
    index = _place_of(receipt, history)
    options = {name: defaults[name] for name in _INPUTS & defaults.keys() & receipt.inputs.keys()}
    if "template_options" in options and given.get("template_options"):
        given = {**given, "template_options": {**options["template_options"], **given["template_options"]}}
    options |= ({} if index is None else _kept(history[index], receipt)) | merged(given)
    if "tools" in receipt.inputs and not options.get("tools"):
        raise ReplayError("The receipt has tools, which replay was not given.")
    summary = options.pop("summary", None)
    if summary and not isinstance(summary, WrittenSummary):
        summary = WrittenSummary.from_dict(summary)
    edits = Edits(receipt.dropped, receipt.shortened, summary, receipt.recalled, options.pop("context", ""))
    window = Window(_source(receipt, history, index), edits, adjustments=tuple(receipt.adjustments))
    if any(not 0 <= excerpt.position < len(window.source) for excerpt in receipt.recalled):
        raise ReplayError("The receipt recalls a message that the history does not hold.")
    options |= {**receipt.sampling, "seed": receipt.seed, "tool_choice": receipt.tool_choice}
    options["parallel_tool_calls"] = receipt.parallel_tool_calls
    if receipt.state == "cancelled":
        options["max_tokens"] = receipt.output_tokens or None
    request = Request.read(window, options)
    for name in sorted(receipt.inputs.keys() | request.hashes.keys()):
        if name not in request.hashes:
            raise ReplayError(f"The receipt has {name}, which replay was not given.")
        if request.hashes[name] != receipt.inputs.get(name):
            raise ReplayError(f"The {name} differs from the one in the receipt.")
    shape = replace(request.shape, date=receipt.date)
    return replace(request, shape=shape, has_history=receipt.messages_sha256 is not None, is_replay=True)


def _place_of(receipt: Receipt, history: History) -> int | None:
    for link in history.tip.back():
        if (found := link.message.receipt) and found.reply_sha256 == receipt.reply_sha256 and found == receipt:
            return link.length - 1
    return None


def _behind_summary(receipt: Receipt, history: History) -> History | None:
    """If the receipt is that of a summary in `history`: the exchange in which it was written."""
    for link in history.tip.back():
        if (summary := WrittenSummary.kept_on(link.message)) and summary.receipt == receipt:
            instruction = canonical.parse(dict(summary.inputs).get(INSTRUCTION, '""'))
            answer = Message("assistant", summary.text, receipt=receipt, inputs=summary.inputs)
            earlier = _source(receipt, history, link.length - 1 if link.message.receipt else None)
            return History.raw([earlier[: receipt.message_count], Message("user", instruction), answer])
    return None


def _kept(answer: Message, receipt: Receipt) -> dict[str, Any]:
    needed = _INPUTS & receipt.inputs.keys()
    try:
        kept = {name: canonical.parse(text) for name, text in answer.inputs if name in needed}
        return kept | ({"profile": Profile(**kept["profile"])} if "profile" in kept else {})
    except (TypeError, ValueError) as error:
        raise ReplayError(f"The inputs that were kept beside the reply are malformed: {error}") from error


def _source(receipt: Receipt, history: History, index: int | None) -> History:
    """The request's messages: those that the reply's own inputs point to, or else the start of `history`."""
    count = receipt.message_count or 0
    rebuilt = [] if index is None else [frames.request_behind(history, index)]
    for source in (*rebuilt, history[: receipt.request_length]):
        if len(source) >= count and receipt.messages_sha256 in (None, source[:count].sha256):
            return source
    raise ReplayError(f"The history's first {count} messages are not the ones that this receipt names.")


def check_model(receipt: Receipt, identity: Mapping[str, str | None]) -> None:
    for key, what in (("engine", "engine"), ("fingerprint", "model file"), ("template_sha256", "chat template")):
        if receipt.model.get(key) != identity[key]:
            raise ReplayError(f"The {what} differs from the receipt's, which is for {receipt.model.get('name')!r}.")


def check_result(receipt: Receipt, again: Receipt) -> None:
    if again.prompt_sha256 != receipt.prompt_sha256:
        raise ReplayError(
            f"The inputs match the receipt, but they now give another prompt, of {again.input_tokens} tokens where the "
            f"receipt has {receipt.input_tokens}. {_why_another_prompt(receipt)}"
        )
    if again.reply_sha256 == receipt.reply_sha256:
        return
    if not receipt.replayable:
        reason = (
            "The receipt says that it is not replayable: it came from a server, from exact=False, or from a batch "
            "whose kernels differ."
        )
    elif again.model["runtime"] != receipt.model.get("runtime"):
        reason = f"It was made with another build, processor or numeric setting ({receipt.model.get('runtime')})."
    elif shaped := sorted(receipt.inputs.keys() & {"tools", "schema", "grammar"}):
        reason = f"The prompt is the same, so another release may have held it to its {shaped[0]} in another way."
    else:
        reason = "Its sampling settings or its reply's hash may have been edited."
    raise ReplayError(f"The reply differs from the receipt's. {reason}")


def _why_another_prompt(receipt: Receipt) -> str:
    if shown := sorted(receipt.inputs.keys() & {"tools", "schema", "images"}):
        return (
            f"Another release may have shown the model its {' and '.join(shown)} in another way, or the history has "
            "lost the thinking behind a call."
        )
    return "Another release may have rendered these messages in another way."
