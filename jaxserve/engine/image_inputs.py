"""Puts each image's tokens in the place that a prompt keeps for it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.errors import RequestError
from jaxserve.requests.images import PromptImages, Span, Tile
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.vision.preprocessor import Preprocessor

if TYPE_CHECKING:
    from PIL.Image import Image

FIELD = "multi_modal_data"


def expand_placeholders(
    preprocessor: Preprocessor,
    tokenizer: Tokenizer,
    token_ids: list[int],
    images: Sequence["Image"],
    check_length: Callable[[int], None],
) -> tuple[list[int], PromptImages]:
    """`check_length` is asked after each image, so that a prompt which can't fit costs little."""
    places = [n for n, token in enumerate(token_ids) if token == preprocessor.placeholder_id]
    if len(places) != len(images):
        spelling = tokenizer.spelling(preprocessor.placeholder_id)
        problem = f"has {len(images)} images, but the prompt has {spelling} {len(places)} times"
        raise RequestError(FIELD, problem)
    image_token = preprocessor.image_token_id
    if image_token != preprocessor.placeholder_id and image_token in token_ids:
        problem = f"holds {tokenizer.spelling(image_token)}, which only an image may put there"
        raise RequestError("prompt", problem)

    @lru_cache
    def tokens_of(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def encode(text: str) -> list[int]:
        return list(tokens_of(text))

    expanded, tiles = token_ids[: places[0]], []
    ends = [*places[1:], len(token_ids)]
    for index, (image, place, end) in enumerate(zip(images, places, ends, strict=True)):
        try:
            prepared = preprocessor.prepare(image, encode)
        except ValueError as error:
            problem = f"has an image, number {index + 1}, that this model can't take: {error}"
            raise RequestError(FIELD, problem) from error
        preprocessor.splice(expanded, prepared.token_ids, encode)
        preprocessor.splice(expanded, token_ids[place + 1 : end], encode)
        tiles += prepared.tiles
        check_length(len(expanded))
    spans = _spans(np.flatnonzero(np.array(expanded) == image_token), tiles)
    return expanded, PromptImages(spans, preprocessor.positions(len(expanded), spans))


def _spans(places: np.ndarray, tiles: list[Tile]) -> tuple[Span, ...]:
    counts = [tile.num_tokens for tile in tiles]
    if sum(counts) != len(places):
        raise RequestError(FIELD, "can't be used: the tokenizer lacks this model's image token")
    starts = places[np.cumsum([0, *counts[:-1]])].tolist()
    return tuple(Span(n, n + own.num_tokens, own) for n, own in zip(starts, tiles, strict=True))
