import multiprocessing
import os
import pickle
import random
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import event, text

from tests.support.samples import SHOTS, chat, replay_all, step
from turnchain import History, Store, assemble, pin
from turnchain.errors import ConflictError, IntegrityError, SettingError, StoreError, UnknownConversationError
from turnchain.store import schema

DATA = Path(__file__).parents[1] / "data"
SAVED = History.load(DATA / "saved_v1.json")
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["turnchain.store", "psycopg", __name__])


@pytest.fixture
def store(store_url):
    with Store(store_url) as opened:
        yield opened


def sql(store, statement):
    with store._database.writing() as connection:
        result = connection.execute(text(statement))
        return result.all() if result.returns_rows else None


def marked(history):
    return [(message, message.marks()) for message in history]


def test_everything_saved_comes_back(store, store_url):
    history = SAVED + "nul \x00 🦉 '; DROP TABLE x; --" + step(1)
    store.save("a'; --", history)
    assert (
        marked(Store(store_url).load("a'; --"))
        == marked(pickle.loads(pickle.dumps(store)).load("a'; --"))
        == marked(history)
    )
    assert [(c.name, c.message_count, c.sha256) for c in store.list()] == [("a'; --", 7, history.sha256)]
    assert store.verify() == 7


def test_a_save_must_extend_the_head(store):
    store.save("a", SHOTS + "One?")
    store.save("a", SHOTS + "One?")
    for stale in (SHOTS + "Two?", SHOTS):
        with pytest.raises(ConflictError) as caught:
            store.save("a", stale)
        assert caught.value.history == stale
    assert store.load("a") == SHOTS + "One?"


def test_any_prefix_is_found_by_its_hash(store):
    store.save("a", history := chat(3))
    assert all(store.find(history[:length].sha256) == history[:length] for length in range(7))
    for absent in (lambda: store.find(SHOTS.sha256), lambda: store.load("b"), lambda: store.delete("b")):
        with pytest.raises(UnknownConversationError):
            absent()
    assert store.load("b", missing_ok=True) == History()


def test_fork_rewind_and_delete_keep_exactly_what_is_still_named(store):
    store.save("a", history := chat(3))
    store.load("a")
    store.fork("a", "b", 2)
    store.append("b", "A branch.")
    store.rewind("a", -2)
    assert (store.load("a"), store.load("b")) == (history[:4], history[:2] + "A branch.")
    store.save("a", other := history[:4] + "Instead?")
    assert store.load("a") == other and store.find(history.sha256) == history
    with pytest.raises(ConflictError):
        store.fork("a", "b")
    store.delete("a")
    assert store.load("b") == history[:2] + "A branch." and sql(store, "SELECT count(*) FROM turnchain_messages") == [
        (3,)
    ]
    store.rewind("b", 0)
    assert store.load("b") == History()
    store.delete("b")
    assert store.list() == sql(store, "SELECT * FROM turnchain_messages") == []


def test_deleted_text_is_gone_from_sqlites_files(tmp_path):
    store = Store(tmp_path / "chats.db")
    store.save("keep", SHOTS)
    store.save("gone", ["top-secret " * 2000, ("assistant", "top-secret")])
    store.rewind("gone", 1)
    store.delete("gone")
    assert not any(b"top-secret" in path.read_bytes() for path in tmp_path.iterdir())
    assert (tmp_path / "chats.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE turnchain_messages SET body = replace(body, 'Blue', 'Red')",
        "UPDATE turnchain_messages SET marks = '{}' WHERE length = 4",
        "UPDATE turnchain_messages SET parent = id WHERE length = 3",
        "DELETE FROM turnchain_messages WHERE length = 2",
        "DELETE FROM turnchain_messages WHERE length = 4",
    ],
)
def test_an_edited_row_fails_verify_and_load(store, store_url, edit):
    store.save("a", SAVED)
    sql(store, edit)
    for check in (store.verify, lambda: Store(store_url).load("a")):
        with pytest.raises(IntegrityError):
            check()


@pytest.mark.slow
def test_a_turn_runs_the_same_statements_and_rows_at_100_and_100000_messages(store, model):
    statements, costs = [], []
    event.listen(store._database._engine, "after_cursor_execute", lambda *a: statements.append((a[2], len(a[3]))))
    for turns in (50, 50_000):
        history = store.save(str(turns), chat(1) + ["x"] * (2 * turns - 2))
        statements.clear()
        history = store.save(str(turns), history + SHOTS)
        saving, history = (
            list(statements),
            assemble(("system", f"Be {turns} times brief."), store.load(str(turns)), "Why?"),
        )
        reply = model.generate(model.trim(history, budget=60), max_tokens=1)
        statements[:] = saving
        store.commit(str(turns), reply.history)
        costs.append(list(statements))
    assert costs[0] == costs[1] and len(store.load("50000")) == 100_004


def append_turns(url, writer):
    store = Store(url)
    for number in range(15):
        turn = [f"{writer}-{number}", ("assistant", f"{writer}-{number}")]
        if writer % 2:
            store.append("shared", turn)
            continue
        while True:
            try:
                store.save("shared", store.load("shared", missing_ok=True) + turn)
                break
            except ConflictError:
                pass


