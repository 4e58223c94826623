"""Mistral: Llama, whose layers may all see only a window. Ministral 3 sharpens its late queries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama


class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    config_class = "MistralConfig"
    ignored_tensors: ClassVar[tuple[str, ...]] = ()
    has_windows = True


class SharpenedAttention(Attention):
    """Its queries grow with the logarithm of how many `spans` of positions lie before them."""

    def __init__(self, spec: "Ministral3", index: int, input_size: int | None) -> None:
        super().__init__(spec.hidden_size, spec.paged_kv(index), spec.rope, input_size=input_size)
        self.beta, self.span = spec.beta, spec.span

    def project(self, x: Array, context: ForwardContext) -> Sequence[Array]:
        queries, keys, values = super().project(x, context)
        growth = 1 + self.beta * jnp.log1p((context.positions // self.span).astype(jnp.float32))
        return (queries * growth[:, None]).astype(queries.dtype), keys, values


@dataclass(frozen=True, kw_only=True)
class Ministral3(Mistral):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    config_class = "Ministral3Config"

    beta: float
    span: int

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        rope = config.within("rope_parameters")
        is_sharpened = rope.entries.get("llama_4_scaling_beta") != 0
        return super().read_fields(config) | {
            "beta": rope.positive("llama_4_scaling_beta") if is_sharpened else 0,
            "span": rope.count("original_max_position_embeddings"),
        }

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        return SharpenedAttention(self, index, input_size)


class Mistral3(Mistral):
    """The text half of a checkpoint that also takes images, such as Mistral Small 3.1."""

    model_type = "mistral3"
    architecture = "Mistral3ForConditionalGeneration"
    hub_prefix, head_prefix = "language_model.model.", "language_model."
    module_prefix = "model.language_model."
    ignored_tensors = (
        *("vision_tower.", "multi_modal_projector."),
        *("model.vision_tower.", "model.multi_modal_projector."),
    )
    text_type: ClassVar[str] = "mistral"

    @classmethod
    def describes(cls, config_json: Options) -> bool:
        text = config_json.get("text_config")
        is_own = isinstance(text, dict) and text.get("model_type", "mistral") == cls.text_type
        return is_own and super().describes(config_json)


class Ministral3WithVision(Mistral3, Ministral3):
    """The same around Ministral 3, as Devstral 2 is."""

    text_type = "ministral3"
