"""An interactive chat that survives its window and its process."""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnchain.cli import output
from turnchain.cli.options import (
    Assignments,
    EmbedderName,
    Json,
    ModelName,
    RecallTokens,
    ReplyTokens,
    SummaryTokens,
    WindowSize,
    open_model,
    remembering,
)
from turnchain.engines.images import read_images
from turnchain.errors import SettingError, SystemPromptError, TurnchainError
from turnchain.messages import files
from turnchain.messages.commits import ConversationFile
from turnchain.messages.history import History
from turnchain.model.reply import Reply
from turnchain.model.streams import Stream

_IMAGE = "/image "


def chat(
    model: ModelName,
    file: Annotated[Path | None, Argument(help="Resumed if it exists, and saved after every turn.")] = None,
    system: Annotated[str | None, Option(help="The system prompt of a new conversation.")] = None,
    n_ctx: WindowSize = None,
    reply_tokens: ReplyTokens = None,
    recall: RecallTokens = None,
    embedder: EmbedderName = None,
    summary: SummaryTokens = None,
    temperature: float | None = None,
    seed: int | None = None,
    cache_dir: Annotated[
        Path | None, Option(help="Keep the KV cache here, so that a resumed chat starts warm.")
    ] = None,
    mmproj: Annotated[Path | None, Option(help="A vision model's projector, where it is not found by itself.")] = None,
    image: Annotated[list[Path] | None, Option(help="An image for the first question. Repeatable.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Chat, a question a line. "/image FILE" adds an image to the next one. Ctrl-C stops a reply, Ctrl-D the chat."""
    kept = ConversationFile(file) if file else None
    history = _resume(file, system)
    settings = {"n_ctx": n_ctx, "max_tokens": reply_tokens, "temperature": temperature, "seed": seed}
    stand_ins = remembering(recall, embedder, summary)
    images = read_images(image or [])
    with open_model(model, assignments, cache_dir=cache_dir, mmproj_path=mmproj, **settings) as opened:
        opened.engine()
        for question in _questions():
            if kept:
                # Another chat may have added to the file. A system prompt is written with the first turn.
                history = loaded if (loaded := kept.load()) or not system else loaded.append("system", system)
            try:
                if question.startswith(_IMAGE):
                    # A terminal quotes the name of a file that is dropped on it.
                    images += read_images(Path(question.removeprefix(_IMAGE).strip().strip("'\"")).expanduser())
                    continue
                asked, images = history.append("user", question, images=images), ()
                window = opened.trim(asked, **stand_ins) if recall or summary else asked
                reply = _print_reply(opened.stream(window, overflow="trim"), as_json)
            except TurnchainError as error:
                if not sys.stdin.isatty():
                    raise
                output.error(error, as_json=as_json)
                continue
            # The answer has been shown, so it is kept even if another chat's turn has landed meanwhile.
            history = kept.commit(reply.history, after_others=True) if kept else reply.history


def _resume(file: Path | None, system: str | None) -> History:
    history = History()
    if file and file.exists():
        history = History.load(file)
        if not files.is_ours(file):
            raise SettingError(f"Saving would replace {file} with another format. Convert it: History.load(a).save(b).")
        output.note(f"Resumed {len(history)} messages.")
    elif file and not file.parent.is_dir():
        raise SettingError(f"There is no folder {file.parent} to save the chat in.")
    if system and history and history.system != system:
        raise SystemPromptError("--system differs from the resumed conversation's. Leave it out, or start a new file.")
    return history.append("system", system) if system and not history else history


def _questions() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
    with suppress(EOFError):
        while True:
            if (line := input("> " * interactive)).strip():
                yield line


def _print_reply(stream: Stream, as_json: bool) -> Reply:
    is_thinking = False
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        for chunk in stream:
            if not as_json:
                output.think(chunk.thinking)
                if chunk and is_thinking:
                    output.think("\n\n")
                is_thinking = not chunk and (is_thinking or bool(chunk.thinking))
                output.say(chunk, end="")
    finally:
        signal.signal(signal.SIGINT, previous)
    reply = stream.reply
    ending = {"complete": "", "length": " [cut off]", "cancelled": " [stopped]"}[reply.state]
    data = {"text": reply.text, "thinking": reply.thinking, "state": reply.state, "receipt": reply.receipt.to_dict()}
    output.result(data, ending, as_json=as_json)
    return reply
