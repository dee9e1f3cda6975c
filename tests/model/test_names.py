"""Models by the names that people have for them."""

import json
import os
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.hub import hub
from tests.support.samples import png, python
from turnchain import Model
from turnchain.engines.files.choosing import choose_model, choose_projector
from turnchain.errors import ModelLoadError

USUAL = ("Q4_K_M", "Q8_0")
FILES = [
    "README.md",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q8_0.gguf",
    "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf",
    "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf",
    "imatrix-Q5_K_M.gguf",
    "mmproj-m-F16.gguf",
    "mmproj-m-Q8_0.gguf",
    "other/mmproj-Q4_0.gguf",
]


@pytest.mark.parametrize(
    ("quantization", "model", "projector"),
    [
        ("", "Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", "mmproj-m-Q8_0.gguf"),
        ("q8_0", "m-Q8_0.gguf", "mmproj-m-Q8_0.gguf"),
        ("F16", "m-F16.gguf", "mmproj-m-F16.gguf"),
    ],
)
def test_a_quantization_picks_its_file_and_the_nearest_projector(quantization, model, projector):
    assert choose_model(FILES, "repo", quantization, USUAL) == model
    assert choose_projector(FILES, model) == projector


def test_a_name_that_picks_no_one_file_lists_the_choices():
    for files, quantization, message in [
        (FILES, "Q5_K_M", r"no Q5_K_M model.*m-BF16\.gguf, m-F16\.gguf"),
        (["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], "", r"several.*a-Q4_K_M\.gguf, b-Q4_K_M\.gguf"),
        (["model.safetensors"], "", "no GGUF model"),
    ]:
        with pytest.raises(ModelLoadError, match=message):
            choose_model(files, "repo", quantization, USUAL)


def test_names_on_the_hub_download_once_and_then_work_offline(tmp_path):
    small, other = tiny.model(), tiny.model("gemma3")
    repositories = {
        "owner/repo@main": {"m-Q4_K_M.gguf": small, "m-Q8_0.gguf": other, "mmproj-F16.gguf": tiny.projector(128)},
        "owner/repo@refs/pr/3": {"sub/f.gguf": tiny.model("mamba")},
    }
    code = """
        import sys, turnchain
        for name in sys.argv[1:]:
            seen = []
            try:
                model = turnchain.Model(name, progress=seen.append)
                receipt = model.generate("Hi", max_tokens=1).receipt
                fetched = [one.name for one in seen if one.stage == "download" and one.done == one.total]
                print(receipt.model["name"], model.facts.vision, *fetched)
            except turnchain.errors.ModelLoadError as error:
                print(str(error).splitlines()[0])
    """
    names = [f"hf://owner/repo{end}" for end in ("", ":q8_0", "@refs/pr/3/sub/f.gguf", "/m-Q8_0.gguf", ":Q2_K")]
    with hub(repositories) as address:
        environment = {**os.environ, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": address}
        online = python(code, *names, "hf://owner/absent", "hf://owner", env=environment).splitlines()
    assert online[:5] == [
        "m-Q4_K_M.gguf True m-Q4_K_M.gguf mmproj-F16.gguf",
        "m-Q8_0.gguf True m-Q8_0.gguf",
        "f.gguf False f.gguf",
        "m-Q8_0.gguf False",
        "hf://owner/repo:Q2_K holds no Q2_K model. It has: m-Q4_K_M.gguf, m-Q8_0.gguf",
    ]
    assert online[5].startswith("Cannot fetch hf://owner/absent") and "Write hf://owner/repository" in online[6]
    offline = python(code, *names[:3], env=environment | {"HF_HUB_OFFLINE": "1"}).splitlines()
    assert offline == ["m-Q4_K_M.gguf True", "m-Q8_0.gguf True", "f.gguf False"]


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def answers_as(name, **options):
    with Model(name) as model:
        return model.generate("Hi", max_tokens=1, **options).receipt.model["name"]


def test_a_folder_gives_its_one_model_with_its_projector(tmp_path):
    link(tmp_path / "m-Q8_0.gguf", tiny.model())
    link(tmp_path / "mmproj-F16.gguf", tiny.projector(128))
    (tmp_path / "._m-Q8_0.gguf").write_bytes(b"\0")
    assert answers_as(tmp_path, images=[png("red")]) == "m-Q8_0.gguf"
    link(tmp_path / "other-Q4_K_M.gguf", tiny.model())
    with pytest.raises(ModelLoadError, match=r"m-Q8_0\.gguf, other-Q4_K_M\.gguf"):
        Model(tmp_path)
    assert answers_as(f"{tmp_path}:Q4_K_M") == "other-Q4_K_M.gguf"


def test_ollamas_models_go_by_the_names_that_it_lists(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    link(tmp_path / "blobs" / "sha256-model", tiny.model())
    link(tmp_path / "blobs" / "sha256-projector", tiny.projector(128))
    for place, kinds in {
        "registry.ollama.ai/library/tiny/latest": ["model", "projector"],
        "registry.ollama.ai/library/tiny/1b": ["model"],
        "registry.ollama.ai/ana/own/1b": ["model"],
        "registry.ollama.ai/library/sized/1b": ["model"],
        "registry.ollama.ai/library/sized/3b": ["model"],
        "registry.ollama.ai/library/far/cloud": [],
        "hf.co/owner/repo/Q4_K_M": ["model"],
    }.items():
        (manifest := tmp_path / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"} for kind in kinds]
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    assert answers_as("ollama://tiny", images=[png("red")]) == "tiny:latest"
    assert answers_as("ollama://ana/own") == "ana/own:1b"
    assert answers_as("ollama://hf.co/owner/repo:q4_k_m") == "hf.co/owner/repo:Q4_K_M"
    for name, message in {"sized": "sized:1b, sized:3b", "absent": "It has: ana/own:1b", "far": "cloud"}.items():
        with pytest.raises(ModelLoadError, match=message):
            Model(f"ollama://{name}")


def test_lm_studios_models_go_by_their_folders(tmp_path, monkeypatch):
    for place in ("ana/Tiny-GGUF/t-Q8_0.gguf", "ana/Twin-GGUF/a-Q8_0.gguf", "bo/Twin-GGUF/b-Q8_0.gguf"):
        link(tmp_path / ".lmstudio" / "models" / place, tiny.model())
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    assert answers_as("lmstudio://tiny") == "t-Q8_0.gguf"
    assert answers_as("lmstudio://bo/Twin-GGUF:Q8_0") == "b-Q8_0.gguf"
    with pytest.raises(ModelLoadError, match="ana/Twin-GGUF, bo/Twin-GGUF"):
        Model("lmstudio://twin")
