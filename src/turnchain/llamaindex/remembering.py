"""A memory's `recall` and `summary` as JSON, and back. Models of other makers cannot be written down."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from turnchain.errors import SettingError
from turnchain.messages.history import History
from turnchain.model.embedder import Embedder
from turnchain.trimming.rule import Recall, Summary


def _write_recall(recall: Recall | None) -> Any:
    embedder = recall and getattr(recall.embedder, "core", recall.embedder)
    if recall and isinstance(embedder, Embedder):
        return {"tokens": recall.tokens, "embedder": embedder.to_dict()}
    return recall and recall.tokens


def _read_recall(value: Any) -> Recall | None:
    if isinstance(value, dict):
        return Recall(value["tokens"], Embedder(**value["embedder"]))
    return value if value is None or isinstance(value, Recall) else Recall(value)


def _read_summary(value: Any) -> Summary | None:
    return value if value is None or isinstance(value, Summary) else Summary(value)


def no_writer(messages: History) -> str:
    """Stands in for a hosted model that a restored memory has lost. Its stored summary is still shown."""
    raise SettingError("This memory has no model to write with. Set memory.summary = Summary(300, writer=llm).")


RecallField = Annotated[Any, PlainValidator(_read_recall), PlainSerializer(_write_recall)]
SummaryField = Annotated[Any, PlainValidator(_read_summary), PlainSerializer(lambda one: one and one.tokens)]
