"""SigLIP's encoder, over a square of fixed size."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.errors import StartupError
from jaxserve.layers.linear import Vectors
from jaxserve.layers.parameter import Parameter
from jaxserve.models.config_json import Options
from jaxserve.utils.checks import brief, is_integer
from jaxserve.vision.layers import Dense, LayerNorm, attend, working_bytes
from jaxserve.vision.spec import Tower

_COUNTS = {
    "width": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "image_size": "image_size",
    "patch_size": "patch_size",
}


@dataclass(frozen=True, kw_only=True)
class SiglipSizes:
    width: int
    mlp_size: int
    num_layers: int
    num_heads: int
    image_size: int
    patch_size: int
    epsilon: float

    @staticmethod
    def read(config_json: Options, config_class: str) -> "SiglipSizes":
        """From `vision_config`, with the defaults of that class of transformers."""
        import transformers

        given = config_json.get("vision_config") or {}
        entries = getattr(transformers, config_class)().to_dict() | given
        for key, value in {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3}.items():
            if entries[key] != value:
                problem = f"{key}={brief(entries[key])} in vision_config is not implemented"
                raise StartupError(f"config.json: {problem}")
        for key in _COUNTS.values():
            if not (is_integer(entries[key]) and entries[key] > 0):
                problem = f"{key} in vision_config must be a positive integer"
                raise StartupError(f"config.json: {problem}, not {brief(entries[key])}")
        counts = {name: entries[key] for name, key in _COUNTS.items()}
        return SiglipSizes(**counts, epsilon=entries["layer_norm_eps"])

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    @property
    def activation_bytes(self) -> int:
        return working_bytes(self.side**2, self.width, self.mlp_size, self.num_heads)

    def blank_inputs(self) -> tuple[np.ndarray, ...]:
        """A tile's pixels, and `Preprocessor.levels`."""
        pixels = np.zeros((3, self.image_size, self.image_size), np.uint8)
        return pixels, np.zeros((3, 256), np.float32)


class SiglipBlock(nnx.Module):
    def __init__(self, sizes: SiglipSizes) -> None:
        width, self.num_heads = sizes.width, sizes.num_heads
        self.attention_norm = LayerNorm("layer_norm1", width, sizes.epsilon)
        self.inputs = nnx.List(Dense(f"self_attn.{name}_proj", width, width) for name in "qkv")
        self.output = Dense("self_attn.out_proj", width, width)
        self.mlp_norm = LayerNorm("layer_norm2", width, sizes.epsilon)
        self.up = Dense("mlp.fc1", sizes.mlp_size, width)
        self.down = Dense("mlp.fc2", width, sizes.mlp_size)

    def __call__(self, x: Array) -> Array:
        normed, shape = self.attention_norm(x), (len(x), self.num_heads, -1)
        queries, keys, values = (
            own(normed).reshape(shape).astype(own.dtype) for own in self.inputs
        )
        x += self.output(attend(queries, keys, values).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


@jax.jit  # Traced once for all the blocks.
def _run_block(is_due: Array, block: SiglipBlock, x: Array) -> Array:
    return lax.cond(is_due, lambda: block(x), lambda: x)


class Siglip(nnx.Module):
    scopes = (("blocks", "encoder.layers.{}."),)

    def __init__(self, sizes: SiglipSizes) -> None:
        self.side, self.patch_size = side, patch = sizes.side, sizes.patch_size
        self.patches = Dense("embeddings.patch_embedding", sizes.width, 3, patch, patch)
        table = "embeddings.position_embedding.weight"
        self.positions = Vectors(Parameter(table, table, (side**2, sizes.width)))
        self.blocks = nnx.List(SiglipBlock(sizes) for _ in range(sizes.num_layers))
        self.norm = LayerNorm("post_layernorm", sizes.width, sizes.epsilon)

    def embed(self, pixels: Array, levels: Array) -> Array:
        """float32 `[patches, width]`, row by row."""
        side, patch = self.side, self.patch_size
        used = pixels[:, : side * patch, : side * patch].astype(jnp.int32)
        values = jax.vmap(jnp.take)(levels, used).reshape(3, side, patch, side, patch)
        x = self.patches(values.transpose(1, 3, 0, 2, 4).reshape(side**2, -1))
        return x + self.positions.only.astype(jnp.float32)


class SiglipTower(Tower):
    """Its carry is the stream. A family adds the projection, as `finish`."""

    encoder: Siglip

    def begin(self, *inputs: Array) -> Array:
        return self.encoder.embed(*inputs)

    def advance(self, carry: Array, first: Array, end: Array, *inputs: Array) -> Array:
        for index, block in enumerate(self.encoder.blocks):
            carry = _run_block((first <= index) & (index < end), block, carry)
        return carry
