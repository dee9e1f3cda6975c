"""The commands that look at a saved conversation."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from turnchain.cli import output
from turnchain.cli.options import (
    Assignments,
    Budget,
    Choice,
    EmbedderName,
    Encoding,
    File,
    Json,
    ModelName,
    OptionalModel,
    RecallTokens,
    ReplyTokens,
    Source,
    SummaryTokens,
    WindowSize,
    open_model,
    remembering,
)
from turnchain.errors import ReplayError, SettingError
from turnchain.messages import files, proof
from turnchain.messages.history import History
from turnchain.model.options import Profile
from turnchain.trimming import trim as trimming
from turnchain.trimming.rule import Remembering
from turnchain.trimming.window import Window


def _window(
    history: History,
    model: str | None,
    encoding: str | None,
    budget: int | None,
    stand_ins: Remembering,
    /,
    **settings: Any,
) -> Window:
    if model and encoding:
        raise SettingError("Give --model or --encoding, not both.")
    if model:
        return open_model(model, **settings).trim(history, budget=budget, **stand_ins)
    if budget is None:
        raise SettingError("Give --model, or --max-tokens.")
    if stand_ins.get("summary"):
        raise SettingError("--summary needs a --model to write it.")
    return trimming.trim(history, budget, counter=encoding, **stand_ins)


def prompt(
    file: File,
    model: ModelName,
    tools: Annotated[Path | None, Option(help="A JSON list of the tools that the model is offered.")] = None,
    n_ctx: WindowSize = None,
    reply_tokens: ReplyTokens = None,
    assignments: Assignments = None,
    conversation: Choice = None,
    as_json: Json = False,
) -> None:
    """Print the exact prompt that the model gets for a conversation, trimmed to its window."""
    history = History.load(file, conversation)
    offered = files.single_document(tools.read_bytes()) if tools else []
    if not isinstance(offered, list):
        raise SettingError("--tools must hold a JSON list.")
    with open_model(model, assignments, n_ctx=n_ctx, max_tokens=reply_tokens) as opened:
        window = opened.trim(history, tools=offered)
        text = opened.render(window, offered)
    if as_json:
        return output.result(
            {"prompt": text, "tokens": window.tokens, "dropped": list(window.dropped)}, "", as_json=True
        )
    output.exactly(text)
    output.note(window.bars().title)


def count(
    file: File,
    model: OptionalModel = None,
    encoding: Encoding = None,
    n_ctx: WindowSize = None,
    reply_tokens: ReplyTokens = None,
    conversation: Choice = None,
    as_json: Json = False,
) -> None:
    """Count a conversation's tokens. With a model, exit with 1 if it does not fit."""
    history = History.load(file, conversation)
    if not model or encoding:
        tokens = _window(history, model, encoding, sys.maxsize, {}).tokens
        return output.result(
            {"input_tokens": tokens}, f"{tokens} tokens ({encoding or 'cl100k_base'})", as_json=as_json
        )
    budget = open_model(model, n_ctx=n_ctx).budget(history, reply_tokens)
    verdict = {True: "fits", False: "does not fit", None: "may not fit"}[budget.fits]
    text = f"{budget.input_tokens} tokens; {verdict} a window of {budget.context_limit or 'unknown size'}"
    output.result({**vars(budget), "remaining": budget.remaining, "fits": budget.fits}, text, as_json=as_json)
    raise Exit(int(budget.fits is False))


def trim(
    file: File,
    model: OptionalModel = None,
    encoding: Encoding = None,
    max_tokens: Budget = None,
    n_ctx: WindowSize = None,
    reply_tokens: ReplyTokens = None,
    recall: RecallTokens = None,
    embedder: EmbedderName = None,
    summary: SummaryTokens = None,
    to: Annotated[Path | None, Option("--output", "-o", help="Save the window here instead of printing it.")] = None,
    conversation: Choice = None,
    as_json: Json = False,
) -> None:
    """Trim a conversation, and print the window as a snapshot."""
    if to and to.exists() and to.samefile(file):
        raise SettingError("--output names the input, which would lose the dropped messages. Choose another file.")
    stand_ins = remembering(recall, embedder, summary)
    window = _window(
        History.load(file, conversation), model, encoding, max_tokens, stand_ins, n_ctx=n_ctx, max_tokens=reply_tokens
    )
    snapshot = json.loads(window.history.to_json())
    if to:
        window.history.save(to)
    if as_json or not to:
        report = {"tokens": window.tokens, "snapshot": snapshot, "summary": window.summary and window.summary.text}
        report |= {name: list(getattr(window, name)) for name in ("dropped", "shortened", "recalled")}
        output.result(report if as_json else snapshot, "", as_json=True)
    output.note(window.bars().title)


