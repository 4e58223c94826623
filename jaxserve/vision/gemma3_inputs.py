"""Gemma 3 squeezes a picture into one square, and sets its tokens off with blank lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.requests.images import Tile
from jaxserve.vision.preprocessor import Encode, Prepared, Preprocessor

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_NEWLINES = 31  # In one token.


@dataclass(frozen=True, kw_only=True)
class Gemma3Preprocessor(Preprocessor):
    processor_class = "Gemma3ImageProcessorPil"

    end_id: int
    tile_patches: int
    tile_tokens: int

    def prepare(self, image: "Image", encode: Encode) -> Prepared:
        (pixels,) = self.resized(image)["pixel_values"]
        tile = Tile.of(self.tile_patches, (pixels.astype(np.uint8), self.levels), self.tile_tokens)
        blank, own = encode("\n\n"), [self.image_token_id] * self.tile_tokens
        return Prepared([*blank, self.placeholder_id, *own, self.end_id, *blank], [tile])

    def splice(self, token_ids: list[int], more: Sequence[int], encode: Encode) -> None:
        """Newlines that meet are tokenised together, as they would be in one text."""
        runs = ((encode("\n" * count), count) for count in range(1, _MOST_NEWLINES + 1))
        counts = {ids[0]: count for ids, count in runs if len(ids) == 1}
        before = list(takewhile(counts.__contains__, reversed(token_ids)))
        after = list(takewhile(counts.__contains__, more))
        if before and after:
            token_ids[-len(before) :] = encode("\n" * sum(counts[own] for own in before + after))
            more = more[len(after) :]
        token_ids += more
