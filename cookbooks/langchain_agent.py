# %% [markdown]
# # A tool agent in LangChain
#
# TrimMiddleware keeps each model call inside the window, tool schemas counted, while the agent's state stays whole.
# MODEL names a model that was trained on tools, such as Granite 4.0 350M.

# %%
import os

from langchain.agents import create_agent

from turnchain.langchain import ChatLlamaCpp, TrimMiddleware

llm = ChatLlamaCpp(model_path=os.environ["MODEL"], n_ctx=1024, max_tokens=64, temperature=0)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


# %%
agent = create_agent(llm, [add], middleware=[TrimMiddleware()])
messages = agent.invoke({"messages": ["Add 2 and 9."]})["messages"]
for message in messages:
    message.pretty_print()
assert [message.type for message in messages] == ["human", "ai", "tool", "ai"] and "11" in messages[-1].text
