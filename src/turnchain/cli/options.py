"""The options that several commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from turnchain.errors import SettingError
from turnchain.model.embedder import Embedder
from turnchain.model.model import Model
from turnchain.model.options import merged
from turnchain.trimming.rule import Recall, Remembering

File = Annotated[Path, Argument(help="A conversation file, in any format that History.load reads.")]
Source = Annotated[str, Argument(help="A conversation file, a SQLite store, or a store's URL.")]
Choice = Annotated[str | None, Option("--conversation", help="Which conversation, if the file holds several.")]
_MODEL = Option(
    "--model",
    "-m",
    help="A GGUF file or its folder, hf://owner/repository:Q4_K_M, ollama://name, lmstudio://name, or a server's URL.",
)
ModelName = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
WindowSize = Annotated[int | None, Option("--n-ctx", help="The model's window, in tokens.")]
ReplyTokens = Annotated[int | None, Option("--reply-tokens", help="The longest reply, and so the room kept for it.")]
Budget = Annotated[
    int | None, Option("--max-tokens", help="The prompt's budget. By default the model's window less the reply.")
]
Encoding = Annotated[str | None, Option("--encoding", help="A tiktoken encoding to count with, instead of a model.")]
RecallTokens = Annotated[int | None, Option("--recall", help="Tokens for dropped turns that bear on the question.")]
SummaryTokens = Annotated[int | None, Option("--summary", help="Tokens for a running summary of the dropped turns.")]
EmbedderName = Annotated[
    str | None, Option("--embedder", help="An embedding model or its server, for --recall to search by meaning too.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", "-s", metavar="NAME=VALUE", help="Any setting of Model, with a JSON value or a text. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def open_model(name: str, assignments: list[str] | None = None, /, **settings: Any) -> Model:
    return Model(**merged(_source(name), settings, *map(_assigned, assignments or ())))


def _assigned(assignment: str) -> dict[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise SettingError(f"--set takes NAME=VALUE, as in --set top_k=20, not {assignment!r}.")
    name = name.strip().replace("-", "_")
    try:
        return {name: json.loads(text.lower() if text in ("True", "False") else text)}
    except ValueError:
        return {name: text}


def remembering(recall: int | None, embedder: str | None, summary: int | None) -> Remembering:
    if embedder is None:
        return {"recall": recall, "summary": summary}
    if not recall:
        raise SettingError("--embedder is for recall. Add --recall 600.")
    return {"recall": Recall(recall, Embedder(**_source(embedder))), "summary": summary}


def _source(name: str) -> dict[str, Any]:
    if not name.startswith(("http://", "https://")):
        return {"model_path": name}
    url, _, routed = name.partition("#")
    return {"base_url": url, "model": routed or None, "api_key": os.environ.get("LLAMA_API_KEY")}
