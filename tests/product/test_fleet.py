"""Scale-out on the real proxy and a real Ray cluster."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.conftest import need
from tests.support import servers
from tests.support.samples import python, words
from turnchain import Store
from turnchain.langchain import Assemble, ChatLlamaCpp, Generate, Load, Save, Trim, key

pytestmark = pytest.mark.fleet
ROOT = Path(__file__).parents[2]


def nginx(folder, *replicas):
    """The configuration in the docs, with loopback addresses."""
    binary = need(
        shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin"), "needs nginx (apt-get install nginx-light)"
    )
    (text,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs" / "server.md").read_text(encoding="utf-8"), re.S)
    port = servers.free_port()
    for name, replica in zip(("gpu-1:8080", "gpu-2:8080"), replicas, strict=True):
        text = text.replace(name, f"127.0.0.1:{replica.port}")
    text = text.replace("listen 127.0.0.1:8080", f"listen 127.0.0.1:{port}")
    (folder / "nginx.conf").write_text(f"daemon off; pid nginx.pid; events {{}} http {{ access_log off; {text} }}")
    return servers.serving([binary, "-p", folder, "-e", "stderr", "-c", "nginx.conf"], port)


@pytest.mark.parametrize(("system", "slots"), [([], 8), ([("system", words(100))], 8), ([("system", words(100))], 2)])
def test_turns_find_their_cache_and_a_dead_replica_loses_nothing(llama_server, gguf, tmp_path, system, slots):
    settings = ("-m", gguf, "-c", 8192, "-np", slots, "-t", 1)
    with llama_server(*settings) as first, llama_server(*settings) as second, nginx(tmp_path, first, second) as proxy:
        store, llm = Store(tmp_path / "chats.db"), ChatLlamaCpp(base_url=proxy.url, max_tokens=4, temperature=0)
        assemble = Assemble(*system, key("history"), key("question"))
        chat = Load(store) | assemble | Trim(llm) | Generate(llm) | Save(store)

        def everyone_asks(turn):
            # Seven, so that a proxy which merely took turns would change replica each round.
            asked = ({"question": words(20, f"{turn}-{thread}")} for thread in range(7))
            return [chat.invoke(q, {"configurable": {"thread_id": str(n)}}).receipt for n, q in enumerate(asked)]

        rounds = [everyone_asks(turn) for turn in range(6)]
        first.process.kill()
        rounds += [everyone_asks(turn) for turn in (6, 7, 8)]

    def hits(turn):
        return [
            now.cached_tokens >= before.input_tokens for before, now in zip(*rounds[turn - 1 : turn + 1], strict=True)
        ]

    later = [hit for turn in range(1, 6) for hit in hits(turn)]
    print(f"{sum(later)} of {len(later)} later turns hit their cache; {sum(hits(7) + hits(8))} of 14 after the move")
    assert sum(later) >= 0.9 * len(later)
    # With too few slots, a conversation that has moved takes the saved state of another, which does the same.
    assert slots < 7 or all(hits(7) + hits(8))
    assert [conversation.message_count for conversation in store.list()] == [18] * 7 and store.verify() == 126


def test_the_ray_recipe_runs_on_a_local_cluster():
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert "capital of" in python(
        code, ROOT / "cookbooks" / "ray_data.py", env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0"}
    )
