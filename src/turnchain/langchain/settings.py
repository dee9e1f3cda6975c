"""ChatLlamaCpp's constructor: langchain-community's arguments and ours, turned into a Model."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from turnchain.engines.progress import Reporting
from turnchain.engines.settings import CacheType
from turnchain.errors import SettingError
from turnchain.model.model import Model
from turnchain.model.options import logprobs_option, merged
from turnchain.model.secret import Secret, revealed

# langchain-community's arguments that are accepted at the value which describes what turnchain does anyway.
_FIXED = {"f16_kv": True, "logits_all": False, "vocab_only": False, "echo": False, "n_parts": -1}
_FIXED |= dict.fromkeys(("lora_base", "suffix"))  # type: ignore[arg-type]
_SERVER_ONLY = ("api_key", "timeout", "max_retries")


class ChatSettings(BaseModel):
    """A field left at None takes the default that docs/model.md gives."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    model_path: str | Path | None = None
    """A GGUF file, its folder, hf://owner/repository:Q4_K_M, ollama://name or lmstudio://name."""
    base_url: str | None = None
    """A llama-server, instead of a file."""
    model: str | None = None
    """Which model a llama-server in router mode is to use."""
    api_key: Secret | None = Field(default=None, exclude=True, repr=False)
    timeout: float | None = None
    max_retries: int | None = None
    steer_slots: bool | None = None
    """False leaves the choice of a slot to llama-server."""

    n_ctx: int | None = None
    overflow: Literal["error", "trim"] | None = None
    chat_template: str | None = Field(default=None, repr=False)
    template_options: dict[str, Any] | None = None
    """Variables for the chat template, such as enable_thinking."""
    mmproj_path: str | Path | None = None
    lora_path: str | Path | None = None
    n_threads: int | None = None
    n_gpu_layers: int | None = None
    use_mmap: bool | None = None
    use_mlock: bool | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    parallel: int | None = None
    cache_dir: str | Path | None = None
    prepare: bool | None = None
    exact: bool | None = None
    """False is faster, and its replies may not replay."""
    type_k: CacheType | None = None
    type_v: CacheType | None = None
    progress: Reporting = Field(default=None, exclude=True, repr=False)
    """A function that is told of downloads, loading and long prompts. By default a bar, which False turns off."""
    n_batch: int | None = None
    """Has no effect: prompts are read in fixed chunks, which is what makes replies repeatable."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    last_n_tokens_size: int | None = None
    seed: int | None = None
    stop: list[str] | None = None
    logprobs: bool | int | None = None
    """True, or how many of the likeliest tokens to report beside each one that is written."""
    top_logprobs: int | None = None
    """That number, as OpenAI's models take it."""
    grammar: Any = None
    """GBNF text, or llama-cpp-python's LlamaGrammar."""
    grammar_path: str | Path | None = None

    model_kwargs: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Any other keyword of turnchain.Model."""

    @staticmethod
    def without_fixed(values: dict[str, Any]) -> dict[str, Any]:
        for name in _FIXED.keys() & values.keys():
            if values[name] != _FIXED[name]:
                raise SettingError(f"{name}={values[name]!r} is not supported. Remove it.")
        if "api_key" in (values.get("model_kwargs") or {}):
            raise SettingError("Give api_key directly: model_kwargs appears in traces.")
        return {name: value for name, value in values.items() if name not in _FIXED}

    def make_model(self) -> Model:
        given = {name: getattr(self, name) for name in ChatSettings.model_fields}
        # `verbose` is a field of LangChain's own.
        given["verbose"] = getattr(self, "verbose", False) or None
        given |= {
            "api_key": revealed(self.api_key),
            "repeat_last_n": given.pop("last_n_tokens_size"),
            "grammar": getattr(self.grammar, "_grammar", self.grammar),
        }
        given["logprobs"] = logprobs_option(self.logprobs, given.pop("top_logprobs"))
        if path := given.pop("grammar_path"):
            if self.grammar is not None:
                raise SettingError("Give grammar or grammar_path, not both.")
            given["grammar"] = Path(os.fspath(path)).read_text(encoding="utf-8-sig")
        # llama-cpp-python writes "choose for me" as -1, and as 0 for a window.
        given |= {name: None for name in ("seed", "max_tokens") if given[name] == -1} | {"n_ctx": self.n_ctx or None}
        # LangChain's helpers hand connection settings to every model, whether or not it connects.
        for name in ("n_batch", *(() if self.base_url else _SERVER_ONLY)):
            del given[name]
        extra = given.pop("model_kwargs")
        return Model(**merged(given, extra))
