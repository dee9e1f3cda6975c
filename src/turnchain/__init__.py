"""Conversations as values, fitted exactly to a llama.cpp model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnchain.errors import ContextOverflowError, ConversationWarning, TurnchainError
from turnchain.messages.assembly import assemble, pin
from turnchain.messages.history import History
from turnchain.messages.message import InvalidCall, Message, ToolCall
from turnchain.messages.receipt import Receipt
from turnchain.model.embedder import Embedder
from turnchain.model.model import Budget, Model
from turnchain.model.options import Profile
from turnchain.model.reply import Chunk, Reply
from turnchain.prompt.request import Logprob
from turnchain.trimming.results import read_result
from turnchain.trimming.rule import Recall, Summary
from turnchain.trimming.trim import trim
from turnchain.trimming.window import Passage, Window

if TYPE_CHECKING:
    from turnchain.store import Store as Store

# Store is left out so that `from turnchain import *` works without the store extra.
__all__ = [
    "Budget",
    "Chunk",
    "ContextOverflowError",
    "ConversationWarning",
    "Embedder",
    "History",
    "InvalidCall",
    "Logprob",
    "Message",
    "Model",
    "Passage",
    "Profile",
    "Recall",
    "Receipt",
    "Reply",
    "Summary",
    "ToolCall",
    "TurnchainError",
    "Window",
    "assemble",
    "pin",
    "read_result",
    "trim",
]


def __getattr__(name: str) -> Any:
    if name == "Store":
        return import_module("turnchain.store").Store
    raise AttributeError(f"module 'turnchain' has no attribute {name!r}")
