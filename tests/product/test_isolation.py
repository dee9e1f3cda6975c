import os

import pytest

from tests.support.samples import python


def test_importing_loads_no_framework_engine_or_database():
    loaded = python("import sys, turnchain; print(*sys.modules)").split()
    heavy = {"langchain_core", "llama_index", "llama_cpp", "sqlalchemy", "numpy", "jinja2", "httpx", "tiktoken", "rich"}
    assert not heavy & set(loaded)


@pytest.mark.parametrize(
    ("absent", "use", "extra"),
    [
        ("llama_cpp", "turnchain.Model(sys.argv[1]).count('Hi')", "local"),
        ("langchain_core", "import turnchain.langchain", "langchain"),
        ("llama_index", "import turnchain.llamaindex", "llamaindex"),
        ("sqlalchemy", "turnchain.Store", "store"),
    ],
)
def test_a_missing_extra_gives_its_install_command(gguf, absent, use, extra):
    code = (
        f"import sys, turnchain\nsys.modules['{absent}'] = None\ntry: {use}\nexcept ImportError as error: print(error)"
    )
    assert f'pip install ".[{extra}]"' in python(code, gguf)


def test_a_server_needs_no_llama_cpp_python(starter_server):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["llama_cpp", "numpy", "llguidance"]))
        import turnchain
        model = turnchain.Model(base_url=sys.argv[1], max_tokens=9, temperature=0)
        print(model.generate("What is the capital of France?"))
    """
    assert "Paris" in python(code, starter_server.url)


def test_both_frameworks_work_with_no_network_and_empty_caches(gguf, tmp_path):
    code = """
        import sys
        tried = []
        def watch(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo"):
                tried.append(arguments)
                raise OSError("offline")
        sys.addaudithook(watch)
        from llama_index.core.chat_engine import SimpleChatEngine
        from turnchain import trim
        from turnchain.langchain import ChatLlamaCpp, Trim
        from turnchain.llamaindex import HistoryMemory, LlamaCPP
        chat = ChatLlamaCpp(model_path=sys.argv[1], max_tokens=2)
        llm = LlamaCPP(model_path=sys.argv[1], max_new_tokens=2)
        assert chat.get_num_tokens("Hi") and trim("Hi").tokens and (Trim(chat) | chat).invoke("Hi").usage_metadata
        memory = HistoryMemory.from_defaults(llm=llm)
        SimpleChatEngine.from_defaults(llm=llm, memory=memory, system_prompt="s").chat("Hi")
        print(tried)
    """
    empty = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "HF_HOME", "TMPDIR"], str(tmp_path))
    assert python(code, gguf, env={**os.environ, **empty}) == "[]\n"
