# %% [markdown]
# # Save, fork, prove and replay
#
# A receipt names the history behind a reply. With the same model file, it makes the same reply again.

# %%
import tempfile
from pathlib import Path

from turnchain import History, Model, Store, starter_model

model, folder = Model(starter_model(), max_tokens=24), Path(tempfile.mkdtemp())
opening = model.generate("Invent a name for a ship.").history

# %% Forking is appending twice.
north, south = model.batch(["Sail it north.", "Sail it south."], history=opening)
assert north.receipt.messages_sha256 == south.receipt.messages_sha256 == opening.sha256

# %% A file keeps the receipts, and a store finds any history that a receipt names.
reply = model.generate("Sail it home.", history=north.history)
reply.history.save(folder / "voyage.json")
store = Store(folder / "voyages.db")
store.save("north", reply.history)
assert store.find(reply.receipt.messages_sha256) == north.history

# %% The seed was random, and the receipt holds it.
loaded = History.load(folder / "voyage.json")
print(again := model.replay(loaded[-1].receipt, loaded))
assert again.text == reply.text
