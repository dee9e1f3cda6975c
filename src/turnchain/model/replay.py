"""Rebuilds a request from its receipt, and names whatever differs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from turnchain.errors import ReplayError, SettingError
from turnchain.messages.history import History
from turnchain.messages.receipt import Receipt
from turnchain.model.plan import Plan
from turnchain.trimming.window import Window

_INPUTS = {"system_prompt", "profile", "context", "tools", "schema", "grammar", "images", "template_options"}


def plan_from(receipt: Receipt, history: History, inputs: Mapping[str, Any]) -> Plan:
    if unknown := inputs.keys() - _INPUTS:
        raise SettingError(
            f"replay takes {', '.join(sorted(_INPUTS))}; the receipt has the rest. Remove {min(unknown)}."
        )
    count = receipt.message_count or 0
    if len(history) < count or receipt.messages_sha256 not in (None, history[:count].sha256):
        raise ReplayError(f"The history's first {count} messages are not the ones that this receipt names.")
    if "tools" in receipt.inputs and not inputs.get("tools"):
        raise ReplayError("The receipt has tools, which replay was not given.")
    options = dict(inputs)
    window = Window(
        history[: count + ("question" in receipt.inputs)], receipt.dropped, context=options.pop("context", "")
    )
    options |= {**receipt.sampling, "seed": receipt.seed, "adjustments": receipt.adjustments}
    options |= {"parallel_tool_calls": receipt.parallel_tool_calls, "tool_choice": receipt.tool_choice}
    if receipt.state == "cancelled":
        options["max_tokens"] = receipt.output_tokens or None
    plan = Plan.read(window, options)
    for name in sorted(receipt.inputs.keys() | plan.inputs.keys()):
        if name not in plan.inputs:
            raise ReplayError(f"The receipt has {name}, which replay was not given.")
        if plan.inputs[name] != receipt.inputs.get(name):
            raise ReplayError(f"The {name} differs from the one in the receipt.")
    plan.template = replace(plan.template, date=receipt.date)
    plan.has_history, plan.alone = receipt.messages_sha256 is not None, True
    return plan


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
        reason = "The receipt says that it is not replayable: it came from a server, or a batch whose kernels differ."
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
