# %% [markdown]
# # Edit and regenerate
#
# Both are a rewind and a new turn. The model reads only what has changed, and the earlier versions can still be found
# by their hashes. MODEL names a chat model, such as Granite 4.0 350M.

# %%
import os
import tempfile

from turnchain import Model, Store

model = Model(os.environ["MODEL"], n_ctx=1024, max_tokens=48)
store = Store(f"{tempfile.mkdtemp()}/chats.db")


def ask(question, **options):
    reply = model.generate(question, history=store.load("ana", missing_ok=True), **options)
    print(f"> {question}\n{reply.text}")
    return store.commit("ana", reply.history)


ask("I am planning a trip through Europe.", seed=1)
first = ask("What is the capital of France?", seed=1)

# %% Regenerate: take the last turn back, and ask it again.
store.rewind("ana", -2)
ask(first[-2].content, seed=2)

# %% Edit: take it back, and ask something else.
store.rewind("ana", -2)
edited = ask("What is the capital of Italy?", temperature=0)

assert len(edited) == 4 and "Rome" in edited[-1].content
assert store.find(first.sha256) == first
