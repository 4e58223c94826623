"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from typing import ClassVar

from jaxserve.layers.attention import Attention
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama


class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    config_class = "Qwen2Config"
    implemented: ClassVar[Options] = {"hidden_act": "silu"}
    has_windows = True

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        cache = self.paged_kv(index)
        return Attention(self.hidden_size, cache, self.rope, has_bias=True, input_size=input_size)


class MiMo(Qwen2):
    """The same, with a head for multi-token prediction in its checkpoint."""

    model_type = "mimo"
    architecture = "MiMoForCausalLM"


class Qwen25VL(Qwen2):
    """The text half of a checkpoint that also takes images."""

    model_type = "qwen2_5_vl"
    architecture = "Qwen2_5_VLForConditionalGeneration"
    config_class = "Qwen2_5_VLTextConfig"
    module_prefix = "model.language_model."
    ignored_tensors = ("visual.", "model.visual.")

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        fields, text = super().read_fields(config), config.entries.get("text_config") or {}
        # Either of its two configs may tie the head.
        return fields | ({"tied_embeddings": True} if text.get("tie_word_embeddings") else {})
