import hashlib

import pytest

from tests.support import quantized, tiny
from turnchain import Model
from turnchain.engines.local.sampler import Sampler
from turnchain.engines.server.client import Client


@pytest.fixture(params=["shallow", "mamba", "lfm2", "gemma3"])
def make(request, starter):
    """Makes models of one architecture. A test may ask for a quantization too, as in "shallow Q4_0"."""
    name, _, kind = request.param.partition(" ")
    path = starter if name == "starter" else tiny.shallow() if name == "shallow" else tiny.model(name)
    path = quantized.copy_of(path, kind) if kind else path
    return lambda **settings: Model(path, **{"n_ctx": 1024, "max_tokens": 6, "seed": 1, "prepare": False, **settings})


@pytest.fixture
def ask(monkeypatch):
    """Gives a reply's receipt and a hash of every logit behind it, which is far stricter than equal text."""
    choose, seen = Sampler.choose, []
    monkeypatch.setattr(
        Sampler, "choose", lambda s, c, row, no: seen.append(c.logits(row).tobytes()) or choose(s, c, row, no)
    )

    def generate(model, messages, **options):
        seen.clear()
        receipt = model.generate(messages, **options).receipt
        assert receipt.replayable
        return hashlib.sha256(b"".join(seen)).hexdigest(), receipt.cached_tokens

    return generate


@pytest.fixture
def calls(monkeypatch):
    """The path, body and conversation header of each request to a server."""
    seen, send = [], Client._send
    monkeypatch.setattr(Client, "_send", lambda c, *request, **o: seen.append(request) or send(c, *request, **o))
    return seen
