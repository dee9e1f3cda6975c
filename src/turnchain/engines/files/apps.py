"""Models that Ollama or LM Studio has already downloaded. Neither app need be running."""

import json
import os
from pathlib import Path

from turnchain.engines.files.choosing import ModelFiles, gguf_files, in_folder, listed
from turnchain.errors import ModelLoadError

OLLAMA, LM_STUDIO = "ollama://", "lmstudio://"
# Where the installer for Linux keeps the service's models.
_OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_LAYER = "application/vnd.ollama.image."


def in_ollama(name: str) -> ModelFiles:
    """`name` is as `ollama list` shows it. Without a tag it is the latest, or else the only one."""
    manifests = _ollama_manifests()
    wanted = name.lower()
    matches = [known for known in manifests if known.lower() in (wanted, f"{wanted}:latest")]
    matches = matches or [known for known in manifests if known.lower().rpartition(":")[0] == wanted]
    if not matches:
        raise ModelLoadError(f"Ollama has no model {name!r}. Run `ollama pull` first. It has: {listed(manifests)}")
    if len(matches) > 1:
        raise ModelLoadError(f"Ollama has several models {name!r}. Choose one: {listed(matches)}")
    root, manifest = manifests[matches[0]]
    try:
        layers = {layer["mediaType"]: layer["digest"] for layer in json.loads(manifest.read_bytes())["layers"] or ()}
        blobs = {kind: root / "blobs" / digest.replace(":", "-") for kind, digest in layers.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelLoadError(f"Ollama's manifest {manifest} cannot be read: {error!r}.") from error
    model = blobs.get(f"{_OLLAMA_LAYER}model")
    if model is None or not model.is_file():
        raise ModelLoadError(f"Ollama has no GGUF file for {matches[0]}. It is a cloud model, or was not fully pulled.")
    return ModelFiles(model, matches[0], blobs.get(f"{_OLLAMA_LAYER}projector"))


def _ollama_manifests() -> dict[str, tuple[Path, Path]]:
    """Each model's name, with its store and its manifest, which lies at manifests/host/owner/model/tag."""
    chosen = os.environ.get("OLLAMA_MODELS")
    found = {}
    for root in [Path(chosen)] if chosen else [_OLLAMA_SERVICE, Path.home() / ".ollama" / "models"]:
        for manifest in root.glob("manifests/*/*/*/[!.]*") if os.access(root, os.R_OK | os.X_OK) else ():
            host, owner, model, tag = manifest.parts[-4:]
            # Ollama leaves its own host and its own library out of a name.
            prefix = f"{host}/{owner}/" if "ollama" not in host else "" if owner == "library" else f"{owner}/"
            found[f"{prefix}{model}:{tag}"] = root, manifest
    return found


def in_lm_studio(name: str) -> ModelFiles:
    """`name` is a model's folder, with or without its publisher and its ending -GGUF, and an optional :quantization."""
    root = Path.home() / ".lmstudio" / "models"
    if (root / name).is_file():
        return ModelFiles(root / name, Path(name).name)
    folders = {"/".join(file.split("/")[:2]) for file in gguf_files(root) if file.count("/") >= 2}
    wanted, _, quantization = name.lower().partition(":")
    wanted = wanted.removesuffix("-gguf")
    matches = [folder for folder in folders if f"/{folder.lower().removesuffix('-gguf')}".endswith(f"/{wanted}")]
    if not matches:
        raise ModelLoadError(f"LM Studio has no GGUF model {name!r} in {root}. It has: {listed(folders)}")
    if len(matches) > 1:
        raise ModelLoadError(f"LM Studio has several models {name!r}. Choose one: {listed(matches)}")
    return in_folder(root / matches[0], quantization)
