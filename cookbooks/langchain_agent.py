# %% [markdown]
# # A tool agent in LangChain
#
# TrimMiddleware keeps each model call inside the window, tool schemas counted, while the agent's state stays whole.

# %%
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call

from turnchain.cli.starter import starter_model
from turnchain.langchain import ChatLlamaCpp, TrimMiddleware

llm = ChatLlamaCpp(model_path=starter_model(), n_ctx=1024, max_tokens=64, temperature=0)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@wrap_model_call
def call_once(request, handler):
    """The starter model is too small to decide for itself. Leave this out with a model that was trained on tools."""
    return handler(request.override(tool_choice="any" if request.messages[-1].type == "human" else "none"))


# %%
agent = create_agent(llm, [add], middleware=[call_once, TrimMiddleware()])
messages = agent.invoke({"messages": ["Add 2 and 9."]})["messages"]
for message in messages:
    message.pretty_print()
assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
