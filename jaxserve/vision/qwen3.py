"""The tower of Qwen3-VL and Qwen3.5, in which all of a picture's patches see each other.

A tile is padded to one of a few sizes. The blocks loop over runs of its patches and skip those of
padding, so that a picture costs what its own size does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.errors import StartupError
from jaxserve.layers.linear import Vectors
from jaxserve.layers.parameter import Parameter
from jaxserve.models.config_json import Options
from jaxserve.models.spec import ModelSpec
from jaxserve.utils.checks import brief, is_integer
from jaxserve.vision.layers import Dense, LayerNorm, product, working_bytes
from jaxserve.vision.qwen3_inputs import Qwen3Preprocessor
from jaxserve.vision.spec import Tower, Vision

RUN_TOKENS = 64
_EPSILON, _MASKED = 1e-6, -1e30
_COUNTS = {
    "width": "hidden_size",
    "mlp_size": "intermediate_size",
    "num_layers": "depth",
    "num_heads": "num_heads",
    "patch_size": "patch_size",
    "frames": "temporal_patch_size",
    "merge": "spatial_merge_size",
    "num_positions": "num_position_embeddings",
}


@dataclass(frozen=True, kw_only=True)
class Qwen3Sizes:
    width: int
    mlp_size: int
    num_layers: int
    num_heads: int
    patch_size: int
    frames: int
    merge: int
    """The side of the square of patches that becomes a token."""
    num_positions: int
    theta: float
    deepstack: tuple[int, ...]
    """The blocks whose outputs are also projected, and added to the decoder's first blocks'."""

    @staticmethod
    def read(config_json: Options) -> "Qwen3Sizes":
        import transformers

        given = config_json.get("vision_config") or {}
        entries = transformers.Qwen3VLVisionConfig().to_dict() | given
        for key, value in {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3}.items():
            if entries[key] != value:
                problem = f"{key}={brief(entries[key])} in vision_config is not implemented"
                raise StartupError(f"config.json: {problem}")
        counts = {
            name: _positive(entries[key], f"config.json: {key} in vision_config")
            for name, key in _COUNTS.items()
        }
        has_deepstack = config_json["model_type"].startswith("qwen3_vl")
        return Qwen3Sizes(
            **counts,
            theta=(entries["rope_parameters"] or {}).get("rope_theta", 1e4),
            deepstack=tuple(entries["deepstack_visual_indexes"]) if has_deepstack else (),
        )

    @property
    def run(self) -> int:
        """In patches."""
        return RUN_TOKENS * self.merge**2


class Layout(NamedTuple):
    """What the blocks know of a tile."""

    live: Array  # int32: how many patches are not padding
    angles: Array  # float32[patches, 1, D / 2]


class Qwen3Block(nnx.Module):
    def __init__(self, sizes: Qwen3Sizes) -> None:
        width, self.num_heads, self.run = sizes.width, sizes.num_heads, sizes.run
        self.attention_norm = LayerNorm("norm1", width, _EPSILON)
        self.inputs = Dense("attn.qkv", 3 * width, width)
        self.output = Dense("attn.proj", width, width)
        self.mlp_norm = LayerNorm("norm2", width, _EPSILON)
        self.up = Dense("mlp.linear_fc1", sizes.mlp_size, width)
        self.down = Dense("mlp.linear_fc2", width, sizes.mlp_size)

    def __call__(self, x: Array, layout: Layout) -> Array:
        run, heads, head_dim = self.run, self.num_heads, x.shape[1] // self.num_heads
        runs, angles = (own.reshape(-1, run, *own.shape[1:]) for own in (x, layout.angles))

        def over_runs(step: Callable[[Array, Any], Any], start: Any) -> Any:
            return lax.fori_loop(0, -(-layout.live // run), step, start)

        def project(index: Array, projected: Array) -> Array:
            own = self.inputs(self.attention_norm(runs[index])).reshape(run, 3, heads, -1)
            queries, keys = (_rotate(own[:, part], angles[index]) for part in range(2))
            parts = jnp.stack([queries, keys, own[:, 2]]).swapaxes(1, 2)
            return projected.at[index].set(parts.astype(projected.dtype))

        blank = jnp.zeros((len(runs), 3, heads, run, head_dim), self.inputs.dtype)
        projected = over_runs(project, blank)

        def attend(queries: Array) -> Array:
            def add_keys(index: Array, softmax: tuple[Array, ...]) -> tuple[Array, ...]:
                (old_peak, total, weighted), (_, keys, values) = softmax, projected[index]
                is_live = index * run + jnp.arange(run)[None, None] < layout.live
                scores = product("hqd,hkd->hqk", queries, keys) * head_dim**-0.5
                scores = jnp.where(is_live, scores, _MASKED)
                peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
                weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
                return (
                    peak,
                    total * decay + weights.sum(-1, keepdims=True),
                    weighted * decay + product("hqk,hkd->hqd", weights, values),
                )

            zeros = jnp.zeros((heads, run, 1), jnp.float32)
            start = zeros + _MASKED, zeros, jnp.zeros(queries.shape, jnp.float32)
            _, total, weighted = over_runs(add_keys, start)
            return (weighted / total).swapaxes(0, 1).reshape(run, -1)

        def update(index: Array, stream: Array) -> Array:
            own = stream[index] + self.output(attend(projected[index, 0]))
            return stream.at[index].set(own + self.down(jax.nn.gelu(self.up(self.mlp_norm(own)))))

        return over_runs(update, runs).reshape(x.shape)


@jax.jit  # Traced once for all the blocks.
def _run_block(is_due: Array, block: Qwen3Block, x: Array, layout: Layout) -> Array:
    return lax.cond(is_due, lambda: block(x, layout), lambda: x)


class Merger(nnx.Module):
    """Makes a token of each square of patches. Its norm is of a patch, or of the whole square."""

    def __init__(self, sizes: Qwen3Sizes, width: int, norms_squares: bool) -> None:
        self.size = size = sizes.width * sizes.merge**2
        self.norm_size = size if norms_squares else sizes.width
        self.norm = LayerNorm("norm", self.norm_size, _EPSILON)
        self.up, self.down = Dense("linear_fc1", size, size), Dense("linear_fc2", width, size)

    def __call__(self, x: Array) -> Array:
        squares = self.norm(x.reshape(-1, self.norm_size)).reshape(-1, self.size)
        return self.down(jax.nn.gelu(self.up(squares), approximate=False))


class Qwen3Tower(Tower):
    """Its carry is the stream, and then the stream as it left each block of `deepstack`."""

    scopes = (
        ("patches", "model.visual.patch_embed."),
        ("positions", "model.visual.pos_embed."),
        ("blocks", "model.visual.blocks.{}."),
        ("merger", "model.visual.merger."),
        ("deepstack", "model.visual.deepstack_merger_list.{}."),
    )

    def __init__(self, sizes: Qwen3Sizes, width: int) -> None:
        self.sizes, patch = sizes, sizes.patch_size
        self.patches = Dense("proj", sizes.width, 3, sizes.frames, patch, patch)
        self.positions = Vectors(Parameter("weight", "weight", (sizes.num_positions, sizes.width)))
        self.blocks = nnx.List(Qwen3Block(sizes) for _ in range(sizes.num_layers))
        self.merger = Merger(sizes, width, norms_squares=False)
        self.deepstack = nnx.List(Merger(sizes, width, norms_squares=True) for _ in sizes.deepstack)

    def begin(self, *inputs: Array) -> Array:
        (pixels, levels, grid), sizes = inputs, self.sizes
        values = jax.vmap(jnp.take, (0, 1), 1)(levels, pixels.astype(jnp.int32))
        x = self.patches(jnp.tile(values, (1, 1, sizes.frames)).reshape(len(pixels), -1))
        x += self._stretched_positions(_places(len(x), grid[1], sizes.merge), grid * sizes.merge)
        return jnp.pad(x[:, None], ((0, 0), (0, len(sizes.deepstack)), (0, 0)))

    def advance(self, carry: Array, first: Array, end: Array, *inputs: Array) -> Array:
        (*_, grid), sizes = inputs, self.sizes
        pairs = sizes.width // sizes.num_heads // 4
        frequencies = jnp.float32(sizes.theta ** -(np.arange(pairs) / pairs))[None, None]
        angles = _places(len(carry), grid[1], sizes.merge)[:, :, None] * frequencies
        layout = Layout(grid.prod() * sizes.merge**2, angles.reshape(len(carry), 1, -1))
        x, *kept = jnp.unstack(carry, axis=1)
        for index, block in enumerate(self.blocks):
            is_due = (first <= index) & (index < end)
            x = _run_block(is_due, block, x, layout)
            if index in sizes.deepstack:
                place = sizes.deepstack.index(index)
                kept[place] = jnp.where(is_due, x, kept[place])
        return jnp.stack([x, *kept], axis=1)

    def finish(self, carry: Array) -> Array:
        mergers = enumerate([self.merger, *self.deepstack])
        return jnp.stack([merger(carry[:, place]) for place, merger in mergers], axis=1)

    def _stretched_positions(self, places: Array, shape: Array) -> Array:
        """The square of learnt embeddings, interpolated so that its corners are the picture's."""
        side = math.isqrt(self.sizes.num_positions)
        table = self.positions.only[: side**2].reshape(side, side, -1)
        at = jnp.minimum(places * (side - 1) / jnp.maximum(shape - 1, 1)[None], side - 1)
        low = at.astype(jnp.int32)
        taps = (low, 1 - (at - low)), (jnp.minimum(low + 1, side - 1), at - low)
        corners = [
            table[rows[:, 0], columns[:, 1]].astype(jnp.float32) * down[:, :1] * across[:, 1:]
            for rows, down in taps
            for columns, across in taps
        ]
        return sum(corners[1:], corners[0])


