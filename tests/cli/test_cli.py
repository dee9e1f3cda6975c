import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tests.support import tiny
from tests.support.samples import ADD, SHOTS, chat, png
from turnchain import History, Model, Store, assemble, pin
from turnchain.cli import app

COMMAND = [sys.executable, "-m", "turnchain"]


def run(*arguments, code=0, input=""):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, input=input)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    return json.loads(done.stdout.splitlines()[-1]) if "--json" in arguments else done.stdout + done.stderr


@pytest.fixture
def file(tmp_path):
    assemble(pin(SHOTS), chat(30), "\x1b]0;title\x07 Why?").save(path := tmp_path / "chat.json")
    return path


@pytest.mark.slow
def test_the_demo_prints_hashes_tokens_and_a_cut():
    printed = run("demo")
    assert printed.count("tokens kept") == 16 and "| 0 messages dropped" in printed and "dropped   " in printed
    assert "came out the same" in printed and "Biscuit" in printed.rpartition("> What is my dog called?")[2]


def test_chat_recalls_and_summarises_and_trim_reports_it(gguf, tmp_path):
    History(["My dog is called Biscuit.", ("assistant", "Noted."), chat(30)]).save(path := tmp_path / "chat.json")
    options = ["-m", gguf, "--n-ctx", 512, "--reply-tokens", 12, "--recall", 80, "--summary", 50, "--json"]
    receipt = run("chat", path, *options, input="What is my dog called?\n")["receipt"]
    assert receipt["recalled"][0][0] == 0 and "summary" in receipt["inputs"]
    assert run("replay", path, "-m", gguf, "--json")["replayed"] == [63]
    report = run("trim", path, *options)
    assert (
        0 in report["recalled"]
        and report["summary"] == json.loads(dict(History.load(path)[-1].inputs)["summary"])["text"]
    )
    assert "--model" in run("trim", path, "--max-tokens", 200, "--summary", 50, code=2)


def test_count_says_whether_it_fits(file, gguf, model):
    assert run("count", file, "-m", gguf, "--json")["input_tokens"] == model.count(History.load(file))
    assert "does not fit" in run("count", file, "-m", gguf, "--n-ctx", 100, code=1)
    assert "cl100k_base" in run("count", file)


def test_trim_prints_or_saves_a_window_and_never_overwrites_its_input(file, gguf, tmp_path):
    report = run("trim", file, "-m", gguf, "--n-ctx", 300, "--json", "-o", tmp_path / "window.json")
    assert History.from_json(json.dumps(report["snapshot"])) == History.load(tmp_path / "window.json")
    assert report["tokens"] <= 225 and report["dropped"][0] == 2
    assert run("trim", file, "--max-tokens", 3, "--json", code=1)["error"] == "ContextOverflowError"
    assert "would lose" in run("trim", file, "--max-tokens", 99, "-o", file, code=2)


def test_show_draws_bars_and_keeps_text_harmless(file):
    printed = run("show", file, "--max-tokens", 100)
    assert "pinned" in printed and "░" in printed and "\x1b" not in printed and "\x07" not in printed
    assert len(run("show", file, "--json")["messages"]) == 63


def test_chat_resumes_and_its_file_verifies_and_replays(gguf, tmp_path):
    options = [path := tmp_path / "new.json", "-m", gguf, "--reply-tokens", 6]
    run("chat", *options, "--system", "Be brief.", input="One?\n\nTwo?\n")
    last = run("chat", *options, "--json", input="Three?\n")
    assert last["receipt"]["messages_sha256"] == History.load(path)[:5].sha256
    assert run("verify", path, "--json")["histories"] == 3
    assert run("replay", path, "-m", gguf, "--json")["replayed"] == [2, 4, 6]
    (inputs := tmp_path / "inputs.json").write_text('{"profile": "terse"}')
    assert "system_prompt, prefix and suffix" in run("replay", path, "-m", gguf, "--inputs", inputs, code=2)
    path.write_text(path.read_text().replace("Two?", "Too?"))
    for check in (["verify", path], ["replay", path, "-m", gguf]):
        assert "edited" in run(*check, code=1)


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(gguf, tmp_path):
    command = [
        *COMMAND,
        "chat",
        path := tmp_path / "new.json",
        "-m",
        gguf,
        "--temperature",
        "0",
        "--reply-tokens",
        "300",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"Tell me a very long story.\n")
        process.stdin.flush()
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert b"[stopped]" in process.communicate(b"Say only OK.\n")[0]
    history = History.load(path)
    assert (process.returncode, len(history), history[1].receipt.state) == (0, 4, "cancelled")


