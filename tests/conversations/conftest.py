import pytest

from turnchain import Store
from turnchain.langchain import ChatLlamaCpp
from turnchain.llamaindex import LlamaCPP


@pytest.fixture(scope="module")
def chat_model(gguf):
    return ChatLlamaCpp(model_path=gguf, n_ctx=1024, max_tokens=6, temperature=0, prepare=False, parallel=1)


@pytest.fixture(scope="module")
def llm(gguf):
    settings = {"prepare": False, "parallel": 1}
    return LlamaCPP(model_path=gguf, context_window=1024, max_new_tokens=6, temperature=0, model_kwargs=settings)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "chats.db") as opened:
        yield opened
