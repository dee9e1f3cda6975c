"""Steps that load a conversation before a chain and save its new turn after it, keyed by `thread_id`."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import ConfigurableFieldSpec, Runnable, RunnableConfig
from langchain_core.runnables.config import run_in_executor

from turnchain.errors import MessageError, SettingError
from turnchain.langchain.generate import ReplyChunk
from turnchain.messages.commits import with_head_found
from turnchain.model.reply import Reply

if TYPE_CHECKING:
    from turnchain.store import Store


class _OnStore(Runnable[Any, Any]):
    def __init__(self, store: "Store") -> None:
        self._store = store

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return [ConfigurableFieldSpec(id="thread_id", annotation=str, is_shared=True)]

    @staticmethod
    def _name(config: RunnableConfig) -> str:
        if (thread := config.get("configurable", {}).get("thread_id")) is None:
            raise SettingError('Name the conversation with config={"configurable": {"thread_id": ...}}.')
        return str(thread)


class Load(_OnStore):
    """Adds the stored conversation to the input dict, under `key`. A new thread gives an empty one."""

    def __init__(self, store: "Store", key: str = "history") -> None:
        super().__init__(store)
        self._key = key

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> dict[str, Any]:
        def run(input: Any, run_manager: Any, config: RunnableConfig) -> dict[str, Any]:
            if not isinstance(input, Mapping) or self._key in input:
                raise MessageError(f"Load needs a dict as input, and one that has no {self._key!r} yet.")
            return {**input, self._key: self._store.load(self._name(config), missing_ok=True)}

        return dict(self._call_with_config(run, input, config))


class Save(_OnStore):
    """Stores all that is new in a Reply's history since Load, and passes the reply or its stream on unchanged."""

    def _keep(self, item: Any, config: RunnableConfig) -> Any:
        reply = getattr(item, "reply", item)
        if reply is None:
            return item
        if not isinstance(reply, Reply):
            raise MessageError(f"Save stores a Reply, not {type(item).__name__}. Put Generate(llm) before it.")
        name, history = self._name(config), reply.history
        if not history.head(name):
            history = with_head_found(name, self._store.load(name, missing_ok=True), history, len(reply.turn))
        self._store.commit(name, history, [history if history == reply.history else reply.history])
        return item

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        (kept,) = self.transform(iter([input]), config)
        return kept

    # When a step is closed, LangChain reads the rest of its input for the trace. So the input is stopped first.

    def transform(self, input: Iterator[Any], config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        def run(items: Iterator[Any], run_manager: Any, config: RunnableConfig) -> Iterator[Any]:
            return (self._keep(item, config) for item in items)

        for item in self._transform_stream_with_config(input, run, config):
            with _stopping_on_exit(item):
                yield item

    async def atransform(
        self, input: AsyncIterator[Any], config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def run(items: AsyncIterator[Any], run_manager: Any, config: RunnableConfig) -> AsyncIterator[Any]:
            async for item in items:
                is_piece = getattr(item, "reply", item) is None
                yield item if is_piece else await run_in_executor(config, self._keep, item, config)

        async for item in self._atransform_stream_with_config(input, run, config):
            with _stopping_on_exit(item):
                yield item


@contextmanager
def _stopping_on_exit(item: Any) -> Iterator[None]:
    try:
        yield
    except GeneratorExit:
        if isinstance(item, ReplyChunk):
            item.cancel()
        raise
