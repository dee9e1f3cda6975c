"""Images, through a projector file and llama.cpp's mtmd library."""

import ctypes
import io
import os
import threading
from array import array
from functools import lru_cache
from pathlib import Path
from typing import Any

from llama_cpp import mtmd_cpp
from PIL import Image, ImageOps

from turnchain.engines.local.chunks import Picture
from turnchain.engines.local.context import Context, Interrupted
from turnchain.engines.local.native import free_with, last_error, on_log
from turnchain.engines.local.weights import Weights
from turnchain.errors import EngineError, ImageError, LimitError, ModelLoadError
from turnchain.messages.canonical import digest

mtmd: Any = mtmd_cpp
MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class Projector:
    def __init__(self, path: Path, weights: Weights, threads: int, use_gpu: bool) -> None:
        mtmd.mtmd_helper_log_set(on_log, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.use_gpu, params.print_timings, params.warmup = threads, use_gpu, False, False
        self._weights, self._lock = weights, threading.Lock()
        self.handle = mtmd.mtmd_init_from_file(os.fsencode(path), weights.handle, params)
        if not self.handle:
            raise ModelLoadError(f"{path} is not a projector for this model ({last_error()}).")
        free_with(self, mtmd.mtmd_free, self.handle)
        if not mtmd.mtmd_support_vision(self.handle):
            raise ModelLoadError(f"{path} is a projector for sound, not for images.")
        # Trimming counts the same images many times.
        self.parts = lru_cache(64)(self._parts)

    def _parts(self, data: bytes) -> list[array[int] | Picture]:
        """The image's tiles, with the tokens that the model wants around them."""
        image = _decode(data)
        pixels = image.tobytes()
        bitmap = mtmd.mtmd_bitmap_init(*image.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        marker, owner = mtmd.mtmd_default_marker(), _Chunks()
        try:
            text = mtmd.mtmd_input_text(marker, len(marker), False, True)
            if mtmd.mtmd_tokenize(self.handle, owner.handle, text, (ctypes.c_void_p * 1)(bitmap), 1):
                raise ImageError(f"The projector cannot take this image ({last_error()}).")
        finally:
            mtmd.mtmd_bitmap_free(bitmap)
        return [self._part(owner, index, digest(data)) for index in range(mtmd.mtmd_input_chunks_size(owner.handle))]

    def _part(self, owner: _Chunks, index: int, sha256: str) -> array[int] | Picture:
        chunk = mtmd.mtmd_input_chunks_get(owner.handle, index)
        if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
            tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, count := ctypes.c_size_t())
            return array("i", tokens[: count.value] if count.value else [])

        def evaluate(context: Context, sequence: int, position: int) -> None:
            chunk = mtmd.mtmd_input_chunks_get(owner.handle, index)
            with self._lock:
                code = mtmd.mtmd_helper_eval_chunk_single(
                    self.handle, context.handle, chunk, position, sequence, context.batch_size, False, ctypes.c_int32()
                )
            if code:
                raise Interrupted if code == 2 else EngineError(f"An image could not be evaluated ({last_error()}).")

        return Picture(
            sha256, mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk), evaluate
        )


class _Chunks:
    def __init__(self) -> None:
        self.handle = mtmd.mtmd_input_chunks_init()
        free_with(self, mtmd.mtmd_input_chunks_free, self.handle, at_exit=False)


def _decode(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # Transparent areas become white: their stored colour is usually black, which hides dark text.
        upright = ImageOps.exif_transpose(image).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    except Image.DecompressionBombError:
        raise LimitError(f"An image may have at most {MAX_PIXELS:,} pixels.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ImageError(f"An image is damaged, or is not one of {', '.join(_FORMATS)}.") from error
