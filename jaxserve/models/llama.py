"""Llama: a norm before attention, a norm before a gated MLP, and RoPE. Many families vary it."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block
from jaxserve.layers.embedding import EmbeddingAndHead
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.moe import MoE
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.residual import Residual
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import LayerKV

MTP_PREFIX = "model.mtp_layers."
"""Of the tensors of a head for multi-token prediction, which only a drafter loads."""


class LlamaBlock(Block):
    def __init__(self, spec: "Llama", attention: Attention, mlp: GatedMLP | MoE) -> None:
        self.attention_norm = spec.norm("attention_norm", "input_layernorm")
        self.attention = attention
        self.mlp_norm = spec.norm("mlp_norm", "post_attention_layernorm")
        self.mlp = mlp

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        stream, normed = self.attention_norm.add(x, context.live)
        return self.after_norm(stream, normed, kv, context)

    def after_norm(
        self, stream: Array, normed: Array, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        """The rest of the block. An EAGLE head enters here, with an input of its own."""
        attended, kv = self.attention(normed, kv, context)
        stream, normed = self.mlp_norm.add(attended.added_to(stream), context.live)
        return self.mlp(normed, context).added_to(stream), kv


@dataclass(frozen=True, kw_only=True)
class Llama(ModelSpec):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    config_class = "LlamaConfig"
    implemented: ClassVar[Options] = {"hidden_act": "silu", "attention_bias": False}
    ignored_tensors: ClassVar[tuple[str, ...]] = (MTP_PREFIX,)
    has_windows: ClassVar[bool] = False

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        sizes, rope = config.sizes(), config.rope()
        if any(sizes["windows"]) and not cls.has_windows:
            if config.entries.get("use_sliding_window") is not False:
                config.refuse_others({"sliding_window": None})
            sizes["windows"] = (None,) * sizes["num_layers"]
        length = rope.stretch(config.count("max_position_embeddings"))
        return sizes | {"rope": rope, "max_positions": length}

    def block(self, index: int) -> Block:
        return LlamaBlock(self, self.attention(index), self.mlp(index))

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        return Attention(self.hidden_size, self.paged_kv(index), self.rope, input_size=input_size)

    def mlp(self, index: int) -> GatedMLP | MoE:
        return GatedMLP(self.hidden_size, self.mlp_size)

    def norm(self, name: str, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, module, size or self.hidden_size, self.norm_epsilon)

    def embedding_and_head(self) -> EmbeddingAndHead:
        norm = self.norm("final_norm", "norm")
        return EmbeddingAndHead(self.vocab_size, self.hidden_size, norm, self.tied_embeddings)
