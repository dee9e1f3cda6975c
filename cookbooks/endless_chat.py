# %% [markdown]
# # An endless chat
#
# The history grows without limit and the window does not. Most turns reuse almost the whole prompt; now and then a
# cut moves it on.

# %%
from turnchain import History, Model, starter_model

model = Model(starter_model(), n_ctx=384, max_tokens=24, overflow="trim")
history = History().append("system", "You are a travel guide.")

# %%
for city in ["Lima", "Oslo", "Cairo", "Hanoi", "Quito", "Rome", "Accra", "Seoul", "Perth", "Riga", "Delhi", "Bern"]:
    reply = model.generate(f"What should I see in {city}, and why?", history=history, stop=["\n"])
    history, receipt = reply.history, reply.receipt
    print(f"{city}: {receipt.input_tokens} tokens, {receipt.cached_tokens} reused, dropped {receipt.dropped}")

model.trim(history).show()
assert len(history) == 25 and receipt.input_tokens <= 360
