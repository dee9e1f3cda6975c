import itertools
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers, tiny, trained, upstream, workers
from turnchain import Model
from turnchain.cli.starter import starter_model
from turnchain.engines.local.engine import LocalEngine
from turnchain.engines.local.sampler import Sampler

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
_databases = itertools.count()


def pytest_xdist_auto_num_workers():
    return workers.count()


def pytest_configure(config):
    if worker := getattr(config, "workerinput", None):
        workers.keep_to_own_cores(int(worker["workerid"].removeprefix("gw")), worker["workercount"])


def need(present, how):
    """Skip a test whose server is missing, unless the run promised to have them all."""
    if not present:
        (pytest.fail if os.environ.get("TURNCHAIN_NO_SKIPS") else pytest.skip)(how)
    return present


@pytest.fixture(scope="session")
def starter():
    """The 135M model, for tests that need a reply to make sense or to end."""
    return str(starter_model())


@pytest.fixture(scope="session")
def gguf():
    """Ten times as fast, for the rest."""
    return str(tiny.shallow())


@pytest.fixture(scope="session")
def model(gguf):
    with Model(gguf, n_ctx=1024, max_tokens=16, temperature=0, prepare=False) as shared:
        yield shared


@pytest.fixture(scope="session")
def llama_server():
    need(upstream.server(), "needs llama-server: run `python run.py build-server`, or set LLAMA_SERVER")
    return servers.llama_server


@pytest.fixture(scope="session")
def server(llama_server, gguf):
    with llama_server("-m", gguf, "-c", 4096, "-np", 4) as running:
        yield running


@pytest.fixture(scope="session")
def starter_server(llama_server, starter):
    with llama_server("-m", starter, "-c", 4096, "-np", 4) as running:
        yield running


def trained_model(name):
    """Those that are not fetched by default are skipped even in a run that allows no skips."""
    how = f"needs a trained model: run `python run.py fetch-models {name}`"
    if name not in trained.BY_DEFAULT and not trained.path(name).exists():
        pytest.skip(how)
    need(trained.path(name).exists(), how)
    return str(trained.path(name))


@pytest.fixture(scope="session")
def granite_path():
    return trained_model("granite")


@pytest.fixture(scope="session")
def minilm_path():
    return trained_model("minilm")


@pytest.fixture(scope="session")
def granite_server(llama_server, granite_path):
    with llama_server("-m", granite_path, "-c", 8192, "-np", 2) as running:
        yield running


@pytest.fixture(scope="session", params=["local", "server"])
def granite_source(request, granite_path):
    """The keywords that put Granite on each engine."""
    if request.param == "local":
        return {"model_path": granite_path}
    return {"base_url": request.getfixturevalue("granite_server").url}


@pytest.fixture(scope="session")
def postgres():
    need(servers.postgres_folder(), "needs PostgreSQL: install it (apt-get install postgresql) so that initdb is found")
    with servers.postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "chats.db")
    import psycopg

    url, name = request.getfixturevalue("postgres"), f"test{next(_databases)}"
    with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url}/{name}"


@pytest.fixture
def received(monkeypatch):
    """The prompts that reach the in-process engine."""
    prompts, submit = [], LocalEngine.submit
    monkeypatch.setattr(
        LocalEngine, "submit", lambda self, task, to: prompts.append(task.prompt) or submit(self, task, to)
    )
    return prompts


@pytest.fixture
def script(monkeypatch):
    """Makes the real engine sample given pieces, for output that a 135M model cannot be brought to write."""

    def play(model, *pieces):
        vocabulary = model.engine().vocabulary
        tokens = [t for piece in pieces for t in ([piece] if isinstance(piece, int) else vocabulary.tokenize(piece))]

        def choose(sampler, context, row, constraint):
            return next(vars(sampler).setdefault("script", iter([*tokens, vocabulary.eos])))

        monkeypatch.setattr(Sampler, "choose", choose)
        monkeypatch.setattr("turnchain.engines.local.constraint._MOST_FORCED", 0)

    return play
