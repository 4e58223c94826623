"""LFM2: Llama's block, in most of whose layers a gated short convolution stands for attention."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.cache.spec import RecurrentState
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Linear, column_parallel, row_parallel
from jaxserve.layers.parameter import Stored, side_by_side
from jaxserve.layers.recurrence import Convolution, Recurrent
from jaxserve.layers.residual import Update
from jaxserve.models.config_json import FULL, ConfigJson, Options
from jaxserve.models.llama import Llama, LlamaBlock

_INPUTS = "input_gate", "output_gate", "state_value"
_MODULES = {
    "final_norm": "embedding_norm",
    "attention_norm": "operator_norm",
    "mlp_norm": "ffn_norm",
    "output": "self_attn.out_proj",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}


class ShortConvolution(Recurrent):
    """`output(C * convolution(B * x))`, where B, C and x are products of its input."""

    def __init__(self, width: int, taps: int) -> None:
        self.cache = RecurrentState(width, taps)
        self.inputs = Linear(
            *(column_parallel(name, "conv.in_proj.weight", width, width) for name in _INPUTS)
        )
        self.convolution = Convolution("conv.conv", taps, silu=False, value=width)
        self.output = Linear(row_parallel("state_output", "conv.out_proj.weight", width, width))

    def __call__(self, x: Array, state: Any, context: ForwardContext) -> tuple[Update, Any]:
        with jax.named_scope("qkv"):
            input_gate, output_gate, values = self.inputs(x, context)
        [mixed], state = self.convolution([input_gate.astype(jnp.float32) * values], state, context)
        return self.output.update(output_gate * mixed, context, "attention_output"), state


@dataclass(frozen=True, kw_only=True)
class Lfm2(Llama):
    model_type = "lfm2"
    architecture = "Lfm2ForCausalLM"
    config_class = "Lfm2Config"
    implemented: ClassVar[Options] = {
        "conv_bias": False,
        "block_use_swiglu": True,
        "use_pos_enc": True,
    }
    ignored_tensors = ()

    layer_types: tuple[str, ...]
    taps: int

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        usual = config.with_entries(
            layer_types=None,
            intermediate_size=_mlp_size(config),
            rms_norm_eps=config.positive("norm_eps"),
        )
        return super().read_fields(usual) | {
            "layer_types": config.layer_types(FULL, "conv"),
            "taps": config.count("conv_L_cache"),
        }

    def block(self, index: int) -> LlamaBlock:
        if self.layer_types[index] == FULL:
            return LlamaBlock(self, self.attention(index), self.mlp(index))
        return LlamaBlock(self, ShortConvolution(self.hidden_size, self.taps), self.mlp(index))

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        head_norms = (
            self.norm("query_norm", "self_attn.q_layernorm", self.head_dim),
            self.norm("key_norm", "self_attn.k_layernorm", self.head_dim),
        )
        return Attention(self.hidden_size, self.paged_kv(index), self.rope, head_norms=head_norms)

    def hub_tensors(self) -> dict[str, Stored]:
        renamed = {name: Stored(f"{module}.weight") for name, module in _MODULES.items()}
        return renamed | side_by_side(
            "conv.in_proj.weight", **dict.fromkeys(_INPUTS, self.hidden_size)
        )


def _mlp_size(config: ConfigJson) -> int:
    """The config may state that of an ungated MLP with as many parameters."""
    size = config.count("intermediate_size")
    if not config.entries["block_auto_adjust_ff_dim"]:
        return size
    size = int(config.positive("block_ffn_dim_multiplier") * (2 * size // 3))
    return size + -size % config.count("block_multiple_of")
