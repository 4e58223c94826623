"""Reads a request's images from the places that the operator allows. It blocks while it does."""

import base64
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import Image

from jaxserve.config import EngineConfig
from jaxserve.media.pictures import BadImageError, blaming_image, clean_images

MAX_BYTES, MAX_TOTAL_BYTES = 20 * 2**20, 64 * 2**20
"""The largest image fits the server's largest body as a data URL."""
FETCH_SECONDS = 20
"""For all of a request's images."""


def read_images(sources: Sequence[Any], config: EngineConfig, field: str) -> list[Image.Image]:
    """Each source is a URL or a PIL image."""
    found, total, deadline = list(sources), 0, time.monotonic() + FETCH_SECONDS
    for index, source in enumerate(sources):
        if isinstance(source, Image.Image):
            continue
        with blaming_image(field, index):
            if not isinstance(source, str):
                raise BadImageError("must be a URL, or in Python a PIL image")
            found[index] = data = _read(source.strip(), config, deadline)
            if len(data) > MAX_BYTES:
                raise BadImageError(f"is larger than {MAX_BYTES} bytes")
            if (total := total + len(data)) > MAX_TOTAL_BYTES:
                raise BadImageError(f"takes the images past {MAX_TOTAL_BYTES} bytes together")
    return clean_images(found, field)


def _read(url: str, config: EngineConfig, deadline: float) -> bytes:
    """Of a file that is too large, only enough to show that."""
    match url[:6].lower().partition(":"):
        case "data", ":", _:
            return _from_data_url(url)
        case "file", ":", _:
            return _from_file(url, config.allowed_local_media_path)
        case "http" | "https", ":", _:
            from jaxserve.media.fetch import fetch  # The rest works without aiohttp.

            hosts = config.allowed_media_domains or ()
            return fetch(url, hosts, MAX_BYTES + 1, deadline - time.monotonic())
    raise BadImageError("needs a data:, http:, https: or file: URL")


def _from_data_url(url: str) -> bytes:
    """The media type that it states is often wrong, and isn't read."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise BadImageError("needs a data URL of the form data:image/png;base64,...")
    try:
        # The base64 command breaks lines, and some encoders leave out the padding.
        digits = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        if len(digits) * 3 // 4 > MAX_BYTES:
            raise BadImageError(f"is larger than {MAX_BYTES} bytes")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise BadImageError("is not valid base64") from None


def _from_file(url: str, folder: str | None) -> bytes:
    if not folder:
        raise BadImageError("is a file, and needs --allowed-local-media-path: or send a data URL")
    try:
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path)))
        is_local = parts.netloc in ("", "localhost") and parts.path.startswith("/")
        if not (is_local and path.is_relative_to(Path(folder).expanduser().resolve())):
            raise BadImageError("is not under --allowed-local-media-path")
        if not stat.S_ISREG(path.lstat().st_mode):  # A pipe would never end.
            raise BadImageError("is not a plain file")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadImageError(f"can't be opened: {error.strerror}") from None
    except ValueError:
        raise BadImageError("has a URL that is not valid") from None
