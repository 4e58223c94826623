"""Gemma 3: a norm on both sides of each sublayer, and windowed layers with a RoPE of their own."""

from dataclasses import dataclass
from typing import ClassVar

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block
from jaxserve.layers.embedding import EmbeddingAndHead
from jaxserve.layers.mlp import GatedMLP
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.residual import Residual
from jaxserve.layers.rope import Rope
from jaxserve.models.config_json import FULL, WINDOWED, ConfigJson, Options
from jaxserve.models.spec import ModelSpec
from jaxserve.ops.interface import LayerKV


class Gemma3Block(Block):
    def __init__(self, spec: "Gemma3", index: int) -> None:
        cache = spec.paged_kv(index)
        self.attention_norm = spec.norm("attention_norm", "input_layernorm")
        self.attention = Attention(
            spec.hidden_size,
            cache,
            spec.window_rope if cache.window else spec.rope,
            scale=spec.attention_scale,
            head_norms=(
                spec.norm("query_norm", "self_attn.q_norm", spec.head_dim),
                spec.norm("key_norm", "self_attn.k_norm", spec.head_dim),
            ),
        )
        self.attention_output_norm = spec.norm("attention_output_norm", "post_attention_layernorm")
        self.mlp_norm = spec.norm("mlp_norm", "pre_feedforward_layernorm")
        self.mlp = GatedMLP(spec.hidden_size, spec.mlp_size, "gelu")
        self.mlp_output_norm = spec.norm("mlp_output_norm", "post_feedforward_layernorm")

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        live = context.live
        stream, normed = self.attention_norm.add(x, live)
        attended, kv = self.attention(normed, kv, context)
        x = Residual(stream, self.attention_output_norm(attended.alone(), live))
        stream, normed = self.mlp_norm.add(x, live)
        return Residual(stream, self.mlp_output_norm(self.mlp(normed, context).alone(), live)), kv


@dataclass(frozen=True, kw_only=True)
class Gemma3(ModelSpec):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    config_class = "Gemma3TextConfig"
    implemented: ClassVar[Options] = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
    }

    attention_scale: float
    window_rope: Rope

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return config.sizes() | {
            "attention_scale": config.positive("query_pre_attn_scalar") ** -0.5,
            "rope": config.rope(FULL),
            "window_rope": config.rope(WINDOWED),
            "max_positions": config.count("max_position_embeddings"),  # Its scaling is counted.
        }

    def block(self, index: int) -> Gemma3Block:
        return Gemma3Block(self, index)

    def norm(self, name: str, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, module, size or self.hidden_size, self.norm_epsilon, offset=1)

    def embedding_and_head(self) -> EmbeddingAndHead:
        width, norm = self.hidden_size, self.norm("final_norm", "norm")
        return EmbeddingAndHead(self.vocab_size, width, norm, self.tied_embeddings, width**0.5)


class Gemma3WithVision(Gemma3):
    """The text half of a checkpoint that also takes images."""

    model_type = "gemma3"
    architecture = "Gemma3ForConditionalGeneration"
    hub_prefix = "language_model."
    module_prefix = "model.language_model."
    ignored_tensors = (
        *("vision_tower.", "multi_modal_projector."),
        *("model.vision_tower.", "model.multi_modal_projector."),
    )
