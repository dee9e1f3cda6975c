"""Reads the images that a caller passes on purpose."""

import io
import os
from pathlib import Path
from typing import Any, Protocol

from turnchain.errors import ImageError, LimitError
from turnchain.messages.message import MAX_IMAGE_BYTES, MAX_IMAGES


class PillowImage(Protocol):
    def save(self, fp: Any, format: str | None = None) -> None: ...


type Image = bytes | str | os.PathLike[str] | PillowImage
"""An encoded image, its path, or a Pillow image."""


def read_images(images: Any) -> tuple[bytes, ...]:
    """Each image's encoded bytes, from bytes, a path or a Pillow image."""
    images = list(images) if isinstance(images, list | tuple) else [images]
    if len(images) > MAX_IMAGES:
        raise LimitError(f"A message may have at most {MAX_IMAGES} images.")
    return tuple(map(_read, images))


def _read(image: Any) -> bytes:
    if isinstance(image, str | os.PathLike):
        try:
            with Path(image).open("rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise ImageError(f"Cannot read the image file {str(image)[:200]!r}. URLs are never opened.") from error
    elif hasattr(image, "save"):
        image.save(encoded := io.BytesIO(), "PNG")
        image = encoded.getvalue()
    if not isinstance(image, bytes):
        raise ImageError(f"An image is bytes, a path or a Pillow image, not {type(image).__name__}.")
    return image
