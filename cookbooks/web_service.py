# %% [markdown]
# # A streaming web service on a store
#
# Serve it from this folder with: uvicorn web_service:app. A turn is stored when its reply ends; a caller who hangs
# up stops the model and stores nothing. Add your own authentication: whoever knows a thread's name can continue it.

# %%
from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from turnchain import Store, starter_model
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Load, Save, Trim, key

store, app = Store("service.db"), FastAPI()
llm = ChatLlamaCpp(model_path=starter_model(), n_ctx=2048, max_tokens=32)
chat = Load(store) | Assemble(("system", "Be brief."), key("history"), key("question")) | Trim(llm)
chat = chat | Generate(llm) | Save(store)


@app.post("/threads/{thread}")
async def ask(thread: str, question: str = Body(embed=True, max_length=1500)):
    chunks = chat.astream({"question": question}, {"configurable": {"thread_id": thread}})
    return StreamingResponse((chunk.text async for chunk in chunks), media_type="text/plain")


# %%
if __name__ == "__main__":
    with TestClient(app) as client:
        for question in ("Name a color.", "And a fruit?"):
            print(answer := client.post("/threads/demo", json={"question": question}).text)
    assert store.load("demo")[-1].content == answer
