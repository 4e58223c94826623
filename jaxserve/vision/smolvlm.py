"""SmolVLM: SigLIP, and one product that makes a token of each small square of patches."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.models.config_json import Options
from jaxserve.models.spec import ModelSpec
from jaxserve.utils.checks import brief, is_integer
from jaxserve.vision.layers import Dense
from jaxserve.vision.siglip import Siglip, SiglipSizes, SiglipTower
from jaxserve.vision.smolvlm_inputs import SmolVLMPreprocessor
from jaxserve.vision.spec import Tower, Vision


class SmolVLMTower(SiglipTower):
    scopes = (("encoder", "vision_model."),)

    def __init__(self, sizes: SiglipSizes, scale: int, width: int) -> None:
        self.encoder, self.scale = Siglip(sizes), scale
        module, inputs = "connector.modality_projection.proj", sizes.width * scale**2
        self.projection = Dense(module, width, inputs, has_bias=False)

    def finish(self, carry: Array) -> Array:
        side = self.encoder.side // self.scale
        squares = self.encoder.norm(carry).reshape(side, self.scale, side, -1).swapaxes(1, 2)
        return self.projection(squares.reshape(side**2, -1))[:, None]


@dataclass(frozen=True, kw_only=True)
class SmolVLMVision(Vision):
    model_types = ("idefics3",)

    encoder: SiglipSizes
    scale: int
    width: int

    @classmethod
    def read(cls, config_json: Options, settings: Options, spec: ModelSpec) -> Self:
        encoder = SiglipSizes.read(config_json, "Idefics3VisionConfig")
        scale, patches = config_json.get("scale_factor", 2), encoder.side**2
        if not (is_integer(scale) and scale > 0 and encoder.side % scale == 0):
            raise StartupError(
                f"config.json: scale_factor must divide {encoder.side}, and is {brief(scale)}"
            )
        tile = {"longest_edge": encoder.image_size}
        if settings.get("max_image_size", tile) != tile:
            raise StartupError(f"the image processor's max_image_size must be {tile}")
        token = config_json.get("image_token_id", 128257)
        preprocessor = SmolVLMPreprocessor(
            settings=settings | {"max_image_size": tile},
            placeholder_id=token,
            image_token_id=token,
            tile_patches=patches,
            tile_tokens=patches // scale**2,
        )
        return cls(
            preprocessor=preprocessor,
            sizes=(patches,),
            num_stages=encoder.num_layers,
            encoder=encoder,
            scale=scale,
            width=spec.hidden_size,
        )

    def tower(self) -> Tower:
        return SmolVLMTower(self.encoder, self.scale, self.width)

    def blank_inputs(self, size: int) -> tuple[np.ndarray, ...]:
        return self.encoder.blank_inputs()

    def num_tokens(self, size: int) -> int:
        return size // self.scale**2

    def carry_shape(self, size: int) -> tuple[int, ...]:
        return size, self.encoder.width

    def activation_bytes(self, size: int) -> int:
        return self.encoder.activation_bytes
