"""A model's tokenizer."""

import copy
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxserve.errors import RequestError, StartupError
from jaxserve.text.control_tokens import ChatText, ControlTokens
from jaxserve.text.long_text import token_runs
from jaxserve.text.token_bytes import TokenBytes

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_MARGIN_TOKENS = 1024  # Those just after a cut may differ from the whole text's.


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, allows_control_tokens: bool = False) -> None:
        from transformers import AutoTokenizer

        self.folder = folder
        try:
            self.hugging_face: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # Each file format's parser raises types of its own.
            reason = " ".join(str(error).split())
            raise StartupError(f"can't load the tokenizer in {folder}: {reason}") from error
        # Some multimodal models keep their template only where transformers' processors read it.
        path = folder / "chat_template.json"
        self.processor_template = _read_template(path) if path.exists() else None
        self.hugging_face.chat_template = self.hugging_face.chat_template or self.processor_template
        # A copy: transformers leaves a caller's truncation and padding switched on in its own.
        self._backend = copy.deepcopy(self.hugging_face.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_ids = frozenset(
            token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special
        )
        self.token_bytes = TokenBytes(self._backend)
        self.allows_control_tokens = allows_control_tokens
        self.control_tokens = ControlTokens(self._backend, self.template_source)

    @property
    def template_source(self) -> str:
        """The model's chat template, or all of them if it has several."""
        found = self.hugging_face.chat_template or ""
        return "\n".join(found.values()) if isinstance(found, dict) else found

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return any((folder / name).exists() for name in _VOCABULARY_FILES)

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        field: str = "prompt",
        most: int = sys.maxsize,
    ) -> list[int]:
        """Once it has more than `most` tokens it may stop, and give only those."""
        _check_unicode(field, text)
        before, after = self._framing if add_special_tokens else ([], [])
        token_ids = list(before)
        for run in self._runs(text, field):
            token_ids += run
            if len(token_ids) > most:
                return token_ids
        return token_ids + after

    def encode_end(self, text: str, add_special_tokens: bool, count: int) -> list[int]:
        """The last `count` tokens. No more of the text is read than those can span."""
        _check_unicode("prompt", text)
        span = (count + _MARGIN_TOKENS) * self.longest_token
        before, after = self._framing if add_special_tokens else ([], [])
        last = deque(before, count)
        for run in self._runs(text, "prompt", span):
            last += run
        last += after
        return list(last)

    def _runs(self, text: str, field: str, last: int = 0) -> Iterator[list[int]]:
        """Of the `last` characters, or of all."""
        try:
            if isinstance(text, ChatText):
                control, growth = self.control_tokens, max(len(text.renamed) - len(text), 0)
                renamed = text.renamed[-(last + growth) :] if last else text.renamed
                yield from map(control.original_ids, token_runs(control.backend, renamed))
            else:
                yield from token_runs(self._backend, text[-last:])
        except ValueError as error:
            raise RequestError(field, str(error)) from error

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        # Unlike `decode`, the batch call lets other threads run meanwhile.
        return self._backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

    def token_text(self, token_id: int) -> str:
        return self.token_bytes[token_id].decode(errors="replace")

    def spelling(self, token_id: int) -> str | None:
        """A token as the vocabulary writes it."""
        return self._backend.id_to_token(token_id)

    def ids_of(self, spellings: Iterable[str]) -> frozenset[int]:
        return frozenset(i for i in map(self._backend.token_to_id, spellings) if i is not None)

    def grammar_symbol(self, marker: str) -> str:
        """A marker, in a grammar. llguidance matches a special token by its id, and not as text."""
        token_id = self._backend.token_to_id(marker)
        return f"<[{token_id}]>" if token_id in self.special_ids else json.dumps(marker)

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._backend.get_vocab()))

    def as_json(self) -> str:
        return self._backend.to_str()

    def frame(self, count: int) -> tuple[list[list[int]], int | None]:
        """The special tokens before, between and after one text or two.

        Also how many of them precede the first token of the second type, if there is one.
        """
        found = self._backend.encode("a", "a" if count == 2 else None)
        parts: list[list[int]] = [[]]
        second_type, was_added = None, True
        for token, kind, is_added in zip(
            found.ids, found.type_ids, found.special_tokens_mask, strict=True
        ):
            if kind and second_type is None:
                second_type = sum(map(len, parts))
            if is_added:
                parts[-1].append(token)
            elif was_added:
                parts.append([])
            was_added = bool(is_added)
        return parts + [[]] * (count + 1 - len(parts)), second_type

    @cached_property
    def _framing(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before a text, and after it."""
        found = self._backend.encode("a")
        own = [index for index, is_added in enumerate(found.special_tokens_mask) if not is_added]
        return found.ids[: own[0]], found.ids[own[-1] + 1 :]


def _check_unicode(field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(field, f"has a lone surrogate at index {error.start}") from error


def _read_template(path: Path) -> str:
    try:
        return str(json.loads(path.read_bytes())["chat_template"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StartupError(f"{path} holds no chat_template: {error}") from error
