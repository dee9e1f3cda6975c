import json

import pytest

from turnchain import History


@pytest.fixture
def load(tmp_path):
    def write_and_load(data, **options):
        (path := tmp_path / "chat.json").write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return History.load(path, **options)

    return write_and_load