def test_chat_will_not_overwrite_another_format(gguf, tmp_path):
    (path := tmp_path / "openai.json").write_text(text := json.dumps(SHOTS.to_openai()))
    assert "another format" in run("chat", path, "-m", gguf, input="Hi\n", code=2) and path.read_text() == text


def test_verify_checks_stores_and_given_hashes(tmp_path, file):
    Store(path := tmp_path / "chats.db").save("a", SHOTS)
    assert run("verify", path, "--sha256", SHOTS.sha256, "--json") == {"ok": True, "messages": 2}
    run("verify", file, "--sha256", SHOTS.sha256, code=1)


@pytest.mark.parametrize(
    "arguments", [["show", "absent.json"], ["count", __file__], ["demo", "-m", "absent.gguf"], ["trim"]]
)
def test_bad_input_exits_with_2(arguments):
    run(*arguments, code=2)


def test_two_chats_on_one_file_lose_nothing(gguf, tmp_path):
    command = [*COMMAND, "chat", str(path := tmp_path / "shared.json"), "-m", gguf, "--reply-tokens", "4", "--json"]
    chats = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in "ab"]
    for turn in range(3):
        for name, one in zip("ab", chats, strict=True):
            print(f"{name}{turn}?", file=one.stdin, flush=True)
        assert all(json.loads(one.stdout.readline())["receipt"] for one in chats)
    assert [(one.communicate(), one.returncode)[1] for one in chats] == [0, 0]
    assert sorted(message.content for message in History.load(path)[::2]) == [
        f"{n}{t}?" for n in "ab" for t in range(3)
    ]
    assert len(run("replay", path, "-m", gguf, "--json")["replayed"]) == run("verify", path, "--json")["replies"] == 6


def test_chat_leaves_a_bare_snapshot_as_it_is(gguf, tmp_path):
    (path := tmp_path / "bare.json").write_text(SHOTS.to_json())
    assert "another format" in run("chat", path, "-m", gguf, input="Why?\n", code=2)
    assert path.read_text() == SHOTS.to_json()


def test_verify_writes_nothing_to_another_programs_database_or_a_mistyped_path(tmp_path):
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    before = other.read_bytes()
    assert "not a turnchain store" in run("verify", other, code=2)
    run("verify", tmp_path / "typo.db", code=2), run("verify", f"sqlite:///{tmp_path}/typo.db", code=2)
    assert other.read_bytes() == before and list(tmp_path.iterdir()) == [other]


def test_prompt_prints_the_models_own_text_byte_for_byte(file, gguf, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([ADD]))
    command = [*COMMAND, "prompt", file, "-m", gguf, "--n-ctx", "600", "--tools", tools]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    model = Model(gguf, n_ctx=600)
    window = model.trim(History.load(file), tools=[ADD])
    assert window.dropped and printed == model.render(window, [ADD])


def test_chat_takes_any_setting_and_images(gguf, tmp_path):
    for color in ("red", "blue"):
        (tmp_path / f"{color} one.png").write_bytes(png(color))
    options = ["-m", gguf, "--mmproj", tiny.projector(), "-s", "max_tokens=2", "-s", 'stop=["x"]', "-s", "exact=False"]
    lines = f"/image '{tmp_path}/blue one.png'\nWhat is it?\nAnd now?\n"
    last = run(
        "chat", path := tmp_path / "new.json", *options, "--image", tmp_path / "red one.png", "--json", input=lines
    )
    assert (last["receipt"]["sampling"]["stop"], last["receipt"]["replayable"]) == (["x"], False)
    assert [message.images for message in History.load(path)[::2]] == [(png("red"), png("blue")), ()]
    assert "n_cxt is not a setting" in run("chat", "-m", gguf, "-s", "n_cxt=9", code=2)


def test_chat_shows_thinking_apart_from_the_answer(gguf, model, script):
    script(model, "<think>Two and nine.</think>", "Eleven.")
    result = CliRunner().invoke(app, ["chat", "-m", gguf], input="Add them.\n")
    assert (result.stdout, result.stderr) == ("Eleven.\n", "Two and nine.\n\n")
