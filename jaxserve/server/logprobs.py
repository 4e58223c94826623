"""Logprobs in the three shapes that the API gives them."""

from collections.abc import Sequence

from jaxserve.outputs import Logprob, TokenLogprobs
from jaxserve.server.encoding import Json
from jaxserve.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity.


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, num_top: int, names_by_id: bool) -> None:
        self._tokenizer, self._num_top = tokenizer, num_top
        self._namer = None if names_by_id else tokenizer

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[TokenLogprobs | None], offset: int
    ) -> Json:
        """`offset` is the length of the tokens that came before these."""
        names = list(map(self._name, token_ids))
        offsets = []
        for name in names:
            offsets.append(offset)
            offset += len(name)
        return {
            "text_offset": offsets,
            "token_logprobs": [
                position and _finite(position[token_id])
                for token_id, position in zip(token_ids, positions, strict=True)
            ],
            "tokens": names,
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
    return sorted(position, key=lambda token_id: position[token_id].rank)[:count]


def _chosen_and_likeliest(position: TokenLogprobs, count: int) -> list[int]:
    return [next(iter(position)), *_likeliest(position, count)]


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _LOWEST)
