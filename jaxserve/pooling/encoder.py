"""BERT, and RoBERTa and XLM-RoBERTa, which differ in their positions and their classifier."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.errors import StartupError
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.embedding import Table
from jaxserve.layers.linear import Linear, Vectors
from jaxserve.layers.norm import layer_norm
from jaxserve.layers.parameter import Parameter
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.ops.interface import AttentionOptions, LayerKV
from jaxserve.utils.checks import brief

CONFIG_CLASSES = {
    "bert": "BertConfig",
    "roberta": "RobertaConfig",
    "xlm-roberta": "XLMRobertaConfig",
}
_IMPLEMENTED = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_types: int
    max_positions: int
    norm_epsilon: float
    padding_id: int | None
    """RoBERTa's, whose positions count on from it."""

    @classmethod
    def read(cls, config_json: Options) -> Self:
        for name, value in _IMPLEMENTED.items():
            if config_json.get(name, value) != value:
                given = f"{name}={brief(config_json[name])}"
                raise StartupError(f"config.json: {given} is not implemented, only {value!r}")
        if config_json.get("quantization_config"):
            raise StartupError("a quantised checkpoint of an encoder is not implemented")
        kind = config_json["model_type"]
        heads = {"num_key_value_heads": 1}  # Not used, but checked.
        config = ConfigJson(config_json | heads, CONFIG_CLASSES[kind], {})
        padding_id = None if kind == "bert" else config.count("pad_token_id", least=0)
        skipped = 0 if padding_id is None else padding_id + 1
        if config.count("hidden_size") % config.count("num_attention_heads"):
            raise StartupError("config.json: num_attention_heads must divide hidden_size")
        return cls(
            vocab_size=config.count("vocab_size"),
            hidden_size=config.count("hidden_size"),
            mlp_size=config.count("intermediate_size"),
            num_layers=config.count("num_hidden_layers"),
            num_heads=config.count("num_attention_heads"),
            num_types=config.count("type_vocab_size"),
            max_positions=config.count("max_position_embeddings", skipped + 1) - skipped,
            norm_epsilon=config.positive("layer_norm_eps"),
            padding_id=padding_id,
        )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


def _floats(tensor: str, *shape: int) -> Parameter:
    return Parameter(tensor, tensor, shape, is_float32=True)


class LayerNorm(Vectors):
    def __init__(self, module: str, spec: EncoderSpec) -> None:
        names = f"{module}.LayerNorm.weight", f"{module}.LayerNorm.bias"
        super().__init__(*(_floats(name, spec.hidden_size) for name in names))
        self.epsilon = spec.norm_epsilon

    def __call__(self, x: Array) -> Array:
        scale, bias = self.arrays()
        return layer_norm(x, scale, bias, self.epsilon)


class Affine(nnx.Module):
    """Products with biases, of one input. The results are float32."""

    def __init__(self, outputs: int, inputs: int, *modules: str) -> None:
        matrices = (f"{module}.weight" for module in modules)
        self.product = Linear(*(Parameter(name, name, (outputs, inputs)) for name in matrices))
        self.biases = Vectors(*(_floats(f"{module}.bias", outputs) for module in modules))

    def __call__(self, x: Array, context: ForwardContext) -> tuple[Array, ...]:
        return self.biases.added_to(self.product(x, context))

    def added_to(self, stream: Array, x: Array, live: Array) -> Array:
        product = self.product
        return product.ops.add_linear(stream, x, product.weight, live) + self.biases.only[None]


class EncoderBlock(nnx.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        width, self.head_dim = spec.hidden_size, spec.head_dim
        modules = (f"attention.self.{name}" for name in ("query", "key", "value"))
        self.query_key_value = Affine(width, width, *modules)
        self.output = Affine(width, width, "attention.output.dense")
        self.attention_norm = LayerNorm("attention.output", spec)
        self.up = Affine(spec.mlp_size, width, "intermediate.dense")
        self.down = Affine(width, spec.mlp_size, "output.dense")
        self.mlp_norm = LayerNorm("output", spec)

    def __call__(self, x: Array, kv: LayerKV, context: ForwardContext) -> tuple[Array, LayerKV]:
        dtype = self.output.product.weight.dtype
        queries, *new = (
            part.astype(dtype).reshape(len(x), -1, self.head_dim)
            for part in self.query_key_value(x, context)
        )
        options = AttentionOptions(self.head_dim**-0.5, causal=False)
        attended, kv = context.attend(kv, queries, new, None, options)
        x = self.attention_norm(self.output.added_to(x, attended.reshape(x.shape), context.live))
        (hidden,) = self.up(x, context)
        hidden = 0.5 * hidden * (1 + lax.erf(hidden * 0.5**0.5))
        return self.mlp_norm(self.down.added_to(x, hidden, context.live)), kv


_run_block = jax.jit(EncoderBlock.__call__)  # Traced once for all the blocks.


class Encoder(nnx.Module):
    scopes = (("blocks", "encoder.layer.{}."),)

    def __init__(self, spec: EncoderSpec) -> None:
        width, self.padding_id = spec.hidden_size, spec.padding_id
        rows = spec.max_positions + (0 if spec.padding_id is None else spec.padding_id + 1)
        self.words = Table("words", "embeddings.word_embeddings.weight", spec.vocab_size, width)
        self.tables = Vectors(
            _floats("embeddings.position_embeddings.weight", rows, width),
            _floats("embeddings.token_type_embeddings.weight", spec.num_types, width),
        )
        self.norm = LayerNorm("embeddings", spec)
        self.blocks = nnx.List([EncoderBlock(spec) for _ in range(spec.num_layers)])

    def __call__(
        self, token_ids: Array, is_second: Array, kv: LayerKV, context: ForwardContext
    ) -> Array:
        """float32 `[T, H]`."""
        by_position, by_type = self.tables.arrays()
        positions = context.positions
        if self.padding_id is not None:  # A text may spell that token, which takes no position.
            counts = token_ids != self.padding_id
            before = jnp.cumsum(counts) - counts
            own = before - before[jnp.arange(len(positions)) - positions]
            positions = self.padding_id + jnp.where(counts, own + 1, 0)
        types = jnp.minimum(is_second.astype(jnp.int32), len(by_type) - 1)
        x = self.norm(self.words.rows(token_ids) + by_type[types] + by_position[positions])
        for block in self.blocks:
            x, kv = _run_block(block, x, kv, context)
        return x