def _places(count: int, columns: Array, merge: int) -> Array:
    """Each patch's row and column. They come a token's square at a time, `columns` to a row."""
    token, within = jnp.divmod(jnp.arange(count), merge**2)
    square = jnp.stack(jnp.divmod(token, columns), axis=1)
    return square * merge + jnp.stack(jnp.divmod(within, merge), axis=1)


def _rotate(heads: Array, angles: Array) -> Array:
    (first, second), cos, sin = jnp.split(heads, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@dataclass(frozen=True, kw_only=True)
class Qwen3Vision(Vision):
    model_types = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
    has_positions = True

    encoder: Qwen3Sizes
    width: int

    @classmethod
    def read(cls, config_json: Options, settings: Options, spec: ModelSpec) -> Self:
        encoder = Qwen3Sizes.read(config_json)
        added = len(encoder.deepstack)
        in_order = tuple(n for n in range(encoder.num_layers) if n in encoder.deepstack)
        if encoder.deepstack != in_order or added >= spec.num_layers:
            raise StartupError(
                "config.json: deepstack_visual_indexes must list blocks of the tower in order, "
                "and fewer than the decoder has"
            )
        fixed = {
            "patch_size": encoder.patch_size,
            "merge_size": encoder.merge,
            "temporal_patch_size": encoder.frames,
            "do_resize": True,
        }
        for key, value in fixed.items():
            if settings.get(key, value) != value:
                raise StartupError(f"the image processor's {key} must be {value}")
        token_pixels = (encoder.patch_size * encoder.merge) ** 2
        least, most = _pixel_range(settings)
        sizes = _buckets(-(-most // (token_pixels * RUN_TOKENS)) * encoder.run, encoder.run)
        usual = 151655 if config_json["model_type"].startswith("qwen3_vl") else 248056
        token = config_json.get("image_token_id", usual)
        preprocessor = Qwen3Preprocessor(
            settings=settings | fixed | {"min_pixels": least, "max_pixels": most},
            placeholder_id=token,
            image_token_id=token,
            sizes=sizes,
        )
        return cls(
            preprocessor=preprocessor,
            sizes=sizes,
            added_layers=tuple(range(1, 1 + added)),
            num_stages=encoder.num_layers,
            encoder=encoder,
            width=spec.hidden_size,
        )

    def tower(self) -> Tower:
        return Qwen3Tower(self.encoder, self.width)

    def blank_inputs(self, size: int) -> tuple[np.ndarray, ...]:
        pixels = np.zeros((size, 3, self.encoder.patch_size**2), np.uint8)
        return pixels, np.zeros((3, 256), np.float32), np.ones(2, np.int32)

    def num_tokens(self, size: int) -> int:
        return size // self.encoder.merge**2

    def activation_bytes(self, size: int) -> int:
        own, outputs = self.encoder, 1 + len(self.added_layers)
        per_patch = (8 + 3 * outputs) * own.width + 3 * (1 + own.frames) * own.patch_size**2
        whole = size * per_patch + 2 * self.num_tokens(size) * outputs * self.width
        return 4 * whole + working_bytes(own.run, own.width, own.mlp_size, own.num_heads)

    def carry_shape(self, size: int) -> tuple[int, ...]:
        return size, 1 + len(self.added_layers), self.encoder.width

    def tensor_names(self, tensor: str) -> tuple[str, ...]:
        return tensor, tensor.removeprefix("model.")


def _pixel_range(settings: Options) -> tuple[int, int]:
    def given(name: str, edge: str, default: int) -> int:
        value = settings.get(name) or size.get(edge) or size.get(name) or default
        return _positive(value, f"the image processor's {name}")

    if not isinstance(size := settings.get("size") or {}, dict):
        raise StartupError("the image processor's size must have shortest_edge and longest_edge")
    most = given("max_pixels", "longest_edge", 28 * 28 * 1280)  # The defaults are transformers'.
    return min(given("min_pixels", "shortest_edge", 56 * 56), most), most


def _buckets(largest: int, run: int) -> tuple[int, ...]:
    smaller = (run * 8**power for power in range(8))
    return *(size for size in smaller if size < largest), largest


def _positive(value: Any, name: str) -> int:
    if not (is_integer(value) and value > 0):
        raise StartupError(f"{name} must be a positive integer, not {brief(value)}")
    return value
