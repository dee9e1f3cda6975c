# %% [markdown]
# # A tool agent in LlamaIndex
#
# LlamaCPP trims whatever the agent's scratchpad adds, and the memory keeps every call, result and receipt.

# %%
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.async_utils import asyncio_run
from llama_index.core.tools import FunctionTool

from turnchain.cli.starter import starter_model
from turnchain.llamaindex import HistoryMemory, LlamaCPP

llm = LlamaCPP(model_path=starter_model(), context_window=1024, max_new_tokens=64, temperature=0)
memory = HistoryMemory.from_defaults(llm=llm)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


# The starter model is too small to decide for itself, so it is told which tool to call, and the result is the answer.
agent = FunctionAgent(tools=[FunctionTool.from_defaults(add, return_direct=True)], llm=llm, initial_tool_choice="add")


async def main():
    return await agent.run("Add 2 and 9.", memory=memory)


# %%
print(asyncio_run(main()))
memory.history.show()
assert memory.history[1].tool_calls[0].name == "add"
