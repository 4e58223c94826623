"""Logprobs in the three shapes that the API gives them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jaxserve.engine.outputs import as_logprobs
from jaxserve.requests.outputs import Logprob, Scores, TokenLogprobs
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.server.encoding import Json
from jaxserve.text.stream import TextStream
from jaxserve.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity.


class TextOffsets:
    """Where each token starts in a choice's text. Parts of one character all start with it."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer, self._length = tokenizer, 0
        self._text: TextStream | None = None

    def of_prompt(self, token_ids: Sequence[int], echoed: str) -> list[int]:
        """The tokenizer may have put tokens before the text, such as BOS. Those start at 0."""
        offsets = self.advance(token_ids, skips_special=False)
        added, self._length = max(self._length - len(echoed), 0), len(echoed)
        self._text = None
        return [max(offset - added, 0) for offset in offsets]

    def advance(self, token_ids: Sequence[int], skips_special: bool) -> list[int]:
        if self._tokenizer and self._text is None:
            params = SamplingParams(skip_special_tokens=skips_special)
            self._text = TextStream(self._tokenizer, params)
        offsets = []
        for token_id in token_ids:
            offsets.append(self._length)
            self._length += len(self._text.push(token_id)) if self._text else 0
        return offsets


def num_logprobs(positions: int, num_top: int | None) -> int:
    """For the limit on a reply. A position takes as much memory as about three entries."""
    return 0 if num_top is None else positions * max(1 + num_top, 4)


class LogprobWriter:
    """Its positions are a `ScoresBuilder`'s."""

    def __init__(self, tokenizer: Tokenizer | None, num_top: int, names_by_id: bool) -> None:
        self._tokenizer, self._num_top = tokenizer, num_top
        self._namer = None if names_by_id else tokenizer

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[Any], offsets: list[int]
    ) -> Json:
        return {
            "text_offset": offsets,
            "token_logprobs": [scores and max(scores.logprob, _LOWEST) for scores in positions],
            "tokens": [self._name(token_id) for token_id in token_ids],
            "top_logprobs": self._each(self._by_name, positions),
        }

    def for_chat(self, positions: Sequence[Any]) -> Json:
        def describe(position: TokenLogprobs) -> Json:
            top = [self._entry(other, position) for other in _likeliest(position, self._num_top)]
            return self._entry(next(iter(position)), position) | {"top_logprobs": top}

        return {"content": self._each(describe, positions)}

    def for_prompt(self, positions: Sequence[Any], num_top: int) -> Callable[[], list]:
        def by_id(position: TokenLogprobs) -> Json:
            return {
                str(token_id): {
                    "logprob": _finite(position[token_id]),
                    "rank": position[token_id].rank,
                    "decoded_token": position[token_id].decoded_token,
                }
                for token_id in _chosen_and_likeliest(position, num_top)
            }

        return self._each(by_id, positions)

    def _each(
        self, describe: Callable[[TokenLogprobs], Json], positions: Sequence[Scores | None]
    ) -> Callable[[], list]:
        """For `to_json`, which then makes one position's objects at a time."""

        def write(scores: Scores) -> Json:
            return describe(as_logprobs(scores, self._tokenizer))

        return lambda: [scores and partial(write, scores) for scores in positions]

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


def _likeliest(position: TokenLogprobs, count: int) -> list[int]:
    return sorted(position, key=lambda token_id: position[token_id].rank)[
        : None if count < 0 else count
    ]


def _chosen_and_likeliest(position: TokenLogprobs, count: int) -> list[int]:
    return [next(iter(position)), *_likeliest(position, count)]


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST)
