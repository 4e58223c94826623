"""Fetches a file from a host that the operator names. A URL may be signed, so none is quoted."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from jaxserve.media.pictures import BadImageError
from jaxserve.utils.checks import brief
from jaxserve.version import VERSION

MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_HEADERS = {"User-Agent": f"jaxserve/{VERSION}", "Accept-Encoding": "identity"}


def fetch(url: str, hosts: Collection[str], most_bytes: int, seconds: float) -> bytes:
    """Stops reading at `most_bytes`. `seconds` cover every redirect and every byte."""
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller's may have a loop, as in a notebook.
            return thread.submit(asyncio.run, _fetch(url, hosts, most_bytes, seconds)).result()
    except TimeoutError:
        raise BadImageError("took too long to fetch") from None
    except ValueError:
        raise BadImageError("has a URL that is not valid") from None
    except (aiohttp.ClientError, OSError) as error:
        raise BadImageError(f"could not be fetched: {type(error).__name__}") from None


async def _fetch(address: str, hosts: Collection[str], most_bytes: int, seconds: float) -> bytes:
    url = URL(address)  # The client's own parser, so the host that is checked is the one it calls.
    session = aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False)
    async with session, asyncio.timeout(seconds):
        for _ in range(MAX_REDIRECTS + 1):
            _check_host(url, hosts)
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await _body(response, most_bytes)
                url = url.join(URL(response.headers["Location"]))
    raise BadImageError(f"was redirected over {MAX_REDIRECTS} times")


def _check_host(url: URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise BadImageError("leads to a URL with no http or https host")
    if url.raw_host.lower() not in map(str.lower, hosts):
        problem = f"is on {brief(url.raw_host)}, which --allowed-media-domains doesn't name"
        raise BadImageError(f"{problem}: send a data URL")


async def _body(response: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    if response.status != 200:
        raise BadImageError(f"could not be fetched: HTTP status {response.status}")
    try:
        return await response.content.readexactly(most_bytes)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
