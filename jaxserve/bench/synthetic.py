"""Made-up prompts with exact token counts.

Random ids decode to text that encodes to other ids, and to more of them. So prompts are made of
words that are one token each.
"""

import math
import random
import re
from collections.abc import Sequence

import numpy as np

from jaxserve.bench.workload import BenchError, BenchRequest
from jaxserve.text.tokenizer import Tokenizer

_WORD = re.compile(rb" [A-Za-z]+")
_MOST_CORRECTIONS = 20


class Synthesizer:
    """`seed` decides lengths and order, and `text_seed` the words. With None they are fresh."""

    def __init__(self, tokenizer: Tokenizer, seed: int, text_seed: int | None) -> None:
        self._tokenizer = tokenizer
        self._shape_rng, self._text_rng = np.random.default_rng(seed), random.Random(text_seed)
        self._block_seed = random.Random(text_seed).getrandbits(64)
        self._words = _one_token_words(tokenizer)

    def random(
        self, count: int, input_len: int, output_len: int, range_ratio: float, prefix_len: int
    ) -> list[BenchRequest]:
        if not 0 <= range_ratio < 1:
            raise BenchError(f"the range ratio must be at least 0 and below 1, not {range_ratio}")

        def lengths(mean: int) -> list[int]:
            low, high = math.floor(mean * (1 - range_ratio)), math.ceil(mean * (1 + range_ratio))
            return self._shape_rng.integers(max(low, 1), high, count, endpoint=True).tolist()

        prefix = self._draw(prefix_len)
        pairs = zip(lengths(input_len), lengths(output_len), strict=True)
        return [self._request(prefix, *pair) for pair in pairs]

    def prefix_repetition(
        self, count: int, num_prefixes: int, prefix_len: int, suffix_len: int, output_len: int
    ) -> list[BenchRequest]:
        prefixes = [self._draw(prefix_len) for _ in range(min(num_prefixes, count))]
        order = self._shape_rng.permutation(count) % len(prefixes)
        return [self._request(prefixes[index], suffix_len, output_len) for index in order]

    def from_blocks(
        self, hash_ids: Sequence[int | str], block_size: int, input_len: int, output_len: int
    ) -> BenchRequest:
        """Equal ids get equal words."""
        words: list[str] = []
        for hash_id in hash_ids:
            rng = random.Random(f"{self._block_seed} {hash_id}")
            words += rng.choices(self._words, k=min(block_size, input_len - len(words)))
        return self._request(words, input_len - len(words), output_len)

    def _draw(self, count: int) -> list[str]:
        return self._text_rng.choices(self._words, k=count)

    def _request(self, prefix: list[str], own_len: int, output_len: int) -> BenchRequest:
        """The length counts the special tokens that the tokenizer adds."""
        length, words = len(prefix) + own_len, prefix + self._draw(own_len)
        for _ in range(_MOST_CORRECTIONS):
            excess = len(self._tokenizer.encode(text := "".join(words))) - length
            if excess == 0:
                return BenchRequest(text, length, output_len)
            words = words[:-excess] if excess > 0 else words + self._draw(-excess)
        raise BenchError(f"this tokenizer can't make a prompt of exactly {length} tokens")


def _one_token_words(tokenizer: Tokenizer) -> list[str]:
    spellings = map(
        tokenizer.token_bytes.__getitem__, range(min(len(tokenizer.hugging_face), 8192))
    )
    words = [word.decode() for word in spellings if _WORD.fullmatch(word)]
    base = len(tokenizer.encode("a"))
    words = [word for word in words if len(tokenizer.encode("a" + word)) == base + 1]
    if len(words) < 2:
        raise BenchError("this tokenizer has no one-token words to make prompts from")
    return words
