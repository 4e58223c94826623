"""From a picture to the encoder's inputs, and to the tokens that stand for it in a prompt."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from jaxserve.errors import StartupError
from jaxserve.requests.images import Span, Tile
from jaxserve.utils.checks import brief

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)

Encode = Callable[[str], list[int]]
"""Tokenises a text, and adds nothing around it."""


class Prepared(NamedTuple):
    token_ids: list[int]
    """What replaces the placeholder. Each tile has a run of `image_token_id` in it, in order."""
    tiles: list[Tile]


@dataclass(frozen=True, kw_only=True)
class Preprocessor(ABC):
    """Each API server gets a copy, so a subclass's module must not import JAX."""

    processor_class: ClassVar[str]
    """transformers' class, of those that need no torch."""

    settings: dict[str, Any]
    """Its arguments."""
    placeholder_id: int
    """The token that a chat template writes once for each image."""
    image_token_id: int
    """The token whose embedding a row of the encoder's output replaces."""

    @abstractmethod
    def prepare(self, image: "Image", encode: Encode) -> Prepared:
        """For an RGB picture. A `ValueError` refuses it."""

    def splice(self, token_ids: list[int], more: Sequence[int], encode: Encode) -> None:
        """Appends an image's tokens, or the text after them. Some families' merge at the seam."""
        token_ids += more

    def positions(self, num_tokens: int, spans: Sequence[Span]) -> np.ndarray | None:
        """`PromptImages.positions`, in a family that has M-RoPE."""
        return None

    def check(self, overrides: dict[str, Any]) -> None:
        """Tries the user's settings, so that a bad one fails the start and not each request."""
        from PIL import Image

        try:
            known = self.processor.valid_kwargs.__annotations__
            self.prepare(Image.new("RGB", (256, 64)), lambda text: [])
        except Exception as error:  # Its validators raise types of their own.
            raise StartupError(f"mm_processor_kwargs can't be used: {error}") from error
        for name in overrides.keys() - known.keys():
            logger.warning("%s in mm_processor_kwargs has no effect on images", brief(name))

    @cached_property
    def processor(self) -> Any:
        import transformers

        return getattr(transformers, self.processor_class)(**self.settings)

    def resized(self, image: "Image", **options: Any) -> Any:
        """The processor's output, still as levels from 0 to 255: a quarter of the bytes."""
        return self.processor(images=[image], do_rescale=False, do_normalize=False, **options)

    @cached_property
    def levels(self) -> np.ndarray:
        """float32 `[3, 256]`: what the processor would make of each level of each channel."""
        processor, levels = self.processor, np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        return np.asarray(levels, np.float32)[:, 0]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "processor"}
