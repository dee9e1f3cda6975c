"""The attention kernel, the cache's types and the number of threads."""

import math

import pytest

from tests.conftest import need
from tests.support import tiny
from tests.support.samples import chat
from turnchain import Model
from turnchain.engines.local import cores
from turnchain.engines.local.native import llama
from turnchain.errors import SettingError

PLAIN, FLASH = "flash_attn=False type_k=bf16 type_v=f16", "flash_attn=True type_k=f16 type_v=f16"


def kernels(path, **settings):
    return Model(path, **settings).engine().identity()["runtime"].split(" ", 3)[3]


def test_the_default_follows_from_the_model_and_the_settings(gguf):
    is_x86 = b"AVX2 = 1" in llama.llama_print_system_info()
    need(is_x86 and not llama.llama_supports_gpu_offload(), "needs a build for an x86 CPU")
    assert kernels(gguf) == kernels(gguf, n_ctx=256, parallel=1) == PLAIN
    assert kernels(gguf, type_k="f16") == kernels(gguf, flash_attn=False) == PLAIN.replace("bf16", "f16")
    assert kernels(gguf, flash_attn=True) == kernels(gguf, n_ctx=2**20) == FLASH
    assert kernels(gguf, mmproj_path=tiny.projector()) == FLASH
    assert {kernels(tiny.model(name)) for name in ("gemma3", "lfm2", "mamba")} == {FLASH}
    assert kernels(gguf, type_v="q8_0") == "flash_attn=True type_k=f16 type_v=q8_0"


def test_elsewhere_it_is_flash_attention(gguf, monkeypatch):
    monkeypatch.setattr(llama, "llama_print_system_info", lambda: b"CPU : NEON = 1 |")
    assert "flash_attn=False" not in kernels(gguf)


@pytest.mark.parametrize("make", ["shallow"], indirect=True)
@pytest.mark.parametrize("types", [{"type_k": "q8_0"}, {"type_k": "q4_0", "type_v": "q4_0"}], ids=["keys", "both"])
def test_a_quantized_cache_is_smaller_and_the_same_warm_and_cold(make, ask, types, tmp_path):
    history, usual, small = chat(3, 20), make(cache_dir=tmp_path), make(cache_dir=tmp_path, **types)
    for model in (usual, small):
        assert model.generate(history[:-1]).receipt.cached_tokens == 0
    sizes = [model.engine()._scheduler._pool.context.state_size(0) for model in (usual, small)]
    assert sizes[1] < 0.85 * sizes[0]
    small.batch(["Hi", "Name a color."])
    logits, cached = ask(small, history + "Why?")
    assert logits == ask(make(**types), history + "Why?")[0] and cached > 100


@pytest.mark.parametrize(
    "bad", [{"type_k": "q3"}, {"type_v": 8}, {"type_v": "q8_0", "flash_attn": False}, {"exact": "no"}]
)
def test_settings_that_cannot_work_are_refused(gguf, bad):
    with pytest.raises(SettingError, match=next(iter(bad))):
        Model(gguf, **bad)


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ("3:memory:/a\n2:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("nonsense", {}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_a_containers_quota_is_found(tmp_path, membership, files, quota):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path / "membership", tmp_path) == quota


@pytest.mark.parametrize("quota", [0.5, 1.9])
def test_the_threads_stay_within_it_unless_they_are_given(monkeypatch, quota):
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    for given, threads in ((None, 1), (2, 2)):
        (model := Model(tiny.model(), n_threads=given)).generate("Hi", max_tokens=1)
        assert llama.llama_n_threads(model.engine()._scheduler._pool.context.handle) == threads
