# %% [markdown]
# # An agent over large files
#
# A result that cannot fit is shortened for the model and kept whole in the state. `result_reader` lets the agent search
# what was left out. MODEL names a model that was trained on tools, such as Granite 4.0 350M.

# %%
import os
import tempfile
from pathlib import Path

from langchain.agents import create_agent

from turnchain.langchain import ChatLlamaCpp, TrimMiddleware, result_reader

folder = Path(tempfile.mkdtemp())
lines = [f"Job {number} finished in {number % 50 + 3} seconds." for number in range(2000)]
lines[1200] = "The backup failed because the disk was full."
(folder / "server.log").write_text("\n".join(lines), encoding="utf-8")


def read_file(name: str) -> str:
    """Read a file."""
    files = {path.name: path for path in folder.iterdir()}
    return files[name].read_text(encoding="utf-8") if name in files else f"The files are: {', '.join(files)}."


llm = ChatLlamaCpp(model_path=os.environ["MODEL"], n_ctx=2048, max_tokens=64, temperature=0)
agent = create_agent(llm, [read_file, result_reader()], middleware=[TrimMiddleware()])

# %%
messages = []
for question in ("Read the file server.log.", "Search that result for the backup. Why did it fail?"):
    messages = agent.invoke({"messages": [*messages, question]})["messages"]
    print(messages[-1].text)

llm.core.trim(messages).show()
assert len(messages[2].text) > 60_000 and "disk" in messages[-1].text
