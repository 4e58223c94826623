"""Gemma 4: Gemma 3's block, whose full layers have fewer and larger heads.

The 26B adds experts beside each MLP. The E sizes give each block an embedding of its own, and
their last layers read the KV of earlier ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.cache.spec import PagedKV
from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.embedding import EmbeddingAndHead, LogitScaling, Table
from jaxserve.layers.linear import Linear, Vectors
from jaxserve.layers.moe import Experts, Mixture, Router
from jaxserve.layers.norm import RMSNorm, UnscaledNorm
from jaxserve.layers.parameter import Parameter, Stored, side_by_side
from jaxserve.layers.residual import Residual
from jaxserve.models.config_json import ANY, FULL, WINDOWED, ConfigJson, Options
from jaxserve.models.gemma3 import Gemma3, GemmaBlock
from jaxserve.ops.interface import LayerKV


class KeysAsValues(Attention):
    """One product gives both. They part at their norms, and only the keys turn."""

    def projections(self, inputs: int) -> list[Parameter]:
        return super().projections(inputs)[:2]

    def project(self, x: Array, context: ForwardContext) -> Sequence[Array]:
        queries, *keys = super().project(x, context)
        return queries, *keys, *keys


class ExpertBranch(nnx.Module):
    """Runs beside the dense MLP. Each has a norm of its own before they are added."""

    def __init__(self, spec: "Gemma4", mixture: Mixture) -> None:
        self.router_norm = spec.norm("router_norm", "router.norm")
        self.router = Router(spec.hidden_size, mixture)
        self.scales = Vectors(
            Parameter("expert_scale", "router.per_expert_scale", (mixture.num_experts,))
        )
        self.norm = spec.norm("expert_norm", "pre_feedforward_layernorm_2")
        self.experts = Experts(spec.hidden_size, mixture, "gelu")
        self.output_norm = spec.norm("expert_output_norm", "post_feedforward_layernorm_2")
        self.dense_norm = spec.norm("dense_output_norm", "post_feedforward_layernorm_1")

    @jax.named_scope("mlp")
    def __call__(self, stream: Array, dense: Array, context: ForwardContext) -> Array:
        live = context.live
        logits = self.router.matrix.in_float32(self.router_norm(stream, live), live)
        routing = self.router.route(logits * stream.shape[1] ** -0.5)
        routing = routing._replace(weights=routing.weights * self.scales.only[routing.experts])
        mixed = self.experts(self.norm(stream, live), routing, context).alone()
        return self.dense_norm(dense, live).astype(jnp.float32) + self.output_norm(mixed, live)

    def activation_bytes(self, itemsize: int, num_shards: int) -> int:
        return self.experts.activation_bytes(itemsize, num_shards)


class SideBranch(nnx.Module):
    """A gated MLP, whose `up` is the block's own embedding of the token."""

    def __init__(self, spec: "Gemma4") -> None:
        def matrix(name: str, module: str, *shape: int) -> Linear:
            return Linear(Parameter(name, f"{module}.weight", shape, takes_lora=True))

        self.gate = matrix("side_gate", "per_layer_input_gate", spec.side_size, spec.hidden_size)
        self.down = matrix("side_down", "per_layer_projection", spec.hidden_size, spec.side_size)
        self.norm = spec.norm("side_output_norm", "post_per_layer_input_norm")

    def __call__(self, stream: Array, context: ForwardContext) -> Array:
        assert context.side_input is not None
        (gate,) = self.gate(stream, context)
        (down,) = self.down(jax.nn.gelu(gate.astype(jnp.float32)) * context.side_input, context)
        return self.norm(down, context.live)


class Gemma4Block(GemmaBlock):
    def __init__(self, spec: "Gemma4", index: int) -> None:
        is_wide = spec.has_wide_mlps and spec.layers[index].source is not None
        super().__init__(spec, spec.attention(index), spec.mlp_size * (2 if is_wide else 1))
        self.experts = nnx.data(spec.mixture and ExpertBranch(spec, spec.mixture))
        self.side = nnx.data(SideBranch(spec) if spec.side_size else None)
        self.scale = Vectors(Parameter("scale", "layer_scalar", (1,), is_buffer=True))

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        x, kv = super().__call__(x, kv, context)
        stream = x.total()
        if self.side:
            stream += self.side(stream, context)
        return Residual(stream * self.scale.only[None]), kv

    def feed_forward(self, stream: Array, normed: Array, context: ForwardContext) -> Array:
        dense = super().feed_forward(stream, normed, context)
        return self.experts(stream, dense, context) if self.experts else dense


