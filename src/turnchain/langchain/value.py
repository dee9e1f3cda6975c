"""The value that passes from step to step."""

import base64
from typing import Annotated, Any

from langchain_core.messages import BaseMessage, get_buffer_string
from langchain_core.prompt_values import PromptValue
from pydantic import InstanceOf, PlainSerializer, WithJsonSchema

from turnchain.messages.history import History
from turnchain.trimming.window import Window


class ConversationValue(PromptValue):
    """A whole history and the window that a model is to see. Any chat model takes it; ours also gets its provenance."""

    window: Annotated[
        InstanceOf[Window],
        PlainSerializer(lambda window: window.history.to_openai()),
        WithJsonSchema({"type": "array", "items": {"type": "object"}}),
    ]

    @classmethod
    def is_lc_serializable(cls) -> bool:
        return False

    @property
    def history(self) -> History:
        """All the messages, including those that trimming dropped."""
        return self.window.source

    @property
    def images(self) -> tuple[bytes, ...]:
        return self.window.images

    @property
    def messages(self) -> list[BaseMessage]:
        return self.to_messages()

    def to_history(self) -> History:
        return self.window.history

    def to_messages(self) -> list[BaseMessage]:
        kept = self.window.history
        messages = kept.to_langchain()
        if self.images:
            question = messages[kept.tip.last_user - 1]
            question.content = [*map(_image_block, self.images), {"type": "text", "text": question.content}]
        return self.window.issue(messages)

    def to_string(self) -> str:
        return get_buffer_string(self.to_messages())

    def _repr_html_(self) -> str:
        return self.window._repr_html_()


def _image_block(data: bytes) -> dict[str, Any]:
    kind = {b"\xff\xd8": "image/jpeg", b"GI": "image/gif", b"RI": "image/webp"}.get(data[:2], "image/png")
    return {"type": "image", "base64": base64.b64encode(data).decode(), "mime_type": kind}
