"""The small model that the demo and the tests run on, converted from its makers' files."""

import json
from pathlib import Path
from typing import Any

from turnchain.errors import ModelLoadError, needs_extra

with needs_extra("local"):
    import gguf
    import numpy as np
    from filelock import FileLock
    from huggingface_hub import hf_hub_download
    from platformdirs import user_cache_path
    from safetensors import deserialize

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def starter_model() -> Path:
    """The starter GGUF in the user's cache, fetched and converted on first use."""
    target = user_cache_path("turnchain", ensure_exists=True) / "SmolLM2-135M-Instruct-Q8_0.gguf"
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            try:
                files = [Path(hf_hub_download(REPOSITORY, name)) for name in _FILES]
            except Exception as error:
                raise ModelLoadError(
                    f"Cannot fetch {REPOSITORY}: {error}. Check the network, or pass --model with a GGUF file."
                ) from error
            # The rename is the only step that makes the model visible, so an interrupt leaves no half file.
            unfinished = target.with_suffix(".part")
            _convert(files, unfinished)
            unfinished.replace(target)
    return target


def _convert(files: list[Path], target: Path) -> None:
    config, tokenizer, tokenizer_config = (json.loads(path.read_bytes()) for path in files[:3])
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name("SmolLM2-135M-Instruct")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if text in control else gguf.TokenType.NORMAL for text in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])

    _add_weights(writer, config, files[3])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file(progress=True)
    writer.close()


def _add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], source: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    tensors = dict(deserialize(source.read_bytes()))  # type: ignore[no-untyped-call]
    for name, tensor in sorted(tensors.items()):
        raw = np.frombuffer(tensor["data"], np.uint8)
        weights = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if heads := rotated_heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its two halves.
            weights = weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        renamed = str(names.get_name(name, try_suffixes=(".weight",)))
        if weights.ndim == 1:
            writer.add_tensor(renamed, weights)
        else:
            writer.add_tensor(renamed, gguf.quantize(weights, eight_bit), raw_dtype=eight_bit)
