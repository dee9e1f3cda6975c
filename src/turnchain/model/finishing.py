"""Turns what an engine sent back into a Reply with its receipt."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from turnchain.engines.protocol import Outcome
from turnchain.errors import OutputError
from turnchain.messages import canonical
from turnchain.messages.message import Message
from turnchain.messages.receipt import Receipt
from turnchain.model.fitting import Fitted
from turnchain.model.reply import Reply
from turnchain.prompt.request import Delta


def finish(
    fitted: Fitted, deltas: Sequence[Delta], outcome: Outcome, model: dict[str, str | None], timings: dict[str, float]
) -> Reply:
    request, sampling = fitted.request, fitted.task.sampling
    thinking = "".join(delta.thinking for delta in deltas)
    message = Message(
        "assistant",
        "".join(delta.text for delta in deltas),
        tool_calls=tuple(call for delta in deltas for call in delta.tool_calls),
        invalid_calls=tuple(call for delta in deltas for call in delta.invalid_calls),
        thinking=thinking,
    )
    settings: dict[str, Any] = {
        **sampling,
        "logit_bias": {str(t): by for t, by in (sampling["logit_bias"] or {}).items()},
    }
    if sampling["logprobs"] is None:
        del settings["logprobs"]
    receipt = Receipt(
        messages_sha256=request.earlier.sha256 if request.has_history else None,
        message_count=len(request.earlier) if request.has_history else None,
        dropped=fitted.window.dropped,
        shortened=fitted.window.edits.shortened,
        recalled=fitted.window.edits.recalled,
        inputs=request.hashes,
        adjustments=list(dict.fromkeys([*fitted.window.adjustments, *fitted.left_out(), *outcome.adjustments])),
        prompt_sha256=outcome.prompt_sha256,
        reply_sha256=canonical.digest(message.to_dict()),
        model=dict(model),
        seed=settings.pop("seed"),
        sampling=settings,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.shape.parallel_tool_calls,
        date=request.shape.date,
        state=outcome.state,
        input_tokens=outcome.input_tokens,
        cached_tokens=outcome.cached_tokens,
        output_tokens=outcome.output_tokens,
        timings=timings,
        replayable=outcome.replayable,
    )
    answer = replace(message, receipt=receipt, partial=outcome.state != "complete", inputs=request.kept)
    logprobs = None if sampling["logprobs"] is None else tuple(one for delta in deltas for one in delta.logprobs)
    reply = Reply.of(request.window, answer, thinking=thinking, logprobs=logprobs)
    if outcome.state == "cancelled" or answer.tool_calls:
        return reply
    # A replay shows what was written, whether or not that was whole and valid.
    with suppress(*[OutputError] * request.is_replay):
        return replace(reply, parsed=_parsed(fitted, reply))
    return reply


def _parsed(fitted: Fitted, reply: Reply) -> Any:
    """The answer that the schema asks for, in a reply that holds no good call."""
    shape = fitted.request.shape
    if not shape.must_call and (shape.schema is None or reply.invalid_calls):
        return None
    if reply.message.partial:
        problem = (
            f"The reply was cut off at {fitted.task.sampling['max_tokens']} tokens, before its "
            f"{'tool call' if shape.must_call else 'object'} was whole. Raise max_tokens."
        )
    elif shape.must_call:
        reasons = (call.error for call in reply.invalid_calls)
        problem = " ".join(["A tool call was required, but the reply holds no valid one.", *reasons])
    else:
        try:
            return fitted.request.parse(reply.text)
        except ValueError as error:
            raise OutputError(f"The reply does not match its schema: {error}", reply.text, reply) from error
    raise OutputError(problem, reply.text, reply)
