"""Conversations as values, fitted exactly to a llama.cpp model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnchain.engines.progress import Progress
from turnchain.errors import ContextOverflowError, ConversationWarning, GpuWarning, TurnchainError
from turnchain.messages.assembly import assemble, pin
from turnchain.messages.history import History
from turnchain.messages.kinds import MessageLike, Messages, Schema, Tool
from turnchain.messages.message import InvalidCall, Message, ToolCall
from turnchain.messages.receipt import Receipt
from turnchain.model.embedder import Embedder
from turnchain.model.model import Budget, Model
from turnchain.model.options import Options, Profile
from turnchain.model.reply import Chunk, Reply
from turnchain.model.settings import Settings
from turnchain.model.streams import AsyncStream, Stream
from turnchain.prompt.request import Logprob
from turnchain.trimming.counters import Counter
from turnchain.trimming.results import read_result
from turnchain.trimming.rule import Recall, Summary
from turnchain.trimming.trim import trim
from turnchain.trimming.window import Passage, Window

if TYPE_CHECKING:
    from turnchain.cli.starter import starter_model as starter_model
    from turnchain.store import Store as Store

# Store and starter_model are left out so that `from turnchain import *` works without their extras.
__all__ = [
    "AsyncStream",
    "Budget",
    "Chunk",
    "ContextOverflowError",
    "ConversationWarning",
    "Counter",
    "Embedder",
    "GpuWarning",
    "History",
    "InvalidCall",
    "Logprob",
    "Message",
    "MessageLike",
    "Messages",
    "Model",
    "Options",
    "Passage",
    "Profile",
    "Progress",
    "Recall",
    "Receipt",
    "Reply",
    "Schema",
    "Settings",
    "Stream",
    "Summary",
    "Tool",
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
    if name == "starter_model":
        return import_module("turnchain.cli.starter").starter_model
    raise AttributeError(f"module 'turnchain' has no attribute {name!r}")
