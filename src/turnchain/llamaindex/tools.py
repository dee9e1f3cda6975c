"""A tool with which an agent reads what trimming has left out of a result."""

from typing import Annotated

from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context

from turnchain.trimming import results
from turnchain.trimming.results import ARGUMENTS


def result_reader(page: int = results.PAGE) -> FunctionTool:
    """Pages through or searches the results in a FunctionAgent's memory and current run, about `page` at a time."""

    async def read(
        ctx: Context,
        search: Annotated[str, ARGUMENTS["search"]] = "",
        position: Annotated[int, ARGUMENTS["position"]] = 0,
        result_id: Annotated[str, ARGUMENTS["result_id"]] = "",
    ) -> str:
        memory = await ctx.store.get("memory")
        messages = [*await memory.aget_all(), *await ctx.store.get("scratchpad", default=[])]
        return results.read_result(messages, search, position, result_id, page)

    return FunctionTool.from_defaults(async_fn=read, name=results.NAME, description=results.DESCRIPTION)