class WithSideInputs(EmbeddingAndHead):
    """Each block's is a mean of a row of a second table, and a projection of the embedding."""

    def __init__(self, spec: "Gemma4") -> None:
        width, norm = spec.hidden_size, spec.norm("final_norm", "norm")
        super().__init__(
            spec.vocab_size, width, norm, spec.tied_embeddings, width**0.5, spec.logit_scaling
        )
        self.size, self.total = spec.side_size, spec.num_layers * spec.side_size
        self.table = Table(
            "side_embedding", "embed_tokens_per_layer.weight", spec.vocab_size, self.total
        )
        tensor = "per_layer_model_projection.weight"
        self.projection = Linear(Parameter("side_projection", tensor, (self.total, width)))
        self.side_norm = spec.norm("side_norm", "per_layer_projection_norm", self.size)

    def side_inputs(self, token_ids: Array, stream: Array, live: Array) -> Sequence[Array]:
        projected = self.projection.in_float32(stream, live) * stream.shape[1] ** -0.5
        both = (
            self.side_norm.of_heads(projected, live) + self.table.rows(token_ids) * self.size**0.5
        )
        return jnp.split(both * 0.5**0.5, self.total // self.size, axis=1)

    def activation_bytes(self) -> int:
        return 12 * self.total


@dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma3):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    config_class = "Gemma4TextConfig"
    implemented: ClassVar[Options] = Gemma3.implemented | {
        "use_bidirectional_attention": "vision",  # Text is causal all the same.
        "per_layer_config": ANY,
    }

    layers: tuple[PagedKV, ...]
    keys_are_values: bool
    """In the full layers."""
    has_wide_mlps: bool
    """Twice as wide, in the layers that keep no KV."""
    mixture: Mixture | None
    side_size: int

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        entries, sizes = config.entries, config.sizes()
        if side_size := config.count("hidden_size_per_layer_input", least=0):
            config.refuse_others({"vocab_size_per_layer_input": sizes["vocab_size"]})
        keys = "moe_intermediate_size", "num_experts", "top_k_experts"
        return sizes | {
            "attention_scale": 1.0,
            "rope": config.rope(FULL),
            "window_rope": config.rope(WINDOWED),
            "max_positions": config.count("max_position_embeddings"),
            "logit_scaling": LogitScaling(soft_cap=config.optional("final_logit_softcapping")),
            "layers": _read_layers(config, sizes["windows"]),
            "keys_are_values": entries["attention_k_eq_v"],
            "has_wide_mlps": entries["use_double_wide_mlp"],
            "mixture": config.mixture(*keys) if entries["enable_moe_block"] else None,
            "side_size": side_size,
        }

    def block(self, index: int) -> Gemma4Block:
        return Gemma4Block(self, index)

    def attention(self, index: int) -> Attention:
        cache = self.layers[index]
        norms = (
            self.norm("query_norm", "self_attn.q_norm", cache.head_dim),
            self.norm("key_norm", "self_attn.k_norm", cache.head_dim),
            UnscaledNorm(cache.head_dim, self.norm_epsilon),
        )
        kind = KeysAsValues if self.keys_are_values and not cache.window else Attention
        rope = self.window_rope if cache.window else self.rope
        own = norms if cache.source is None else norms[:1]
        return kind(self.hidden_size, cache, rope, scale=self.attention_scale, head_norms=own)

    def norm(self, name: str, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, module, size or self.hidden_size, self.norm_epsilon)

    def embedding_and_head(self) -> EmbeddingAndHead:
        return WithSideInputs(self) if self.side_size else super().embedding_and_head()

    def hub_tensors(self) -> dict[str, Stored]:
        size = self.mixture.size if self.mixture else 0
        return side_by_side("experts.gate_up_proj", expert_gate=size, expert_up=size) | {
            "expert_down": Stored("experts.down_proj"),
            "router": Stored("router.proj.weight"),
            "router_norm": Stored("router.scale"),
        }

    def unused_tensors(self) -> tuple[str, ...]:
        """The Hub has keys' and values' tensors even for the layers that read another's."""
        readers = [index for index, cache in enumerate(self.layers) if cache.source is not None]
        spare = (f"{self.hub_prefix}layers.{n}.self_attn.{side}_" for n in readers for side in "kv")
        return *self.ignored_tensors, *spare


class Gemma4WithVision(Gemma4):
    """The text half of a checkpoint that also takes images or sound."""

    model_type = "gemma4"
    architecture = "Gemma4ForConditionalGeneration"
    hub_prefix = module_prefix = "model.language_model."
    ignored_tensors = (
        *("model.vision_tower.", "model.embed_vision."),
        *("model.audio_tower.", "model.embed_audio."),
    )


def _read_layers(config: ConfigJson, windows: Sequence[int | None]) -> tuple[PagedKV, ...]:
    """A layer that keeps no KV reads that of the last one like it that does."""
    layers: list[PagedKV] = []
    num_keeping = len(windows) - config.count("num_kv_shared_layers", least=0)
    for index, window in enumerate(windows):
        sizes = config.of_layer(index, "num_attention_heads", "num_key_value_heads", "head_dim")
        cache = PagedKV(sizes[0], sizes[1], sizes[2], window)
        if index >= num_keeping:
            if not (alike := [n for n in range(num_keeping) if layers[n] == cache]):
                raise StartupError(f"config.json: num_kv_shared_layers leaves layer {index} no KV")
            cache = replace(cache, source=alike[-1])
        layers.append(cache)
    return tuple(layers)