def test_8_processes_lose_and_duplicate_nothing(store_url):
    writers = [processes.Process(target=append_turns, args=(store_url, writer)) for writer in range(8)]
    for action in ("start", "join"):
        for writer in writers:
            getattr(writer, action)()
    texts = [message.content for message in Store(store_url).load("shared")]
    assert texts[::2] == texts[1::2] and sorted(texts[::2]) == sorted(f"{w}-{n}" for w in range(8) for n in range(15))
    assert Store(store_url).verify() == 240


def save_for_ever(url, acknowledge):
    store = Store(url)
    while True:
        name = os.urandom(8).hex()
        store.append("victim", [name, ("assistant", name)])
        acknowledge.send(name)


@pytest.mark.slow
def test_100_kills_lose_no_acknowledged_turn(store, store_url):
    acknowledged, delays = [], random.Random(0)
    for _ in range(100):
        reader, writer = processes.Pipe(duplex=False)
        (victim := processes.Process(target=save_for_ever, args=(store_url, writer))).start()
        acknowledged.append(reader.recv())
        time.sleep(delays.uniform(0, 0.02))
        victim.kill()
        victim.join()
        while reader.poll():
            acknowledged.append(reader.recv())
    texts = [message.content for message in store.load("victim")]
    assert texts[::2] == texts[1::2] and set(acknowledged) <= set(texts) and store.verify() == len(texts)


def test_migrations_run_once_in_a_transaction_and_a_newer_store_is_refused(store, store_url, monkeypatch):
    store.save("a", SHOTS)

    def add_column(connection):
        connection.execute(text("ALTER TABLE turnchain_heads ADD COLUMN note TEXT"))

    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, add_column, add_column])
    with pytest.raises(StoreError):
        Store(store_url)
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, add_column])
    assert Store(store_url).load("a") == Store(store_url).load("a") == SHOTS
    monkeypatch.setattr(schema, "MIGRATIONS", released)
    with pytest.raises(StoreError, match=f"version {len(released) + 2}, newer"):
        Store(store_url)


def write_version_1(url):
    script = (DATA / "store_v1.sql").read_text(encoding="utf-8")
    if "://" not in url:
        with closing(sqlite3.connect(url)) as connection:
            connection.executescript(script)
        return
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(script)


def check_version_1_is_whole(store):
    assert marked(store.load("chat")) == marked(SAVED) and marked(store.load("fork")) == marked(pin(SHOTS))
    assert store.verify() == 4


def test_a_version_1_store_opens_whole_and_is_left_alone_when_read_only(store_url):
    write_version_1(store_url)
    check_version_1_is_whole(reader := Store(store_url, read_only=True))
    with pytest.raises(StoreError):
        reader.append("chat", SHOTS)
    with reader._database.reading() as connection:
        assert schema.stored_version(connection) == 1
    check_version_1_is_whole(Store(store_url))


def die_while_migrating(url):
    schema.MIGRATIONS.append(lambda connection: os.kill(os.getpid(), signal.SIGKILL))
    Store(url)


def test_a_kill_during_a_migration_loses_nothing(store_url, model):
    write_version_1(store_url)
    (victim := processes.Process(target=die_while_migrating, args=(store_url,))).start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    check_version_1_is_whole(store := Store(store_url))
    store.commit("fork", model.generate("Why?", history=store.load("fork"), system_prompt="Be brief.").history)
    assert replay_all(model, Store(store_url).load("fork")) == 1


def test_verify_reads_each_row_once_however_many_rewinds_there_were(store):
    history = store.save("a", chat(300))
    for _ in range(300):
        store.rewind("a", -1)
    statements = []
    event.listen(store._database._engine, "after_cursor_execute", lambda *a: statements.append(a[2]))
    assert store.verify() == len(history) and len(statements) < 10


def test_a_password_in_a_urls_query_is_masked(postgres):
    from turnchain.llamaindex import HistoryMemory

    store = Store(f"{postgres}/postgres?password=hunter2")
    with pytest.raises(StoreError) as caught:
        Store(f"{postgres}/missing?password=hunter2")
    memory = HistoryMemory.from_defaults(store=store, name="t")
    assert "hunter2" not in f"{store!r} {store.url} {caught.value} {memory.to_json()} {memory!r}"


async def test_each_method_has_a_twin_for_tasks(store):
    await store.acommit("a", await store.aload("a", missing_ok=True) + SHOTS)
    await store.afork("a", "b"), await store.arewind("b", 1), await store.adelete("a")
    assert [one.message_count for one in await store.alist()] == [1]
    assert await store.averify() == 2, "the rewound message is still kept"


def test_bad_urls_files_and_names_are_typed_errors_without_the_password(tmp_path):
    from tests.support.servers import free_port

    (notes := tmp_path / "notes.txt").write_text("my notes " * 50)
    for target in (notes, tmp_path / "no" / "folder.db", f"postgresql://u:hunter2@127.0.0.1:{free_port()}/x"):
        with pytest.raises(StoreError) as caught:
            Store(target)
        assert "hunter2" not in str(caught.value)
    assert notes.read_text() == "my notes " * 50
    for bad in (lambda: Store("mysql://x"), lambda: Store(":memory:").save("", SHOTS)):
        with pytest.raises(SettingError):
            bad()
