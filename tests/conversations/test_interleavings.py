"""Chains, memories and engines on one store, in random order, against plain lists."""

import contextvars
import itertools
import pickle

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from llama_index.core.llms import ChatMessage

from tests.llamaindex.test_llamaindex import ENGINES, Fixed
from tests.support.samples import texts, words
from turnchain import Store
from turnchain.errors import ConflictError, ContextOverflowError
from turnchain.langchain import Append, Assemble, Generate, Load, Save, Trim, key
from turnchain.llamaindex import HistoryMemory

NAMES = st.sampled_from("ab")
KINDS = st.sampled_from(sorted(ENGINES))
numbers = itertools.count()


class Conversations(RuleBasedStateMachine):
    """A turn is begun by one rule and ended by a later one, so that anything may happen in between."""

    def __init__(self, store, chat_model, llm, seen):
        super().__init__()
        self.store, self.chat_model, self.llm, self.seen = store, chat_model, llm, seen
        for conversation in store.list():
            store.delete(conversation.name)
        self.expected = {name: [] for name in "ab"}
        self.memories = {name: HistoryMemory.from_defaults(llm=llm, store=store, name=name) for name in "ab"}
        self.under_way, self.snapshots = [], []
        self.prompt = (
            Load(store) | Assemble(("system", "Be brief."), key("history"), key("question")) | Trim(chat_model)
        )

    def begin(self, name, turn, end):
        self.under_way.append((name, list(self.expected[name]), turn, end))

    def engine(self, name, kind):
        return ENGINES[kind](Fixed("Kiwis are green."), llm=self.llm, memory=self.memories[name])

    @rule(name=NAMES, refines=st.booleans())
    def a_chain_answers(self, name, refines):
        thread, chain = {"configurable": {"thread_id": name}}, self.prompt | Generate(self.chat_model)
        chain = chain | Append("user", "Shorter.") | Generate(self.chat_model) if refines else chain
        reply = chain.invoke({"question": f"Question {next(numbers)}?"}, thread)
        self.begin(name, texts(reply.history)[-4 if refines else -2 :], lambda: Save(self.store).invoke(reply, thread))

    @rule(name=NAMES, rebuilds=st.booleans())
    def a_memory_is_asked(self, name, rebuilds):
        memory, caller, question = self.memories[name], contextvars.Context(), f"Question {next(numbers)}?"
        caller.run(memory.put, ChatMessage(question))
        message = caller.run(lambda: self.llm.chat(memory.get()).message)
        put = ChatMessage(message.content.strip(), role="assistant") if rebuilds else message
        self.begin(name, [question, message.content], lambda: caller.run(memory.put, put))

    @rule(name=NAMES)
    def a_fitted_stream_is_begun_and_left(self, name):
        response = self.engine(name, "fitted").stream_chat(question := f"Question {next(numbers)}?")
        next(stream := response.chat_stream)
        self.begin(name, [question, None], stream.close)

    @precondition(lambda self: self.under_way)
    @rule(data=st.data())
    def a_turn_ends(self, data):
        name, before, turn, end = self.under_way.pop(data.draw(st.integers(0, len(self.under_way) - 1)))
        if before != self.expected[name]:
            with pytest.raises(ConflictError):
                end()
            self.seen.add("refused")
            return
        end()
        self.expected[name] += [self.store.load(name)[-1].content if text is None else text for text in turn]
        self.seen.add("stored")

    @rule(name=NAMES, kind=KINDS)
    def an_engine_chats(self, name, kind):
        response = self.engine(name, kind).chat(question := f"Question {next(numbers)}?")
        answer = self.store.load(name)[-1]
        assert answer.content.strip() == response.response.strip() and answer.receipt
        self.expected[name] += [question, answer.content]

    @rule(name=NAMES, kind=st.sampled_from(["simple", "fitted"]))
    def a_question_is_refused(self, name, kind):
        with pytest.raises(ContextOverflowError):
            self.engine(name, kind).chat(words(1500))

    @rule(name=NAMES)
    def a_caller_hangs_up(self, name):
        chain = self.prompt | Generate(self.chat_model) | Save(self.store)
        next(stream := chain.stream({"question": "Tell a story."}, {"configurable": {"thread_id": name}}))
        stream.close()

    @rule(name=NAMES, as_json=st.booleans())
    def a_memory_is_serialised(self, name, as_json):
        memory = self.memories[name]
        self.snapshots.append((name, memory.model_dump(exclude={"llm"}) if as_json else pickle.dumps(memory)))

    @precondition(lambda self: self.snapshots)
    @rule()
    def a_memory_is_restored(self):
        name, snapshot = self.snapshots.pop(0)
        memory = pickle.loads(snapshot) if isinstance(snapshot, bytes) else HistoryMemory.from_dict(snapshot)
        if memory.pending:
            # It would rightly go on with the questions that were open, which their own callers are still answering.
            memory.set(self.store.load(name, missing_ok=True))
        memory.store.close()
        memory.llm, memory.store = self.llm, self.store
        self.memories[name] = memory
        self.seen.add("restored")

    @rule(name=NAMES, deletes=st.booleans())
    def text_is_removed(self, name, deletes):
        if self.expected[name]:
            self.store.delete(name) if deletes else self.store.rewind(name, -2)
            del self.expected[name][0 if deletes else -2 :]
            self.seen.add("deleted" if deletes else "rewound")

    @invariant()
    def the_store_holds_exactly_what_was_acknowledged(self):
        assert {name: texts(self.store.load(name, missing_ok=True)) for name in "ab"} == self.expected

    def teardown(self):
        while self.under_way:
            try:  # noqa: SIM105
                self.under_way.pop()[-1]()
            except ConflictError:
                pass
        self.store.verify()


@pytest.mark.slow
def test_every_acknowledged_turn_is_stored_once_and_nothing_deleted_returns(store_url, chat_model, llm):
    seen = set()
    with Store(store_url) as store:
        run_state_machine_as_test(
            lambda: Conversations(store, chat_model, llm, seen),
            settings=settings(max_examples=12, stateful_step_count=30),
        )
    assert seen == {"stored", "refused", "restored", "deleted", "rewound"}
