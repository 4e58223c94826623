"""SmolVLM cuts a picture into squares, and adds a small copy of the whole."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.requests.images import Tile
from jaxserve.vision.preprocessor import Encode, Prepared, Preprocessor

if TYPE_CHECKING:
    from PIL.Image import Image

_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True, kw_only=True)
class SmolVLMPreprocessor(Preprocessor):
    processor_class = "Idefics3ImageProcessorPil"

    tile_patches: int
    tile_tokens: int

    def prepare(self, image: "Image", encode: Encode) -> Prepared:
        found = self.resized(image, return_row_col_info=True, do_pad=False)
        rows, columns = found["rows"][0][0], found["cols"][0][0]
        tile = "<image>" * self.tile_tokens
        grid = "".join(
            "".join(f"{_BORDER}<row_{row + 1}_col_{n + 1}>{tile}" for n in range(columns)) + "\n"
            for row in range(rows)
        )
        whole = f"{_BORDER}<global-img>{tile}{_BORDER}"
        tiles = [
            Tile.of(self.tile_patches, (pixels.astype(np.uint8), self.levels), self.tile_tokens)
            for pixels in found["pixel_values"][0]
        ]
        return Prepared(encode(f"{grid}\n{whole}" if grid else whole), tiles)
