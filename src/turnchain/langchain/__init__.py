"""turnchain as LangChain Runnables."""

from typing import TYPE_CHECKING, Any

from turnchain.errors import needs_extra

with needs_extra("langchain"):
    from turnchain.langchain.chat_model import ChatLlamaCpp
    from turnchain.langchain.embeddings import LlamaCppEmbeddings
    from turnchain.langchain.generate import Generate
    from turnchain.langchain.persistence import Load, Save
    from turnchain.langchain.steps import Append, Assemble, Passages, Trim, key
    from turnchain.langchain.tools import result_reader
    from turnchain.langchain.value import ConversationValue

if TYPE_CHECKING:
    from turnchain.langchain.middleware import TrimMiddleware as TrimMiddleware

__all__ = [
    "Append",
    "Assemble",
    "ChatLlamaCpp",
    "ConversationValue",
    "Generate",
    "LlamaCppEmbeddings",
    "Load",
    "Passages",
    "Save",
    "Trim",
    "key",
    "result_reader",
]


def __getattr__(name: str) -> Any:
    if name == "TrimMiddleware":
        from turnchain.langchain.middleware import TrimMiddleware

        return TrimMiddleware
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
