"""Tiny GGUFs, which put any vocabulary or architecture through the real engine at little cost."""

import hashlib
from copy import copy
from functools import cache
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
from filelock import FileLock

from tests.support import upstream
from turnchain.cli.starter import starter_model

WIDTH, HEADS = 128, 2
_SQUARE, _VECTOR, _HEAD = (WIDTH, WIDTH), (WIDTH,), (WIDTH // HEADS,)
_ATTENTION = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], _SQUARE)
_HEAD_NORMS = {"attn_q_norm": _HEAD, "attn_k_norm": _HEAD}
_FEED = dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], _SQUARE) | {"attn_norm": _VECTOR, "ffn_norm": _VECTOR}
_CONVOLUTION = {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH), "shortconv.out_proj": _SQUARE}
_MAMBA = {
    "attn_norm": _VECTOR,
    "ssm_in": (4 * WIDTH, WIDTH),
    "ssm_conv1d": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x": (8 + 32, 2 * WIDTH),
    "ssm_dt": (2 * WIDTH, 8),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 16),
    "ssm_d": (2 * WIDTH,),
    "ssm_out": (WIDTH, 2 * WIDTH),
}
_GEMMA = _ATTENTION | _HEAD_NORMS | _FEED | {"post_attention_norm": _VECTOR, "post_ffw_norm": _VECTOR}
_PHI = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": _SQUARE, "ffn_up": (2 * WIDTH, WIDTH), "ffn_down": _SQUARE}
_PHI |= {"attn_norm": _VECTOR, "ffn_norm": _VECTOR}
_LAYERS = {
    "llama": [_ATTENTION | _FEED] * 2,
    "mamba": [_MAMBA] * 2,
    "lfm2": [_CONVOLUTION | _FEED, _ATTENTION | _HEAD_NORMS | _FEED],
    "gemma3": [_GEMMA] * 6,
    "phi3": [_PHI] * 2,
}
_KEYS = {
    "mamba": {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 8},
    "lfm2": {"shortconv.l_cache": 3},
    "phi3": {"rope.scaling.original_context_length": 1024, "attention.sliding_window": 0},
    "gemma3": {"attention.sliding_window": 48},
}


def _cached(name, architecture, fill):
    edition = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = upstream.CACHE / f"tiny-{name}-{edition}.gguf"
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return path
        writer = gguf.GGUFWriter(draft := path.with_suffix(".part"), architecture)
        fill(writer, np.random.default_rng(0))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        draft.rename(path)
    return path


def _add_tensors(writer, random, shapes):
    for name, shape in shapes.items():
        values = random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
        values = -abs(values) if name.endswith("ssm_a") else values + ("norm" in name or ".ln" in name)
        writer.add_tensor(name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight", values)


@cache
def _tokenizer_fields(path):
    # The reader slices its file for each token, which is several times slower on a memory map.
    with patch("numpy.memmap", lambda path, mode: np.fromfile(path, np.uint8)):
        fields = gguf.GGUFReader(path).fields
    return {name: (field.contents(), field.types) for name, field in fields.items() if name.startswith("tokenizer.")}


def model(architecture="llama", vocabulary=None, *, added=(), tool_template=None, **sampling):
    """`vocabulary` names one of llama.cpp's (by default it is the starter's); `added` become user-defined tokens."""

    def fill(writer, random):
        fields = _tokenizer_fields(upstream.vocabulary(vocabulary) if vocabulary else starter_model())
        values = {name: copy(value) for name, (value, _) in fields.items()}
        values["tokenizer.ggml.tokens"] += added
        values["tokenizer.ggml.token_type"] += [int(gguf.TokenType.USER_DEFINED)] * len(added)
        for name, (_, types) in fields.items():
            writer.add_key_value(name, values[name], *types)
        if tool_template:
            writer.add_string("tokenizer.chat_template.tool_use", upstream.template(tool_template))
        layers = _LAYERS[architecture]
        writer.add_context_length(2048)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(WIDTH)
        writer.add_block_count(len(layers))
        writer.add_head_count(HEADS * (architecture != "mamba"))
        writer.add_head_count_kv([HEADS * ("attn_output" in layer) for layer in layers])
        writer.add_layer_norm_rms_eps(1e-5)
        for key, value in _KEYS.get(architecture, {}).items():
            writer.add_uint32(f"{architecture}.{key}", value)
        for key, value in sampling.items():
            writer.add_float32(f"general.sampling.{key}", value)
        table = (len(values["tokenizer.ggml.tokens"]), WIDTH)
        shapes = {"token_embd": table, "output": table}
        shapes["token_embd_norm" if architecture == "lfm2" else "output_norm"] = _VECTOR
        shapes |= {f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()}
        _add_tensors(writer, random, shapes)
        if architecture == "phi3":
            for length, factor in (("short", 1), ("long", 8)):
                writer.add_tensor(f"rope_factors_{length}.weight", np.full(WIDTH // HEADS // 2, factor, np.float32))

    extras = hashlib.sha256(repr((added, tool_template, sampling)).encode()).hexdigest()[:6]
    return _cached(f"{architecture}-{vocabulary or 'starter'}-{extras}", architecture, fill)


def shallow():
    """Three of the starter's 30 layers: its vocabulary, shapes and kernels, and nonsense that depends on the prompt."""
    kept = ["2", "28", "29"]

    def fill(writer, _):
        starter = gguf.GGUFReader(starter_model())
        writer.add_block_count(len(kept))
        for name, field in starter.fields.items():
            if not name.startswith("GGUF.") and name not in ("general.architecture", "llama.block_count"):
                writer.add_key_value(name, field.contents(), *field.types)
        for tensor in starter.tensors:
            kind, layer, *rest = tensor.name.split(".")
            if kind != "blk" or layer in kept:
                name = ".".join([kind, str(kept.index(layer)), *rest]) if kind == "blk" else tensor.name
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)

    return _cached("shallow", "llama", fill)


def projector(width=576):
    """A Gemma 3 style projector that turns any image into 16 tokens, by default for the starter model."""

    def fill(writer, random):
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type("gemma3")
        writer.add_vision_use_gelu(True)
        writer.add_vision_projection_dim(width)
        writer.add_vision_image_size(64)
        writer.add_vision_patch_size(4)
        writer.add_vision_embedding_length(32)
        writer.add_vision_feed_forward_length(64)
        writer.add_vision_block_count(1)
        writer.add_vision_head_count(1)
        writer.add_vision_attention_layernorm_eps(1e-6)
        writer.add_vision_image_mean([0.5] * 3)
        writer.add_vision_image_std([0.5] * 3)
        block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (32, 32))
        block |= {"ln1": (32,), "ln2": (32,), "ffn_up": (64, 32), "ffn_down": (32, 64)}
        shapes = {"v.patch_embd": (32, 3, 4, 4), "v.position_embd": (256, 32), "mm.soft_emb_norm": (32,)}
        shapes |= {"mm.input_projection": (32, width)} | {f"v.blk.0.{name}": shape for name, shape in block.items()}
        _add_tensors(writer, random, shapes)

    return _cached(f"projector-{width}", "clip", fill)


def lora():
    """An adapter for the starter model."""

    def fill(writer, random):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 64)
        for half, shape in (("a", (8, 576)), ("b", (576, 8))):
            writer.add_tensor(f"blk.0.attn_output.weight.lora_{half}", random.normal(0, 1, shape).astype(np.float32))

    return _cached("lora", "llama", fill)
