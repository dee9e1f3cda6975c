"""How a conversation is to be trimmed."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from turnchain.errors import SettingError

CACHE_STEP = 0.45
Drop = Literal["oldest", "newest"]


def _check_tokens(name: str, tokens: object) -> None:
    if type(tokens) is not int or tokens < 0:
        raise SettingError(f"{name} is the number of tokens to set aside, such as 300, not {tokens!r}.")


@dataclass(frozen=True)
class Recall:
    """Bring back up to `tokens` of the dropped turns that bear on the question."""

    tokens: int
    embedder: Any = None
    """An Embedder, or either framework's embedding model, to search by meaning as well as by words."""

    def __post_init__(self) -> None:
        _check_tokens("recall", self.tokens)
        methods = ("embed_query", "get_query_embedding")
        if self.embedder is not None and not any(hasattr(self.embedder, name) for name in methods):
            raise SettingError("embedder must be an Embedder, LangChain Embeddings or a LlamaIndex embedding model.")


@dataclass(frozen=True)
class Summary:
    """Keep a running summary of the dropped turns, of up to `tokens`."""

    tokens: int
    writer: Any = None
    """A Model, either framework's chat model, or a function from a History to text. By default the counting model."""

    def __post_init__(self) -> None:
        _check_tokens("summary", self.tokens)


class Remembering(TypedDict, total=False):
    """What stands in for the dropped turns. A number is the tokens to set aside."""

    recall: int | Recall | None
    summary: int | Summary | None


@dataclass(frozen=True, kw_only=True)
class Rule:
    drop: Drop = "oldest"
    protect: bool = True
    step: float = CACHE_STEP
    shorten: bool = True
    recall: Recall | None = None
    summary: Summary | None = None

    def __post_init__(self) -> None:
        if self.drop not in ("oldest", "newest"):
            raise SettingError(f'drop must be "oldest" or "newest", not {self.drop!r}.')
        if not isinstance(self.step, int | float) or not 0 <= self.step < 1:
            raise SettingError(f"step is a share of the budget, from 0 up to but not including 1, not {self.step!r}.")
        if (self.recall or self.summary) and (self.drop != "oldest" or not self.protect):
            raise SettingError('recall and summary need protect=True and drop="oldest".')


def read_rule(
    earlier: Rule | None,
    model: Any,
    *,
    step: float | None = None,
    recall: int | Recall | None = None,
    summary: int | Summary | None = None,
    **choices: Any,
) -> Rule:
    """A caller's arguments. A window that is trimmed again keeps its `earlier` recall and summary, unless given 0.

    `model` is the Model that counts, if one does.
    """
    kept_recall, kept_summary = (earlier.recall, earlier.summary) if earlier else (None, None)
    recalling = kept_recall if recall is None else recall if isinstance(recall, Recall) else Recall(recall)
    summing = kept_summary if summary is None else summary if isinstance(summary, Summary) else Summary(summary)
    if recalling and not recalling.tokens:
        recalling = None
    if summing and not summing.tokens:
        summing = None
    if summing and summing.writer is None:
        if model is None:
            raise SettingError("No model is at hand to write the summary. Give one, as Summary(300, writer=llm).")
        summing = Summary(summing.tokens, model)
    if step is None:
        # Each move of the cut costs a model its cache, and a summary one more call.
        step = CACHE_STEP if model is not None or summing else 0
    return Rule(step=step, recall=recalling, summary=summing, **choices)
