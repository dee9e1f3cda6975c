"""Trained models, fetched from their makers and converted with llama.cpp's own script into a cache."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from huggingface_hub import snapshot_download

from tests.support import quantized, upstream


@dataclass(frozen=True)
class Source:
    repository: str
    quantization: str = "Q8_0"
    has_projector: bool = False


SOURCES = {
    "granite": Source("ibm-granite/granite-4.0-350m"),
    "smolvlm": Source("HuggingFaceTB/SmolVLM-256M-Instruct", has_projector=True),
    "minilm": Source("sentence-transformers/all-MiniLM-L6-v2", "F16"),
    "smollm3": Source("HuggingFaceTB/SmolLM3-3B"),
    "smollm2": Source("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M"),
}
BY_DEFAULT = ("granite", "smolvlm", "minilm")
# The converter has an environment of its own, so that nothing else needs torch.
_CONVERTER_NEEDS = ["torch==2.16.0", "transformers>=5,<6", "sentencepiece", "protobuf", "pillow"]
_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
_EMBED = """
import json, sys, transformers
model, tokenizer = (kind.from_pretrained(sys.argv[1]) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
states = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in json.load(sys.stdin))
print(json.dumps([state.mean(0).tolist() for state in states]))
"""


def path(name):
    source = SOURCES[name]
    return upstream.CACHE / f"{source.repository.partition('/')[2]}-{source.quantization}.gguf"


def projector_path(name):
    return path(name).with_name(f"mmproj-{path(name).name}")


def fetch(name):
    """The model's GGUF, converted on first use."""
    source, target = SOURCES[name], path(name)
    with FileLock(upstream.CACHE / "convert.lock"), tempfile.TemporaryDirectory(dir=upstream.CACHE) as scratch:
        if target.exists():
            return target
        print(f"Fetching and converting {source.repository}.", flush=True)
        folder = snapshot_download(source.repository, allow_patterns=_FILES, ignore_patterns=["onnx/*"])
        if source.has_projector:
            _convert(folder, Path(scratch, "mmproj.gguf"), "f16", "--mmproj").replace(projector_path(name))
        # The script writes these two by itself. Other quantizations are made from F16.
        if source.quantization in ("Q8_0", "F16"):
            _convert(folder, Path(scratch, "model.gguf"), source.quantization.lower()).replace(target)
        else:
            quantized.write(_convert(folder, Path(scratch, "model.gguf"), "f16"), target, source.quantization)
    return target


def original_vectors(name, texts):
    """What the maker's own weights give through transformers, with the mean pooling that its card describes."""
    folder = snapshot_download(SOURCES[name].repository, allow_patterns=_FILES, ignore_patterns=["onnx/*"])
    command = [_converter_python(), "-c", _EMBED, folder]
    return json.loads(
        subprocess.run(command, input=json.dumps(texts), capture_output=True, text=True, check=True).stdout
    )


def _convert(folder, target, precision, *options):
    script = upstream.source() / "convert_hf_to_gguf.py"
    command = [_converter_python(), script, folder, "--outfile", target, "--outtype", precision, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The conversion failed:\n{done.stderr[-3000:]}")
    return target


def _converter_python():
    environment = upstream.CACHE / "converter"
    python = environment / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (installed := environment / "installed").exists():
        venv.create(environment, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *_CONVERTER_NEEDS], check=True)
        installed.touch()
    return python


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SOURCES.keys():
        sys.exit(f"No model is named {', '.join(unknown)}. Choose from {', '.join(SOURCES)}.")
    for wanted in sys.argv[1:] or BY_DEFAULT:
        print(fetch(wanted))
