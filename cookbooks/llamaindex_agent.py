# %% [markdown]
# # A tool agent in LlamaIndex
#
# LlamaCPP trims whatever the agent's scratchpad adds, and the memory keeps every call, result and receipt.
# MODEL names a model that was trained on tools, such as Granite 4.0 350M.

# %%
import os

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.async_utils import asyncio_run

from turnchain.llamaindex import HistoryMemory, LlamaCPP

llm = LlamaCPP(model_path=os.environ["MODEL"], context_window=1024, max_new_tokens=64, temperature=0)
memory = HistoryMemory.from_defaults(llm=llm)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


agent = FunctionAgent(tools=[add], llm=llm)


async def main():
    return await agent.run("Add 2 and 9.", memory=memory)


# %%
print(asyncio_run(main()))
memory.history.show()
assert memory.history[1].tool_calls[0].name == "add" and "11" in memory.history[-1].content