def show(
    file: File,
    model: OptionalModel = None,
    encoding: Encoding = None,
    max_tokens: Budget = None,
    n_ctx: WindowSize = None,
    reply_tokens: ReplyTokens = None,
    recall: RecallTokens = None,
    embedder: EmbedderName = None,
    summary: SummaryTokens = None,
    conversation: Choice = None,
    as_json: Json = False,
) -> None:
    """Show each message's tokens, and what a model or a budget keeps, pins and drops."""
    history = History.load(file, conversation)
    if max_tokens is None and encoding:
        max_tokens = sys.maxsize
    shown: History | Window = history
    if model or max_tokens is not None or recall or summary:
        stand_ins = remembering(recall, embedder, summary)
        shown = _window(history, model, encoding, max_tokens, stand_ins, n_ctx=n_ctx, max_tokens=reply_tokens)
    if not as_json:
        return shown.show()
    bars = shown.bars()
    rows = [bars.row(index) for index in range(len(history))]
    output.result({"sha256": history.sha256, "estimated": bars.cost is None, "messages": rows}, "", as_json=True)


def verify(
    source: Source,
    sha256: Annotated[str | None, Option(help="The hash that the conversation must have.")] = None,
    conversation: Choice = None,
    as_json: Json = False,
) -> None:
    """Check a file or a store against its hashes and receipts. Exit with 1 if anything was changed."""
    if _is_store(source):
        from turnchain.store import Store

        with Store(source, read_only=True) as store:
            rows = store.verify(conversation)
            if sha256:
                proof.check_hash(store.load(conversation) if conversation else store.find(sha256), sha256)
        return output.result(
            {"ok": True, "messages": rows}, f"{rows} stored messages match their hashes", as_json=as_json
        )
    history = History.load(source, conversation)
    if sha256:
        proof.check_hash(history, sha256)
    checked = proof.check_receipts(history)
    text = (
        f"{history.sha256}: {len(history)} messages; {checked.replies} match their receipts, "
        f"and {checked.histories} of those name exactly the messages before them"
    )
    output.result(
        {"ok": True, "sha256": history.sha256, "messages": len(history), **checked._asdict()}, text, as_json=as_json
    )


def _is_store(source: str) -> bool:
    if "://" in source:
        return True
    with open(source, "rb") as file:
        return file.read(15) == b"SQLite format 3"


def _load(source: str, conversation: str | None) -> History:
    if not _is_store(source):
        return History.load(source, conversation)
    from turnchain.store import Store

    with Store(source, read_only=True) as store:
        if conversation is None and len(names := [one.name for one in store.list()]) != 1:
            raise SettingError(f"The store holds {len(names)} conversations. Choose one with --conversation.")
        return store.load(conversation or names[0])


def replay(
    source: Source,
    model: ModelName,
    message: Annotated[int | None, Option(help="The index of one reply. By default all that are replayable.")] = None,
    inputs: Annotated[Path | None, Option(help="A JSON object of inputs that were not kept with the replies.")] = None,
    mmproj: Annotated[Path | None, Option(help="The model's projector, for a conversation with images.")] = None,
    n_ctx: WindowSize = None,
    assignments: Assignments = None,
    conversation: Choice = None,
    as_json: Json = False,
) -> None:
    """Make saved replies again from their receipts. Exit with 1 if one differs."""
    history = _load(source, conversation)
    given = files.single_document(inputs.read_bytes()) if inputs else {}
    if not isinstance(given, dict):
        raise SettingError("--inputs must hold a JSON object.")
    if "profile" in given:
        try:
            given["profile"] = Profile(**given["profile"])
        except TypeError:
            raise SettingError("The profile in --inputs is an object of system_prompt, prefix and suffix.") from None
    receipts = {index: m.receipt for index, m in enumerate(history) if m.receipt and message in (None, index)}
    skipped = [index for index, receipt in receipts.items() if message is None and not receipt.replayable]
    receipts = {index: receipt for index, receipt in receipts.items() if index not in skipped}
    if not receipts:
        raise SettingError("There is no replayable reply. History.save keeps receipts; to_json does not.")
    needed = max((r.input_tokens or 0) + (r.sampling["max_tokens"] or 0) for r in receipts.values())
    with open_model(model, assignments, n_ctx=n_ctx or needed or None, mmproj_path=mmproj) as opened:
        for index, receipt in receipts.items():
            try:
                if opened.replay(receipt, history, **given).message != history[index]:
                    raise ReplayError("The saved text is not what the model wrote.")
            except ReplayError as error:
                raise ReplayError(f"Message {index}: {error}") from error
    text = f"{len(receipts)} replies replayed, each identical" + f"; {len(skipped)} are not replayable" * bool(skipped)
    output.result({"ok": True, "replayed": list(receipts), "not_replayable": skipped}, text, as_json=as_json)
