"""Checks the settings that say how many images a request may bring, and from where."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxserve.errors import StartupError
from jaxserve.utils.checks import brief, is_integer

DEFAULT_MAX_IMAGES = 100
_HOST = re.compile(r"[\w-]+(\.[\w-]+)*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", re.ASCII)


def image_limit(limit_mm_per_prompt: Mapping[str, Any] | None) -> int:
    """vLLM takes a count, or an object that has one. Video and audio are never served."""
    limits = limit_mm_per_prompt or {}
    if unknown := limits.keys() - {"image", "video", "audio"}:
        raise StartupError(f'limit_mm_per_prompt takes "image", not {brief(unknown.pop())}')
    count = limits.get("image", DEFAULT_MAX_IMAGES)
    if isinstance(count, Mapping):
        count = count.get("count", DEFAULT_MAX_IMAGES)
    if not is_integer(count) or count < 0:
        raise StartupError(f"limit_mm_per_prompt's image must be 0 or more, not {brief(count)}")
    return int(count)


def check_media_sources(domains: Iterable[Any], folder: str | None) -> None:
    for domain in domains:
        if not isinstance(domain, str) or not _HOST.fullmatch(domain):
            raise StartupError(
                "allowed_media_domains takes whole host names, such as images.example.com, "
                f"with no scheme, port or wildcard, not {brief(domain)}"
            )
    if folder and not Path(folder).expanduser().is_dir():
        raise StartupError(f"allowed_local_media_path {folder} is not a folder")
