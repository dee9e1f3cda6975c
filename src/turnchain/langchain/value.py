"""The value that passes from step to step."""

from typing import Annotated

from langchain_core.messages import BaseMessage, get_buffer_string
from langchain_core.prompt_values import PromptValue
from pydantic import Field, InstanceOf, PlainSerializer, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from turnchain.langchain.stopping import Stop
from turnchain.messages.history import History
from turnchain.trimming.window import Window


class ConversationValue(PromptValue):
    """A whole history and the window that a model is to see. Any chat model takes it; ours also gets its provenance."""

    window: Annotated[
        InstanceOf[Window],
        PlainSerializer(lambda window: window.history.to_openai()),
        WithJsonSchema({"type": "array", "items": {"type": "object"}}),
    ]
    stop: SkipJsonSchema[InstanceOf[Stop] | None] = Field(default=None, exclude=True, repr=False)
    """Lets Generate cancel its call, through whatever bindings and fallbacks wrap the model."""

    @classmethod
    def is_lc_serializable(cls) -> bool:
        return False

    @property
    def history(self) -> History:
        """All the messages, including those that trimming dropped."""
        return self.window.source

    @property
    def images(self) -> tuple[bytes, ...]:
        """Those of the current question."""
        question = self.history.last_question
        return question.images if question else ()

    @property
    def messages(self) -> list[BaseMessage]:
        return self.to_messages()

    def to_history(self) -> History:
        return self.window.history

    def to_messages(self) -> list[BaseMessage]:
        return self.window.history.to_langchain()

    def to_string(self) -> str:
        return get_buffer_string(self.to_messages())

    def _repr_html_(self) -> str:
        return self.window._repr_html_()
