"""A prompt's images, as the scheduler, the cache and the runner see them."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False)
class Tile:
    """What one launch of the encoder takes: an image, or one of the pieces that it is cut into."""

    size: int
    """One of `Vision.sizes`."""
    inputs: tuple[np.ndarray, ...]
    """Of the shapes and types of `Vision.blank_inputs(size)`."""
    num_tokens: int
    """How many of the encoder's rows are not padding. Each stands for one token of the prompt."""
    digest: bytes

    @staticmethod
    def of(size: int, inputs: tuple[np.ndarray, ...], num_tokens: int) -> "Tile":
        digest = hashlib.sha256(f"{size} {num_tokens} ".encode())
        for array in (inputs := tuple(np.asarray(own, order="C") for own in inputs)):
            digest.update(array.data)
        return Tile(size, inputs, num_tokens, digest.digest())


class Span(NamedTuple):
    """A tile's tokens in a prompt."""

    start: int
    end: int
    tile: Tile


@dataclass(frozen=True, eq=False)
class PromptImages:
    spans: tuple[Span, ...]
    """In order."""
    positions: np.ndarray | None = None
    """int32 `[3, prompt tokens]`, for M-RoPE. Later tokens count on from the largest."""

    def rope_offsets(self, start: int, end: int) -> np.ndarray:
        """`[end - start, 3]`: `positions` less each token's index. All later tokens share one."""
        return self._offsets.take(range(start, end), axis=0, mode="clip")

    @cached_property
    def _offsets(self) -> np.ndarray:
        assert self.positions is not None
        positions = np.vstack([self.positions.T, np.full(3, self.positions.max() + 1)])
        return positions - np.arange(len(positions))[:, None]

    def overlapping(self, start: int, end: int) -> Iterator[Span]:
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        for span in self.spans[first:]:
            if span.start >= end:
                return
            yield span
