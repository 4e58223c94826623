"""Gemma 2: Gemma 3's block, with one RoPE, and a soft cap on the scores in place of QK norms."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxserve.layers.attention import Attention
from jaxserve.layers.embedding import LogitScaling
from jaxserve.models.config_json import ANY, ConfigJson, Options
from jaxserve.models.gemma3 import Gemma3


@dataclass(frozen=True, kw_only=True)
class Gemma2(Gemma3):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    config_class = "Gemma2Config"
    implemented: ClassVar[Options] = Gemma3.implemented | {"attn_logit_softcapping": ANY}

    soft_cap: float | None

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        rope = config.rope()
        return config.sizes() | {
            "attention_scale": config.positive("query_pre_attn_scalar") ** -0.5,
            "rope": rope,
            "window_rope": rope,
            "max_positions": rope.stretch(config.count("max_position_embeddings")),
            "soft_cap": config.optional("attn_logit_softcapping"),
            "logit_scaling": LogitScaling(soft_cap=config.optional("final_logit_softcapping")),
        }

    def attention(self, index: int) -> Attention:
        cache = replace(self.paged_kv(index), soft_cap=self.soft_cap)
        return Attention(self.hidden_size, cache, self.rope, scale=self.attention_scale)
