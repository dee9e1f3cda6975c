"""Embeddings, and RAG that holds a conversation, on all-MiniLM-L6-v2."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import EmbeddingsIntegrationTests
from langchain_tests.unit_tests import EmbeddingsUnitTests
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode

from tests.support import trained
from tests.support.samples import chat, words
from turnchain import Embedder, Recall, trim
from turnchain.errors import LimitError, MessageError, ModelClosedError, ModelLoadError, SettingError
from turnchain.langchain import ChatLlamaCpp, Generate, LlamaCppEmbeddings, Passages
from turnchain.llamaindex import FittedChatEngine, HistoryMemory, LlamaCPP, LlamaCppEmbedding

pytestmark = pytest.mark.trained
TEXTS = ["A dog barks.", "Zürich liegt am See.", "我的狗叫饼干。", "", words(400), "def f(x):\n    return x + 1"]
PAGES = {
    "receipts.md": "A receipt records how a reply was made. It holds the seed, the model and the prompt's hash.",
    "settings.md": "The settings object has these fields: a path, a window size and a thread count.",
    "ferries.md": "The ferry to Skerry leaves at noon.",
}


@pytest.fixture(scope="module", params=["local", "server"])
def source(request, minilm_path, llama_server):
    if request.param == "local":
        yield {"model_path": minilm_path}
        return
    with llama_server("-m", minilm_path, "--embeddings") as running:
        yield {"base_url": running.url}


class Standard:
    embeddings_class = LlamaCppEmbeddings

    @pytest.fixture(autouse=True)
    def _source(self, source):
        self.source = source

    @property
    def embedding_model_params(self):
        return self.source


class TestUnit(Standard, EmbeddingsUnitTests):
    pass


class TestIntegration(Standard, EmbeddingsIntegrationTests):
    pass


@pytest.fixture(scope="module")
def originals(minilm_path):
    vectors = np.array(trained.original_vectors("minilm", TEXTS))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_vectors_agree_with_the_original_models(source, originals):
    for embed in (Embedder(**source).embed_documents, LlamaCppEmbedding(**source).get_text_embedding_batch):
        assert (np.array(embed(TEXTS)) * originals).sum(axis=1).min() > 0.99


def test_the_end_of_an_over_long_text_counts_or_it_is_refused(source):
    embedder, filler = Embedder(**source), words(700)
    short, plain, dogs = embedder.embed_documents(["A dog.", f"{filler} {filler}", filler + " My dog barks." * 150])
    assert np.dot(short, dogs) > np.dot(short, plain) + 0.1 and np.linalg.norm(dogs) == pytest.approx(1)
    with pytest.raises(LimitError, match="Text 1"):
        Embedder(**source, overflow="error").embed_documents(["A dog.", filler])


def test_prefixes_threads_pickles_and_closing(source):
    plain = Embedder(**source)
    with pickle.loads(
        pickle.dumps(Embedder(**source, query_prefix="query: ", document_prefix="passage: "))
    ) as embedder:
        with ThreadPoolExecutor(4) as pool:
            vectors = list(pool.map(embedder.embed_query, ["a dog"] * 8))
        assert np.allclose(vectors, plain.embed_query("query: a dog"), atol=2e-3)
        assert np.allclose(embedder.embed_documents(["a dog"]), plain.embed_query("passage: a dog"), atol=2e-3)
    with pytest.raises(ModelClosedError):
        embedder.embed_query("a dog")


def test_bad_input_is_refused(minilm_path, granite_path):
    with pytest.raises(ModelLoadError, match="not an embedding model"):
        Embedder(granite_path).embed_query("a dog")
    for texts, error in (("a dog", SettingError), ([None], MessageError), (["x" * 2**21], LimitError)):
        with pytest.raises(error):
            Embedder(minilm_path).embed_documents(texts)


@pytest.mark.parametrize("kind", [Embedder, LlamaCppEmbedding])
def test_recall_by_meaning_finds_what_words_cannot(minilm_path, kind):
    history = chat(20) + "Our puppy answers to Biscuit." + ("assistant", "Noted.") + chat(60, seed=1)
    assert 40 not in trim(history + "What is my dog called?", 600, recall=150).recalled
    memory = HistoryMemory.from_defaults(history, token_limit=600, recall=Recall(150, kind(minilm_path)))
    restored = HistoryMemory.from_json(memory.to_json())
    assert 40 in trim(history + "What is my dog called?", 600, recall=memory.recall).recalled
    assert 40 in trim(history + "What is my dog called?", 600, recall=restored.recall).recalled


ASKED = ["What is a receipt?", "and what fields does it have?", "When does the ferry leave?"]
FOUND = ["receipts.md", "receipts.md", "ferries.md"]


def test_a_follow_up_finds_its_page_in_langchain(minilm_path, granite_path):
    metadata = [{"source": f"docs/{name}"} for name in PAGES]
    vectors = InMemoryVectorStore.from_texts(list(PAGES.values()), LlamaCppEmbeddings(minilm_path), metadata)
    assert vectors.similarity_search(ASKED[1], 1)[0].page_content == PAGES["settings.md"]
    llm = ChatLlamaCpp(model_path=granite_path, n_ctx=1024, max_tokens=48, temperature=0)
    prompt, history, replies = Passages(llm, vectors.as_retriever(search_kwargs={"k": 1})), [], []
    for question in ASKED:
        replies.append(Generate(llm).invoke(value := prompt.invoke([*history, question])))
        history = replies[-1].history
    assert [[passage.label for passage in reply.passages] for reply in replies] == [[name] for name in FOUND]
    assert (
        "[1] The ferry to Skerry leaves at noon. (from ferries.md)" in value.to_string() and "seed" in replies[1].text
    )


async def test_a_follow_up_finds_its_page_in_llamaindex(minilm_path, granite_path):
    nodes = [TextNode(id_=name, text=text) for name, text in PAGES.items()]
    retriever = VectorStoreIndex(nodes, embed_model=LlamaCppEmbedding(minilm_path)).as_retriever(similarity_top_k=1)
    llm = LlamaCPP(model_path=granite_path, context_window=1024, max_new_tokens=48, temperature=0)
    engine = FittedChatEngine.from_defaults(retriever, llm)
    responses = [await engine.achat(question) for question in ASKED]
    assert [node.node_id for response in responses for node in response.source_nodes] == FOUND
    assert "seed" in responses[1].response
