"""Keeps what comes from outside the application from spelling a chat template's control tokens.

Before the template runs, each control token in such text is broken by a secret mark. Afterwards
those that are still whole are the template's own. They get secret names, which a second tokenizer
knows in place of their spellings, and the marks are taken out.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import count, groupby
from os.path import commonprefix
from typing import Any

import tokenizers

from jaxserve.errors import RequestError

MAX_SPELLINGS = 2**18
_SCAN = 2**20
_TAG = r"<[^<>\s]{1,80}>|\[[^\[\]\s]{1,80}\]"
# Control tokens that a vocabulary may not call special, and that a template may never write.
_USUAL_MARKERS = (
    "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> "
    "<|tool_call_start|> <|tool_call_end|> [THINK] [/THINK]"
)


class ChatText(str):
    """A rendered chat in which some control tokens are only text, for `Tokenizer.encode`."""

    renamed: str


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, templates: str) -> None:
        """An added token that is no tag in the `templates`, such as a run of spaces, is text."""
        added, written = backend.get_added_tokens_decoder(), templates + _USUAL_MARKERS
        secret = secrets.token_hex(8)
        self._names = {
            token.content: f"{secret}{token_id}{secret}"
            for token_id, token in added.items()
            if token.special or (re.fullmatch(_TAG, token.content) and token.content in written)
        }
        self._pattern = re.compile(_any_of(list(self._names)) if self._names else "(?!)")
        self._longest = max(map(len, self._names), default=0)

        self.backend = tokenizers.Tokenizer(backend.model)  # The vocabulary is shared, not copied.
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(backend, stage):
                setattr(self.backend, stage, getattr(backend, stage))
        renamed = {token_id: self._renamed(token) for token_id, token in added.items()}
        self.backend.add_tokens(list(renamed.values()))
        self._ids = {self.backend.token_to_id(new.content): old for old, new in renamed.items()}

    def protect(self, render: Callable[[Callable[[Any], Any]], str]) -> str:
        """`render` passes whatever comes from outside through the function that it is given."""
        mark = secrets.token_hex(12)  # Of letters and digits, which no template escapes.
        counter = count(1)

        def marked_spelling(spelling: str) -> str:
            if next(counter) > MAX_SPELLINGS:
                raise RequestError("messages", f"spell over {MAX_SPELLINGS} control tokens")
            return spelling[0] + mark + spelling[1:]

        def break_up(value: Any) -> Any:
            if isinstance(value, str):
                return self._replace(value, marked_spelling)
            if isinstance(value, Mapping):
                return {break_up(key): break_up(item) for key, item in value.items()}
            return list(map(break_up, value)) if isinstance(value, list | tuple) else value

        marked = render(break_up)
        if mark not in marked:
            return marked
        text = ChatText(marked.replace(mark, ""))
        text.renamed = self._replace(marked, self._names.__getitem__).replace(mark, "")
        return text

    def original_ids(self, token_ids: Iterable[int]) -> list[int]:
        """From those that `backend` gives."""
        return [self._ids.get(token_id, token_id) for token_id in token_ids]

    def _replace(self, text: str, change: Callable[[str], str]) -> str:
        pieces: list[str] = []
        end = 0
        for start in range(0, len(text), _SCAN):  # Other threads run between the scans.
            stop = start + _SCAN
            for match in self._pattern.finditer(text, max(start, end), stop + self._longest):
                if match.start() < stop:
                    pieces += text[end : match.start()], change(match[0])
                    end = match.end()
        return "".join([*pieces, text[end:]])

    def _renamed(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        ways = {
            way: getattr(token, way) for way in ("single_word", "lstrip", "rstrip", "normalized")
        }
        return tokenizers.AddedToken(self._names.get(token.content, token.content), **ways)


def _any_of(spellings: list[str]) -> str:
    """A regex shaped as a trie, since a vocabulary may have thousands. The longest match wins."""
    shared = commonprefix(spellings)  # noqa: RUF071  These are not paths.
    rests = sorted((spelling[len(shared) :] for spelling in spellings), reverse=True)
    if rests == [""]:
        return re.escape(shared)
    branches = (_any_of(list(group)) for _, group in groupby(rests, lambda rest: rest[:1]))
    return f"{re.escape(shared)}(?:{'|'.join(branches)})"
