"""Conversations that share a system prompt, on one real llama-server."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from llama_index.core import SummaryIndex
from llama_index.core.chat_engine import ContextChatEngine, SimpleChatEngine
from llama_index.core.schema import TextNode

from tests.support.samples import chat, words
from turnchain import History, Model, Store
from turnchain.engines.server.slots import Claim, Slot, choose
from turnchain.llamaindex import FittedChatEngine, HistoryMemory, LlamaCPP

SYSTEM = History([("system", words(60))])


class Chats:
    def __init__(self, url, count, clients=1):
        self.models = [Model(base_url=url, max_tokens=2, temperature=0) for _ in range(clients)]
        self.histories = [SYSTEM] * count

    def ask(self, number):
        """Whether the turn found all of the one before it cached."""
        history = self.histories[number]
        model = self.models[(number + len(history) // 2) % len(self.models)]
        reply = model.generate(history + words(5, f"{number}-{len(history)}"), conversation=str(number))
        self.histories[number] = reply.history
        return len(history) > 1 and reply.receipt.cached_tokens >= history[-1].receipt.input_tokens

    def round(self, at_once=1):
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(self.ask, range(len(self.histories))))


@pytest.mark.parametrize(("count", "clients", "at_once"), [(4, 1, 1), (4, 1, 4), (4, 2, 1), (9, 1, 1), (9, 2, 1)])
def test_every_later_turn_hits_its_cache(llama_server, gguf, count, clients, at_once):
    with llama_server("-m", gguf, "-c", 2048, "-np", 4) as server:
        chats = Chats(server.url, count, clients)
        chats.round(at_once)
        assert chats.round(at_once) + chats.round(at_once) == [True] * 2 * count


def test_a_stranger_who_takes_a_slot_costs_no_more_than_one_miss(llama_server, gguf):
    with llama_server("-m", gguf, "-c", 2048, "-np", 4) as server:
        chats = Chats(server.url, 3)
        chats.round()
        chats.models[0].generate(SYSTEM + "A question of no conversation.")
        assert chats.round().count(False) <= 1 and chats.round() == [True] * 3


def test_two_kinds_of_prompt_under_one_name_keep_a_slot_each(llama_server, gguf):
    with llama_server("-m", gguf, "-c", 2048, "-np", 4, "--cache-ram", 0) as server:
        model = Model(base_url=server.url, max_tokens=1)
        prompts = [History([("system", words(60, kind))]) + "Why?" for kind in "ababab"]
        receipts = [model.generate(prompt, conversation="ada").receipt for prompt in prompts]
    assert [receipt.cached_tokens > 60 for receipt in receipts] == [False] * 2 + [True] * 4


def test_a_server_that_empties_idle_slots_is_left_to_choose(llama_server, gguf, calls):
    with llama_server("-m", gguf, "-c", 2048, "-np", 2, "--kv-unified") as server:
        chats = Chats(server.url, 4)
        chats.round()
        calls.clear()
        chats.round(at_once=2)
        chats.round()
    assert [body.get("id_slot") for path, body, _ in calls if path.endswith("completions")] == [None] * 8


def test_a_server_that_saves_nothing_keeps_the_shared_opening(llama_server, gguf):
    with llama_server("-m", gguf, "-c", 1024, "-np", 2, "--cache-ram", 0) as server:
        chats = Chats(server.url, 4)
        for _ in range(4):
            chats.round()
    assert all(history[-1].receipt.cached_tokens > 60 for history in chats.histories)


def test_long_and_unnamed_conversations_cost_no_further_request(server, calls):
    model = Model(base_url=server.url, max_tokens=1)
    model.generate(chat(1)[:1])
    model.generate("-" * 6000, conversation="long")
    assert [path for path, _, key in calls if key] == ["/props", "/v1/completions"] * 2


@pytest.mark.parametrize(
    ("path", "status", "answer"),
    [("/slots", 403, {}), ("/slots", 200, {}), ("/slots", 200, [7]), ("/slots", 200, [{}]), ("/completion", 404, {})],
)
def test_a_proxy_that_hides_or_garbles_the_slots_loses_no_reply(server, monkeypatch, caplog, path, status, answer):
    send, stopped = httpx.AsyncClient.send, []

    async def through_proxy(client, request, **options):
        if request.url.path == path:
            stopped.append(request)
            return httpx.Response(status, json=answer)
        return await send(client, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", through_proxy)
    model = Model(base_url=server.url, max_tokens=1)
    replies = [model.generate(chat(2)[:-1], conversation=f"{path}{status}{answer}{n}") for n in range(4)]
    assert [reply.receipt.output_tokens for reply in replies] == [1] * 4 and len(stopped) == 1
    assert caplog.text.count("will choose slots by itself") == 1 and path in caplog.text


def test_a_server_without_slots_is_mentioned_once_and_only_to_those_who_wanted_steering(llama_server, gguf, caplog):
    with llama_server("-m", gguf, "-c", 1024, "-np", 2, "--no-slots") as server:
        Model(base_url=server.url, max_tokens=1, steer_slots=False).generate("Hi", conversation="ada")
        (model := Model(base_url=server.url, max_tokens=1)).generate("Hi")
        assert not caplog.text
        model.batch(["Hi", "Why?"], conversation="ada")
    assert caplog.text.count("does not show its slots") == 1


def test_steering_can_be_turned_off(server, calls):
    Model(base_url=server.url, max_tokens=1, steer_slots=False).generate(chat(2)[:-1], conversation="ada")
    (first, _), (second, body) = [(path, body) for path, body, key in calls if key]
    assert (first, second) == ("/props", "/v1/completions") and not body.keys() & {"id_slot", "n_discard"}


def slot(number, task=-1, owner=0, busy=False):
    return Slot(number, task, owner, 0 if task < 0 else 50, busy)


@pytest.mark.parametrize(
    ("slots", "others", "keeps_idle", "chosen"),
    [
        ([slot(0, 1, 8), slot(1)], [], False, 1),
        ([slot(0, 1, 8), slot(1, 2, 9)], [], False, None),
        ([slot(0, 1, 8), slot(1, 2)], [], True, 1),
        ([slot(0, 5, 8), slot(1, 2, 9)], [], True, 1),
        ([slot(0, 5, 8), slot(1, 2, 9, busy=True)], [], True, 0),
        ([slot(0, 5, 8), slot(1, 2, 9)], [Claim(9)], True, 0),
        ([slot(0), slot(1)], [Claim(9, slot(1))], True, 0),
        ([slot(0, 1, 7), slot(1)], [], True, None),
        ([slot(0, 1, 8, busy=True)], [], True, None),
        ([], [], True, None),
    ],
    ids=[
        "an unused one",
        "no used one on a server that may empty it",
        "one with no owner",
        "the older",
        "not a busy one",
        "not one whose owner is on the way",
        "not one that is claimed",
        "its own is left to the server",
        "all busy",
        "none shown",
    ],
)
def test_the_choice_of_a_slot(slots, others, keeps_idle, chosen):
    found = choose(slots, Claim(7), others, keeps_idle=keeps_idle)
    assert (found and found.id) == chosen


def test_a_slot_that_was_just_taken_is_named_and_different_conversations_spread_out():
    taken = slot(1, 9, 7)
    assert choose([slot(0), taken], Claim(7, slot(1, 2, 8)), [], keeps_idle=True) == taken
    unused = [slot(number) for number in range(4)]
    assert {choose(unused, Claim(owner), [], keeps_idle=False) for owner in range(1, 5)} == set(unused)


@pytest.mark.parametrize("kind", [SimpleChatEngine, ContextChatEngine, FittedChatEngine])
def test_a_memorys_name_is_the_conversations(llama_server, gguf, calls, tmp_path, kind):
    with llama_server("-m", gguf, "-c", 2048, "-np", 1) as server:
        llm = LlamaCPP(base_url=server.url, max_new_tokens=1)
        memory = HistoryMemory.from_defaults(llm=llm, store=Store(tmp_path / "chats.db"), name="ada")
        retriever = SummaryIndex([TextNode(text="Bridges are old.")]).as_retriever()
        engine = kind.from_defaults(
            llm=llm, memory=memory, **({} if kind is SimpleChatEngine else {"retriever": retriever})
        )
        engine.chat("Hi")
        engine.chat("Why?")
        llm.core.generate("Other", conversation="ada")
        llm.complete("Unrelated")
    first, second, named, unrelated = (key for path, _, key in calls if path == "/v1/completions")
    assert first == second == named != unrelated
