"""Qwen keeps a picture's shape, and gives each of its tokens a row and a column."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.requests.images import Span, Tile
from jaxserve.vision.preprocessor import Encode, Prepared, Preprocessor

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class Qwen3Preprocessor(Preprocessor):
    """A tile's inputs are its patches, `levels`, and its rows and columns in tokens."""

    processor_class = "Qwen2VLImageProcessorPil"

    sizes: tuple[int, ...]

    def prepare(self, image: "Image", encode: Encode) -> Prepared:
        found, merge = self.resized(image), self.settings["merge_size"]
        patches, side = found["pixel_values"], self.settings["patch_size"]
        count, grid = len(patches), np.int32(found["image_grid_thw"][0, 1:] // merge)
        if count > self.sizes[-1]:  # The processor's rounding may take a narrow picture past it.
            most = self.sizes[-1] * side**2
            raise ValueError(f"resized, it has {count * side**2} pixels, and max_pixels is {most}")
        size = self.sizes[bisect_left(self.sizes, count)]
        padded = np.zeros((size, 3, side**2), np.uint8)
        padded[:count] = patches.reshape(count, 3, -1, side**2)[:, :, 0]  # Its frames are alike.
        tile = Tile.of(size, (padded, self.levels, np.asarray(grid)), count // merge**2)
        return Prepared([self.image_token_id] * tile.num_tokens, [tile])

    def positions(self, num_tokens: int, spans: Sequence[Span]) -> np.ndarray:
        """An image takes as many positions as its longer side has tokens."""
        steps, within = np.ones(num_tokens, np.int32), np.zeros((3, num_tokens), np.int32)
        for start, end, tile in spans:
            grid = tile.inputs[2]
            steps[start : end - 1], steps[end - 1] = 0, grid.max()
            within[1:, start:end] = np.indices(grid.tolist()).reshape(2, -1)
        return within + (np.cumsum(steps, dtype=np.int32) - steps)
