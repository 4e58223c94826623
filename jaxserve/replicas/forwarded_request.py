"""An HTTP request on its way to a replica."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

_PIECE = 64  # Characters: about a block of tokens.
_MOST_PIECES = 16_384
_ROOT_FIELDS = "model", "cache_salt", "tools", "documents", "system", "instructions"
_FIRST_LETTER, _NUM_LETTERS = 0x10000, 0x100000


@dataclass(frozen=True)
class ForwardedRequest:
    method: str
    path: str
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""
    prompt: str = ""
    """What Ray's router matches prefixes of. It looks for this name."""

    def scope(self) -> dict[str, Any]:
        request = {"method": self.method, "path": self.path, "headers": self.headers}
        return {"type": "http", "http_version": "1.1", "query_string": b"", **request}


def sketch(body: bytes) -> str:
    """A letter for each piece of a request's prompt, so that the router keeps little, and no text.

    As in the prefix cache, a letter depends on all that is before it, the adapter and the salt.
    """
    try:
        request = json.loads(body)
        root = [request.get(name) for name in _ROOT_FIELDS]
        given = request.get("messages") or request.get("prompt") or request.get("input")
        prompt = json.dumps(given, ensure_ascii=False)
    except (ValueError, AttributeError):  # The replica says what is wrong with it.
        return ""
    checksum, letters = zlib.crc32(json.dumps(root).encode()), []
    for start in range(0, min(len(prompt), _PIECE * _MOST_PIECES), _PIECE):
        checksum = zlib.crc32(prompt[start : start + _PIECE].encode(errors="replace"), checksum)
        letters.append(chr(_FIRST_LETTER + checksum % _NUM_LETTERS))
    return "".join(letters)
