"""A LlamaIndex message with a field for turnchain's marks.

They cannot go in `additional_kwargs`, which LlamaIndex counts and prints into prompts.
"""

from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from pydantic import Field


class MarkedMessage(ChatMessage):
    turnchain: dict[str, Any] = Field(default_factory=dict, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChatMessage) and all(
            getattr(self, n) == getattr(other, n) for n in ChatMessage.model_fields
        )
