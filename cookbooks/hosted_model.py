# %% [markdown]
# # The steps in front of a hosted model
#
# Assemble, Trim and Append work with any chat model, and tiktoken counts. This needs langchain-openai and
# OPENAI_API_KEY; OPENAI_BASE_URL points it at another service.

# %%
from langchain_openai import ChatOpenAI

from turnchain import History
from turnchain.langchain import Append, Assemble, Trim, key

hosted = ChatOpenAI(model="gpt-4o-mini", max_tokens=24)
chat = Assemble(key("history"), key("question")) | Trim(max_tokens=80, counter="o200k_base")
chat |= Append("assistant", hosted, allow_partial=True)

# %%
history = History().append("system", "Be brief.")
for country in ("France", "Japan", "Peru", "Kenya", "Norway"):
    value = chat.invoke({"history": history, "question": f"Tell me about the capital of {country}."})
    history = value.history

value.window.show()
assert len(history) == 11 and value.window.dropped
