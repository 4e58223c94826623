"""Turns pictures as people have them into upright RGB. No pixel is decoded before the checks."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from jaxserve.errors import RequestError

MAX_PIXELS, MAX_TOTAL_PIXELS = 2**26, 2**27
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(Exception):
    """What is wrong with one image, in words that follow "image 2". It quotes no data."""


@contextmanager
def blaming_image(field: str, index: int) -> Iterator[None]:
    try:
        yield
    except BadImageError as error:
        raise RequestError(field, f"can't be read: image {index + 1} {error}") from None


def clean_images(images: Sequence[Any], field: str) -> list[Image.Image]:
    """One request's PIL images, or files' bytes. One that is clean already is not copied."""
    opened = []
    for index, image in enumerate(images):
        with blaming_image(field, index):
            opened.append(_open(image))
    if (total := sum(image.width * image.height for image in opened)) > MAX_TOTAL_PIXELS:
        problem = f"the images have {total} pixels together, and the limit is {MAX_TOTAL_PIXELS}"
        raise RequestError(field, f"can't be read: {problem}")
    for index, image in enumerate(opened):
        with blaming_image(field, index):
            opened[index] = _clean(image)
    return opened


def _open(image: Any) -> Image.Image:
    """Reads only the header."""
    if isinstance(image, bytes):
        try:
            image = Image.open(io.BytesIO(image), formats=FORMATS)
        except Image.DecompressionBombError:
            raise BadImageError(f"has over {MAX_PIXELS} pixels") from None
        except Exception:  # Each format's parser raises types of its own.
            raise BadImageError("is not a JPEG, PNG, WebP, GIF or BMP file") from None
    if not isinstance(image, Image.Image):
        raise BadImageError(f"must be a PIL image, not {type(image).__name__}")
    if not 0 < image.width * image.height <= MAX_PIXELS:
        size = f"{image.width} by {image.height}"
        raise BadImageError(f"is {size}, and must have from 1 to {MAX_PIXELS} pixels")
    if image.mode in ("I", "F"):
        raise BadImageError(f"has the mode {image.mode}, which has no set white: convert it to RGB")
    return image


def _clean(image: Image.Image) -> Image.Image:
    try:
        image.load()
        clean = _as_rgb(image)
    except Exception:
        raise BadImageError("is damaged or cut short") from None
    turn = None
    with suppress(Exception):  # Viewers show a picture whose tags are damaged.
        turn = _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if turn is not None:
        clean = clean.transpose(turn)
    if clean is not image:
        clean.info = {}  # Or cleaning it again would turn it again.
    return clean


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent is shown on white."""
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
