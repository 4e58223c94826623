"""Granite: Llama, with a multiplier on the embedding, the scores, each sublayer and the logits."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.embedding import EmbeddingAndHead, LogitScaling
from jaxserve.layers.residual import Residual, Update
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama, LlamaBlock
from jaxserve.ops.interface import LayerKV

_MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


class GraniteBlock(LlamaBlock):
    def __init__(self, spec: "Granite", index: int) -> None:
        cache, scale = spec.paged_kv(index), spec.attention_multiplier
        attention = Attention(spec.hidden_size, cache, spec.rope, scale=scale)
        super().__init__(spec, attention, spec.mlp(index))
        self.multiplier = spec.residual_multiplier

    def after_norm(
        self, stream: Array, normed: Array, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        attended, kv = self.attention(normed, kv, context)
        stream, normed = self.mlp_norm.add(self._added(attended, stream), context.live)
        return self._added(self.mlp(normed, context), stream), kv

    def _added(self, update: Update, stream: Array) -> Residual:
        return Residual(stream, update.alone().astype(jnp.float32) * self.multiplier)


@dataclass(frozen=True, kw_only=True)
class Granite(Llama):
    model_type = "granite"
    architecture = "GraniteForCausalLM"
    config_class = "GraniteConfig"
    ignored_tensors = ()

    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    """The logits are divided by it."""

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return super().read_fields(config) | {key: config.positive(key) for key in _MULTIPLIERS}

    def block(self, index: int) -> GraniteBlock:
        return GraniteBlock(self, index)

    def embedding_and_head(self) -> EmbeddingAndHead:
        return EmbeddingAndHead(
            self.vocab_size,
            self.hidden_size,
            self.norm("final_norm", "norm"),
            self.tied_embeddings,
            self.embedding_multiplier,
            LogitScaling(divisor=self.logits_scaling),
        )
