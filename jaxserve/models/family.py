"""How a family of models differs from Llama: in its layers, and in the names of its tensors."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from jaxserve.ops.interface import Activation

LAYER_TENSORS = {
    "attention_norm": "input_layernorm.weight",
    "query": "self_attn.q_proj.weight",
    "key": "self_attn.k_proj.weight",
    "value": "self_attn.v_proj.weight",
    "query_bias": "self_attn.q_proj.bias",
    "key_bias": "self_attn.k_proj.bias",
    "value_bias": "self_attn.v_proj.bias",
    "query_norm": "self_attn.q_norm.weight",
    "key_norm": "self_attn.k_norm.weight",
    "output": "self_attn.o_proj.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "down": "mlp.down_proj.weight",
    "router": "mlp.gate.weight",
    "expert_gate": "mlp.experts.{expert}.gate_proj.weight",
    "expert_up": "mlp.experts.{expert}.up_proj.weight",
    "expert_down": "mlp.experts.{expert}.down_proj.weight",
}
GATE_AND_UP = "mlp.experts.gate_up_proj"
_STACKED_EXPERTS = {
    "expert_gate": GATE_AND_UP,
    "expert_up": GATE_AND_UP,
    "expert_down": "mlp.experts.down_proj",
}
_OUTER_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    architecture: str
    config_class: str
    """transformers' class that knows the defaults."""
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    has_windows: bool = False
    has_experts: bool = False
    has_output_norms: bool = False
    """What attention and the MLP give is normed before it joins the residual stream."""
    norm_offset: float = 0
    """A norm multiplies by this plus its weight."""
    scales_embedding: bool = False
    """By the square root of the width."""
    activation: Activation = "silu"
    layer_tensors: Mapping[str, str] = field(default_factory=dict)
    """Where its names differ from `LAYER_TENSORS`."""
    prefix: str = ""
    module_prefix: str = "model."
    """What transformers 5's modules have in place of the Hub's `prefix + "model."`."""
    ignored_tensors: tuple[str, ...] = ()
    """Starts of names that are no part of the decoder."""

    def tensor_name(self, parameter: str, present: Container[str] = ()) -> str:
        """The Hub's name, unless the one in a `state_dict` of transformers 5 is `present`.

        On the Hub, a stack of experts is a tensor for each, and its name holds `{expert}`.
        """
        layer, _, name = parameter.rpartition(".")
        if layer:
            end = self.layer_tensors.get(name) or LAYER_TENSORS[name]
            on_hub = f"model.{layer}.{end}"
            in_module = f"{self.module_prefix}{layer}.{_STACKED_EXPERTS.get(name, end)}"
        else:
            on_hub = _OUTER_TENSORS[name]
            in_module = on_hub.replace("model.", self.module_prefix)
        return in_module if in_module in present else self.prefix + on_hub
