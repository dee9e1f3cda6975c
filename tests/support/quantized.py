"""Models in other quantizations, each of which has kernels of its own."""

import os
from pathlib import Path

from filelock import FileLock

from tests.support import upstream
from turnchain.engines.local.native import llama

SHALLOW = [f"shallow {kind}" for kind in ("Q4_0", "IQ4_NL", "Q4_K_M", "F16")]


def copy_of(source, kind):
    path = upstream.CACHE / f"{Path(source).stem}-as-{kind}-{upstream.VERSION}.gguf"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(source, path, kind)
    return path


def write(source, target, kind):
    params, draft = llama.llama_model_quantize_default_params(), target.with_suffix(".part")
    params.ftype, params.allow_requantize = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
    assert llama.llama_model_quantize(os.fsencode(source), os.fsencode(draft), params) == 0
    draft.rename(target)
