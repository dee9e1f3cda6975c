"""A side channel between a memory and the LLM, around the stock engines.

They copy the history that a memory hands out, and rebuild the answer from bare text.
"""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field

from llama_index.core.base.llms.types import ChatMessage

from turnchain.messages.message import Message


@dataclass
class Exchange:
    name: str | None = None
    given: list[ChatMessage] = field(default_factory=list)
    answers: deque[Message] = field(default_factory=lambda: deque(maxlen=8))


current: ContextVar[Exchange | None] = ContextVar("turnchain_exchange", default=None)
"""That of the memory which was last read in this thread or task."""
