"""Phi-3 and Phi-4: Llama, stored with fused matrices. Some have partial RoPE, or LongRoPE."""

from typing import ClassVar

from jaxserve.layers.parameter import Stored, side_by_side
from jaxserve.models.config_json import ANY, Options
from jaxserve.models.llama import Llama


class Phi3(Llama):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    config_class = "Phi3Config"
    implemented: ClassVar[Options] = Llama.implemented | {
        "partial_rotary_factor": ANY,
        "lm_head_bias": False,
    }
    ignored_tensors = ()
    has_windows = True

    def hub_tensors(self) -> dict[str, Stored]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        attention = side_by_side("self_attn.qkv_proj.weight", query=queries, key=keys, value=keys)
        mlp = side_by_side("mlp.gate_up_proj.weight", gate=self.mlp_size, up=self.mlp_size)
        return attention | mlp
