"""Gemma 3: SigLIP, whose patches are averaged over small squares, normalised and projected."""

import math
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.errors import StartupError
from jaxserve.layers.linear import Vectors
from jaxserve.layers.parameter import Parameter
from jaxserve.models.config_json import Options
from jaxserve.models.spec import ModelSpec
from jaxserve.utils.checks import brief, is_integer
from jaxserve.vision.gemma3_inputs import Gemma3Preprocessor
from jaxserve.vision.layers import product
from jaxserve.vision.siglip import Siglip, SiglipSizes, SiglipTower
from jaxserve.vision.spec import Tower, Vision

_ENCODER = "vision_tower.vision_model."


class Gemma3Tower(SiglipTower):
    scopes = (("encoder", _ENCODER), ("projector", "multi_modal_projector."))

    def __init__(self, sizes: SiglipSizes, side: int, width: int) -> None:
        self.encoder, self.side, self.epsilon = Siglip(sizes), side, sizes.epsilon
        norm, matrix = "mm_soft_emb_norm.weight", "mm_input_projection_weight"
        self.projector = Vectors(
            Parameter(norm, norm, (sizes.width,)), Parameter(matrix, matrix, (sizes.width, width))
        )

    def finish(self, carry: Array) -> Array:
        side, pooled = self.side, self.encoder.side // self.side
        squares = self.encoder.norm(carry).reshape(side, pooled, side, pooled, -1)
        x, (scale, matrix) = squares.mean((1, 3)).reshape(side**2, -1), self.projector.arrays()
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return product("ti,io->to", x * (1 + scale.astype(jnp.float32))[None], matrix)[:, None]


@dataclass(frozen=True, kw_only=True)
class Gemma3Vision(Vision):
    model_types = ("gemma3",)
    attends_both_ways = True

    encoder: SiglipSizes
    side: int
    """In tokens."""
    width: int

    @classmethod
    def read(cls, config_json: Options, settings: Options, spec: ModelSpec) -> Self:
        encoder = SiglipSizes.read(config_json, "SiglipVisionConfig")
        tokens = config_json.get("mm_tokens_per_image", 256)
        side = math.isqrt(tokens) if is_integer(tokens) and tokens > 0 else 0
        if not side or side**2 != tokens or encoder.side % side:
            raise StartupError(
                f"config.json: mm_tokens_per_image must be the square of a divisor of "
                f"{encoder.side}, not {brief(tokens)}"
            )
        if settings.get("do_pan_and_scan"):
            raise StartupError("the image processor's do_pan_and_scan is not implemented")
        size = dict.fromkeys(("height", "width"), encoder.image_size)
        if settings.get("size", size) != size or not settings.get("do_resize", True):
            raise StartupError(f"the image processor must resize to {size}")
        preprocessor = Gemma3Preprocessor(
            settings=settings | {"size": size},
            placeholder_id=config_json.get("boi_token_index", 255_999),
            end_id=config_json.get("eoi_token_index", 256_000),
            image_token_id=config_json.get("image_token_index", 262_144),
            tile_patches=encoder.side**2,
            tile_tokens=tokens,
        )
        return cls(
            preprocessor=preprocessor,
            sizes=(encoder.side**2,),
            num_stages=encoder.num_layers,
            encoder=encoder,
            side=side,
            width=spec.hidden_size,
        )

    def tower(self) -> Tower:
        return Gemma3Tower(self.encoder, self.side, self.width)

    def blank_inputs(self, size: int) -> tuple[np.ndarray, ...]:
        return self.encoder.blank_inputs()

    def num_tokens(self, size: int) -> int:
        return self.side**2

    def carry_shape(self, size: int) -> tuple[int, ...]:
        return size, self.encoder.width

    def activation_bytes(self, size: int) -> int:
        return self.encoder.activation_bytes

    def tensor_names(self, tensor: str) -> tuple[str, ...]:
        """transformers 5 leaves out `vision_model`."""
        shorter = tensor.replace(_ENCODER, "vision_tower.")
        return *super().tensor_names(tensor), *super().tensor_names(shorter)
