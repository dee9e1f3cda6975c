"""The same agent in each framework, for tests and benchmarks."""

from langchain.agents import create_agent
from llama_index.core.agent.workflow import FunctionAgent

from tests.support.samples import words
from turnchain import History, langchain, llamaindex

FILE_SIZE = 30_000


def turns(files):
    reading = (f"Read the file report-{number}.txt." for number in range(files))
    return ["My dog is called Biscuit.", *reading, "What is my dog called?"]


def read_file(name: str) -> str:
    """Read a file."""
    return f"{name}\n{words(6000, name)}"[:FILE_SIZE]


async def in_langchain(path, tools, questions, earlier=(), window=2048, **remembering):
    llm = langchain.ChatLlamaCpp(model_path=path, n_ctx=window, max_tokens=48, temperature=0, prepare=False)
    agent = create_agent(llm, tools, middleware=[langchain.TrimMiddleware(**remembering)])
    messages = History(earlier).to_langchain()
    for question in questions:
        messages = (await agent.ainvoke({"messages": [*messages, question]}))["messages"]
    return History(messages)


async def in_llamaindex(path, tools, questions, earlier=(), window=2048, **remembering):
    settings = {"context_window": window, "max_new_tokens": 48, "temperature": 0, "model_kwargs": {"prepare": False}}
    llm = llamaindex.LlamaCPP(model_path=path, **settings)
    agent, memory = (
        FunctionAgent(tools=tools, llm=llm),
        llamaindex.HistoryMemory.from_defaults(earlier, llm, **remembering),
    )
    for question in questions:
        await agent.run(question, memory=memory)
    return memory.history
