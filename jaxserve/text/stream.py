"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.text.tokenizer import Tokenizer


class TextStream:
    """Never releases part of a character, or text that may turn out to open a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, shown: frozenset[int] = frozenset()
    ) -> None:
        """`shown` are special tokens that stay in the text, for a parser to find."""
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if shown:
            self._skipped -= shown
        self._unfinished = b""  # The first bytes of a character.
        self._stops: Sequence[str] = params.stop or ()
        self._keeps_stop = params.include_stop_str_in_output
        self._num_held = max(map(len, self._stops), default=1) - 1
        self._held = ""
        self.stopped_by: str | None = None

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that this token releases. Check `stopped_by` after it."""
        if token_id in self._skipped:
            return ""
        data = self._unfinished + self._token_bytes[token_id]
        new, num_used = codecs.utf_8_decode(data, "replace")
        self._unfinished = data[num_used:]
        if not self._stops:
            return new
        text = self._held + new
        for stop in self._stops:
            if stop in text and may_stop and (match := self._first_stop(text, len(self._held))):
                end, start, self.stopped_by = match
                self._held, self._unfinished = "", b""
                return text[: end if self._keeps_stop else start]
        self._held = text[-self._num_held :] if self._num_held else ""
        return text[: len(text) - len(self._held)]

    def flush(self) -> str:
        """What is left once the last token is in."""
        return self._held + self._unfinished.decode(errors="replace")

    def _first_stop(self, text: str, num_searched: int) -> tuple[int, int, str] | None:
        """The match that ends first, so that the result doesn't depend on where tokens part."""
        starts = ((text.find(s, max(num_searched - len(s) + 1, 0)), s) for s in self._stops)
        return min(((at + len(s), at, s) for at, s in starts if at >= 0), default=None)
