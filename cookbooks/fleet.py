# %% [markdown]
# # A fleet of llama-servers
#
# Put nginx in front of the replicas as docs/server.md shows, and give its address as BASE_URL. The thread's name
# sends each turn to the replica that holds its cache, and the store, not a replica, holds the conversation.

# %%
import os

from turnchain import Store
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Load, Save, Trim, key

store = Store(os.environ.get("STORE_URL", "fleet.db"))
llm = ChatLlamaCpp(base_url=os.environ.get("BASE_URL", "http://127.0.0.1:8080"), max_tokens=12)
# A turn that a dying replica broke off was never saved, so asking again is safe.
chat = Load(store) | Assemble(key("history"), key("question")) | Trim(llm) | Generate(llm.with_retry()) | Save(store)

# %%
for question in ("Tell me about {}.", "What is the food like in {}?", "When should I visit {}?"):
    for city in ("Lima", "Oslo", "Cairo", "Hanoi", "Quito", "Rome"):
        reply = chat.invoke({"question": question.format(city)}, {"configurable": {"thread_id": city}})
        print(f"{city}: {reply.receipt.cached_tokens} of {reply.receipt.input_tokens} tokens from the cache")

assert store.verify() >= 36
