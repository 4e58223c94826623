"""Logprobs in the three shapes that the API gives them."""

import codecs
from collections.abc import Sequence

from jaxserve.outputs import Logprob, TokenLogprobs
from jaxserve.server.encoding import Json
from jaxserve.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity.


class TextOffsets:
    """Where each token starts in a choice's text. Parts of one character all start with it."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._length = tokenizer, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of_prompt(self, token_ids: Sequence[int], echoed: str) -> list[int]:
        """The tokenizer may have put tokens before the text, such as BOS. Those start at 0."""
        offsets = self.advance(token_ids, skips_special=False)
        added, self._length = max(self._length - len(echoed), 0), len(echoed)
        self._decoder.reset()
        return [max(offset - added, 0) for offset in offsets]

    def advance(self, token_ids: Sequence[int], skips_special: bool) -> list[int]:
        offsets, tokenizer = [], self._tokenizer
        for token_id in token_ids:
            offsets.append(self._length)
            if tokenizer and not (skips_special and token_id in tokenizer.special_ids):
                self._length += len(self._decoder.decode(tokenizer.token_bytes[token_id]))
        return offsets


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, num_top: int, names_by_id: bool) -> None:
        self._tokenizer, self._num_top = tokenizer, num_top
        self._namer = None if names_by_id else tokenizer

    def for_completion(
        self,
        token_ids: Sequence[int],
        positions: Sequence[TokenLogprobs | None],
        offsets: list[int],
    ) -> Json:
        return {
            "text_offset": offsets,
            "token_logprobs": [
                position and _finite(position[token_id])
                for token_id, position in zip(token_ids, positions, strict=True)
            ],
            "tokens": list(map(self._name, token_ids)),
            "top_logprobs": [position and self._by_name(position) for position in positions],
        }

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[TokenLogprobs]) -> Json:
        content = []
        for token_id, position in zip(token_ids, positions, strict=True):
            top = [self._entry(other, position) for other in _likeliest(position, self._num_top)]
            content.append(self._entry(token_id, position) | {"top_logprobs": top})
        return {"content": content}

    def _by_name(self, position: TokenLogprobs) -> dict[str, float]:
        """Parts of different characters share a name. The likeliest of them keeps it."""
        by_name: dict[str, float] = {}
        for token_id in _chosen_and_likeliest(position, self._num_top):
            name = self._name(token_id)
            by_name[name] = max(_finite(position[token_id]), by_name.get(name, _LOWEST))
        return by_name

    def _entry(self, token_id: int, position: TokenLogprobs) -> Json:
        return {
            "token": self._name(token_id),
            "logprob": _finite(position[token_id]),
            "bytes": list(self._tokenizer.token_bytes[token_id]) if self._tokenizer else None,
        }

    def _name(self, token_id: int) -> str:
        return self._namer.token_text(token_id) if self._namer else f"token_id:{token_id}"


def prompt_logprobs(positions: Sequence[TokenLogprobs | None], num_top: int) -> list[Json | None]:
    def by_id(position: TokenLogprobs) -> Json:
        return {
            str(token_id): {
                "logprob": _finite(position[token_id]),
                "rank": position[token_id].rank,
                "decoded_token": position[token_id].decoded_token,
            }
            for token_id in _chosen_and_likeliest(position, num_top)
        }

    return [None if position is None else by_id(position) for position in positions]


def _likeliest(position: TokenLogprobs, count: int) -> list[int]:
    return sorted(position, key=lambda token_id: position[token_id].rank)[
        : None if count < 0 else count
    ]


def _chosen_and_likeliest(position: TokenLogprobs, count: int) -> list[int]:
    return [next(iter(position)), *_likeliest(position, count)]


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST)
