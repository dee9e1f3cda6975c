"""A tool with which an agent reads what trimming has left out of a result."""

from typing import Annotated, Any

from langchain_core.tools import BaseTool, tool

from turnchain.errors import MissingExtraError
from turnchain.trimming import results
from turnchain.trimming.results import ARGUMENTS


def result_reader(page: int = results.PAGE) -> BaseTool:
    """Pages through or searches the results in the agent's own state, about `page` characters at a time."""
    try:
        from langgraph.prebuilt import InjectedState
    except ModuleNotFoundError as error:
        raise MissingExtraError("result_reader needs LangChain's agents. Run: pip install langchain") from error

    @tool(results.NAME, description=results.DESCRIPTION)
    def read(
        messages: Annotated[list[Any], InjectedState("messages")],
        search: Annotated[str, ARGUMENTS["search"]] = "",
        position: Annotated[int, ARGUMENTS["position"]] = 0,
        result_id: Annotated[str, ARGUMENTS["result_id"]] = "",
    ) -> str:
        return results.read_result(messages, search, position, result_id, page)

    return read
