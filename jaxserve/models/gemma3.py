"""Gemma 3: a norm on both sides of each sublayer, and windowed layers with a RoPE of their own."""

from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block
from jaxserve.layers.embedding import EmbeddingAndHead, LogitScaling
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.residual import Residual
from jaxserve.layers.rope import Rope
from jaxserve.models.config_json import ANY, FULL, WINDOWED, ConfigJson, Options
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import LayerKV


class GemmaBlock(Block):
    def __init__(self, spec: "Gemma3", attention: Attention, mlp_size: int) -> None:
        self.attention_norm = spec.norm("attention_norm", "input_layernorm")
        self.attention = attention
        self.attention_output_norm = spec.norm("attention_output_norm", "post_attention_layernorm")
        self.mlp_norm = spec.norm("mlp_norm", "pre_feedforward_layernorm")
        self.mlp = GatedMLP(spec.hidden_size, mlp_size, "gelu")
        self.mlp_output_norm = spec.norm("mlp_output_norm", "post_feedforward_layernorm")

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        live = context.live
        stream, normed = self.attention_norm.add(x, live)
        attended, kv = self.attention(normed, kv, context)
        x = Residual(stream, self.attention_output_norm(attended.alone(), live))
        stream, normed = self.mlp_norm.add(x, live)
        fed = self.feed_forward(stream, normed, context)
        return Residual(stream, self.mlp_output_norm(fed, live)), kv

    def feed_forward(self, stream: Array, normed: Array, context: ForwardContext) -> Array:
        return self.mlp(normed, context).alone()


@dataclass(frozen=True, kw_only=True)
class Gemma3(ModelSpec):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    config_class = "Gemma3TextConfig"
    implemented: ClassVar[Options] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "final_logit_softcapping": ANY,
    }

    attention_scale: float
    window_rope: Rope
    logit_scaling: LogitScaling

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return config.sizes() | {
            "attention_scale": config.positive("query_pre_attn_scalar") ** -0.5,
            "rope": config.rope(FULL),
            "window_rope": config.rope(WINDOWED),
            "max_positions": config.count("max_position_embeddings"),  # Its scaling is counted.
            "logit_scaling": LogitScaling(soft_cap=config.optional("final_logit_softcapping")),
        }

    def block(self, index: int) -> GemmaBlock:
        return GemmaBlock(self, self.attention(index), self.mlp_size)

    def attention(self, index: int) -> Attention:
        cache = self.paged_kv(index)
        return Attention(
            self.hidden_size,
            cache,
            self.window_rope if cache.window else self.rope,
            scale=self.attention_scale,
            head_norms=(
                self.norm("query_norm", "self_attn.q_norm", self.head_dim),
                self.norm("key_norm", "self_attn.k_norm", self.head_dim),
            ),
        )

    def norm(self, name: str, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, module, size or self.hidden_size, self.norm_epsilon, offset=1)

    def embedding_and_head(self) -> EmbeddingAndHead:
        width, norm = self.hidden_size, self.norm("final_norm", "norm")
        return EmbeddingAndHead(
            self.vocab_size, width, norm, self.tied_embeddings, width**0.5, self.logit_scaling
        )


class Gemma3WithVision(Gemma3):
    """The text half of a checkpoint that also takes images."""

    model_type = "gemma3"
    architecture = "Gemma3ForConditionalGeneration"
    implemented: ClassVar[Options] = Gemma3.implemented | {"final_logit_softcapping": None}
    hub_prefix, head_prefix = "language_model.model.", "language_model."
    module_prefix = "model.language_model."
    ignored_tensors = (
        *("vision_tower.", "multi_modal_projector."),
        *("model.vision_tower.", "model.multi_modal_projector."),
    )
