"""The options that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from turnchain.model.model import Model

File = Annotated[Path, Argument(help="A conversation file, in any format that History.load reads.")]
Source = Annotated[str, Argument(help="A conversation file, a SQLite store, or a store's URL.")]
Choice = Annotated[str | None, Option("--conversation", help="Which conversation, if the file holds several.")]
_MODEL = Option("--model", "-m", help="A GGUF file, hf://owner/repository/file.gguf, or a llama-server's URL.")
ModelName = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
WindowSize = Annotated[int | None, Option("--n-ctx", help="The model's window, in tokens.")]
ReplyTokens = Annotated[int | None, Option("--reply-tokens", help="The longest reply, and so the room kept for it.")]
Budget = Annotated[
    int | None, Option("--max-tokens", help="The prompt's budget. By default the model's window less the reply.")
]
Encoding = Annotated[str | None, Option("--encoding", help="A tiktoken encoding to count with, instead of a model.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def open_model(name: str, **settings: Any) -> Model:
    if not name.startswith(("http://", "https://")):
        return Model(name, **settings)
    url, _, routed = name.partition("#")
    return Model(base_url=url, model=routed or None, api_key=os.environ.get("LLAMA_API_KEY"), **settings)
