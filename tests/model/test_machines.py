"""Memory, GPUs, exit and progress. A GPU's free memory is the one thing here that is stood in for."""

import os
import pty
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress

import pytest

from tests.support import tiny
from tests.support.samples import png, python, words
from turnchain import GpuWarning, Model
from turnchain.engines.local import memory
from turnchain.engines.local.memory import ALL_LAYERS, MARGIN, Sizes
from turnchain.engines.settings import GIB, LocalSettings
from turnchain.langchain import ChatLlamaCpp
from turnchain.llamaindex import LlamaCPP


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "mamba"])
def test_the_estimate_of_a_cache_is_what_llama_cpp_saves_for_a_token(architecture):
    def state_size(length):
        with Model(tiny.model(architecture), prepare=False) as model:
            tokens = model.generate(words(length), max_tokens=1).receipt.input_tokens
            return tokens, model.engine()._scheduler._pool.context.state_size(0)

    (few, small), (many, large) = state_size(10), state_size(200)
    # A state also holds each cell's position.
    assert Sizes(tiny.model(architecture)).needs.cache_per_token == pytest.approx(
        (large - small) / (many - few), abs=24
    )


@pytest.mark.parametrize(
    ("free", "given", "fitted"),
    [
        ([12], {}, (8192, ALL_LAYERS)),
        ([4, 4], {}, (8192, ALL_LAYERS)),
        ([5.75], {}, (6144, ALL_LAYERS)),
        ([4], {}, (4096, 22)),
        ([4, 4], {"split_mode": "none"}, (4096, 22)),
        ([0.5], {}, (4096, 0)),
        ([4], {"n_ctx": 8192}, (8192, 19)),
        ([4], {"n_gpu_layers": 30}, (4096, 30)),
        ([4], {"n_gpu_layers": 0}, (8192, 0)),
    ],
)
def test_the_window_shrinks_first_and_then_layers_leave_the_gpu(free, given, fitted):
    sizes = Sizes(tiny.model())
    sizes.needs = memory.Needs(weights=4 * GIB, cache_per_token=2**17, layers=32)
    sizes.free_on_gpus, sizes.main_memory = [int(size * GIB) for size in free], 16 * GIB
    assert sizes.fitted(LocalSettings(model_path="", **given), 131072, 0) == fitted


def test_a_fitted_model_answers_and_a_second_one_shares_its_weights(starter, tmp_path, monkeypatch, caplog):
    shutil.copy(starter, path := tmp_path / "model.gguf")
    readings = iter([[MARGIN + path.stat().st_size], [0]])
    monkeypatch.setattr(memory, "free_on_gpus", lambda: next(readings))
    first, second = Model(path, max_tokens=1), Model(path, max_tokens=1)
    assert first.generate("Hi").text and second.generate("Hi").text
    assert first.context_limit == 4096 and first.engine()._weights is second.engine()._weights
    assert "Only 18 of 31 layers" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
@pytest.mark.parametrize(
    ("spare", "settings"), [(2**26, "use_mmap=True"), (2**26, "use_mmap=False"), (2**30, "n_ctx=10**6")]
)
def test_running_out_of_memory_says_so(starter, spare, settings):
    code = f"""
        import resource, sys, psutil, turnchain
        model = turnchain.Model(sys.argv[1], {settings})
        model.count("Hi")
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + {spare}, -1))
        try: model.generate("Hi", max_tokens=1)
        except turnchain.errors.EngineError as error: print(error)
    """
    printed = python(code, starter)
    assert printed.startswith("Out of memory") and "download it again" not in printed


def test_weights_and_contexts_are_freed_at_exit_in_order(gguf):
    code = """
        import sys, turnchain
        from turnchain.engines.local.native import llama
        from llama_cpp import mtmd_cpp
        for module, name in ((llama, "llama_free"), (llama, "llama_model_free"), (mtmd_cpp, "mtmd_free")):
            setattr(module, name, lambda handle, name=name, free=getattr(module, name): print(name) or free(handle))
        model = turnchain.Model(sys.argv[1], mmproj_path=sys.argv[2])
        model.generate("Hi", images=[bytes.fromhex(sys.argv[3])], max_tokens=1)
        print("end")
    """
    printed = python(code, gguf, tiny.projector(), png("red").hex())
    assert printed.partition("end")[2].split() == ["llama_free", "mtmd_free", "llama_model_free"]


def test_asking_for_a_gpu_that_is_not_there_warns_once():
    if memory.free_on_gpus():
        pytest.skip("this build has a GPU")
    memory._warn_of_no_gpu.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for layers in (None, 0):
            Model(tiny.model(), n_gpu_layers=layers).count("Hi")
        assert not caught
        for layers in (-1, 20):
            Model(tiny.model(), n_gpu_layers=layers).count("Hi")
    assert [(one.category, "CMAKE_ARGS" in str(one.message)) for one in caught] == [(GpuWarning, True)]


class Watcher:
    def __init__(self):
        self.seen = []

    def note(self, progress):
        self.seen.append(progress)


@pytest.mark.parametrize(
    "opened",
    [
        Model,
        lambda path, **more: ChatLlamaCpp(model_path=path, **more),
        lambda path, **more: LlamaCPP(model_path=path, **more),
    ],
    ids=["core", "langchain", "llamaindex"],
)
def test_a_function_is_told_of_loading_and_of_a_long_prompt(opened, tmp_path):
    shutil.copy(tiny.model(), path := tmp_path / "model.gguf")
    llm = opened(path, progress=(watcher := Watcher()).note)
    model = getattr(llm, "core", llm)
    receipt = model.generate(words(900), max_tokens=1).receipt
    assert model is getattr(llm, "core", llm)
    for stage, total in (("load", path.stat().st_size), ("read", receipt.input_tokens)):
        done = [one.done for one in watcher.seen if one.stage == stage and one.total == total]
        assert len(done) > 2 and done == sorted(done) and done[-1] == total
    watcher.seen.clear()
    model.generate("Hi", max_tokens=1)
    assert not watcher.seen


def test_a_progress_function_that_fails_costs_no_reply(caplog):
    assert Model(tiny.model(), progress=lambda _: 1 / 0).generate(words(900), max_tokens=1).receipt.output_tokens == 1
    assert "progress function failed" in caplog.text


def test_a_terminal_gets_a_bar_and_a_pipe_gets_nothing_unless_verbose():
    code = (
        "import sys, turnchain; turnchain.engines.progress._BAR_DELAY_SECONDS = 0;"
        "turnchain.Model(sys.argv[1], verbose=len(sys.argv) > 2).generate('word ' * 900, max_tokens=1)"
    )
    command, (ours, theirs), shown = [sys.executable, "-c", code, tiny.model()], pty.openpty(), b""
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "20"}):
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    assert b"Loading tiny" in shown and b"Reading the prompt" in shown
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    log = subprocess.run([*command, "verbose"], capture_output=True, check=True).stderr
    assert b"llama_model_loader" in log and b"0 of them cached; 1 written" in log


def test_both_frameworks_pass_on_verbose_and_read_a_window_of_0_as_the_models_own(monkeypatch):
    monkeypatch.setattr("turnchain.model.model.show_log", lambda: None)
    for llm in (
        ChatLlamaCpp(model_path=tiny.model(), n_ctx=0, verbose=True),
        LlamaCPP(model_path=tiny.model(), context_window=0, verbose=True),
    ):
        assert llm.core.settings.verbose and llm.core.context_limit == 2048
