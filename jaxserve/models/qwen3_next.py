"""Qwen3-Next and Qwen3.5 to 3.8: three layers of Gated DeltaNet to each of gated attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.cache.spec import RecurrentState
from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.linear import Linear, column_parallel, row_parallel
from jaxserve.layers.mlp import MLP, GatedMLP
from jaxserve.layers.moe import Experts, Mixture, MoE, Router
from jaxserve.layers.norm import RMSNorm, UnscaledNorm
from jaxserve.layers.parameter import Parameter, Stored, side_by_side
from jaxserve.layers.recurrence import CHANNELS, Convolution, Decay, Recurrent
from jaxserve.layers.residual import Update
from jaxserve.models.config_json import ANY, FULL, ConfigJson, Options
from jaxserve.models.llama import Llama, LlamaBlock
from jaxserve.models.spec import Mtp
from jaxserve.ops.interface import LayerKV, Writes

_MODULE = "linear_attn"


class GatedDeltaNet(Recurrent):
    """Each head's matrix decays, and is then corrected toward giving the value for the key."""

    def __init__(self, width: int, cache: RecurrentState, epsilon: float) -> None:
        def matrix(name: str, part: str, outputs: int) -> Parameter:
            return column_parallel(
                f"state_{name}", f"{_MODULE}.in_proj_{part}.weight", outputs, width
            )

        self.cache, heads = cache, cache.value_heads
        keys, values = cache.key_heads * cache.key_dim, heads * cache.value_dim
        self.inputs = Linear(
            matrix("query", "qkv", keys),
            matrix("key", "qkv", keys),
            matrix("value", "qkv", values),
            matrix("gate", "z", values),
        )
        gates = matrix("rate", "b", heads), matrix("step", "a", heads)
        self.gates = Linear(*(replace(own, may_be_quantised=False) for own in gates))
        self.convolution = Convolution(
            f"{_MODULE}.conv1d", cache.taps, silu=True, query=keys, key=keys, value=values
        )
        self.unit = UnscaledNorm(cache.key_dim, 1e-6 / cache.key_dim)
        self.decay = Decay(_MODULE, heads)
        self.norm = RMSNorm("state_norm", f"{_MODULE}.norm", cache.value_dim, epsilon)
        self.output = Linear(
            row_parallel("state_output", f"{_MODULE}.out_proj.weight", width, values)
        )

    def __call__(self, x: Array, state: Any, context: ForwardContext) -> tuple[Update, Any]:
        with jax.named_scope("qkv"):
            (*projected, gate), (rates, steps) = self.inputs(x, context), self.gates(x, context)
        (queries, keys, values), state = self.convolution(projected, state, context)
        # An RMS norm leaves a length of root K. Keys are to have 1, and queries its inverse.
        size, live = self.cache.key_dim, context.live
        queries = self.unit.of_heads(queries, live).astype(jnp.float32) / size
        keys = self.unit.of_heads(keys, live).astype(jnp.float32) * size**-0.5
        writes = Writes(
            keys, values, self.decay(steps)[1], jax.nn.sigmoid(rates.astype(jnp.float32))
        )
        read, state = self.scan(queries, writes, state, context)
        gated = self.norm.of_heads(read, live) * jax.nn.silu(gate.astype(jnp.float32))
        return self.output.update(gated, context, "attention_output"), state


class GatedAttention(Attention):
    """A sigmoid of a fourth product scales what it attends."""

    def projections(self, inputs: int) -> list[Parameter]:
        query, *others = super().projections(inputs)
        return [query, *others, replace(query, name="attention_gate")]

    def attend(
        self, projected: Sequence[Array], kv: LayerKV, context: ForwardContext
    ) -> tuple[Array, LayerKV]:
        attended, kv = super().attend(projected[:3], kv, context)
        return attended * jax.nn.sigmoid(projected[3].astype(jnp.float32)), kv


class SharedExpert(GatedMLP):
    """Each token weighs it by a sigmoid."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__(width, size, module="mlp.shared_expert", prefix="shared_")
        tensor = "mlp.shared_expert_gate.weight"
        self.weight = Linear(Parameter("shared_weight", tensor, (1, width), takes_lora=True))

    def hidden(self, x: Array, context: ForwardContext) -> Array:
        (weight,) = self.weight(x, context)
        return super().hidden(x, context) * jax.nn.sigmoid(weight.astype(jnp.float32))


@dataclass(frozen=True, kw_only=True)
class Qwen35(Llama):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    config_class = "Qwen3_5TextConfig"
    implemented: ClassVar[Options] = Llama.implemented | {
        "partial_rotary_factor": ANY,
        "attn_output_gate": True,
        "mtp_use_dedicated_embeddings": False,
    }
    ignored_tensors: ClassVar[tuple[str, ...]] = ("mtp.",)
    has_experts: ClassVar[bool] = False

    layer_types: tuple[str, ...]
    state: RecurrentState
    mixture: Mixture | None
    shared_size: int

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        if config.entries.get("output_gate_type") != "swish":  # Another name for the same.
            config.refuse_others({"output_gate_type": "silu"})
        mixture, shared_size = None, 0
        if cls.has_experts:
            config.refuse_others({"mlp_only_layers": [], "decoder_sparse_step": 1})
            mixture = config.mixture("moe_intermediate_size", "num_experts")
            mixture = mixture._replace(renormalize=config.entries.get("norm_topk_prob", True))
            shared_size = config.count("shared_expert_intermediate_size")
        size = shared_size or config.count("intermediate_size")
        return super().read_fields(
            config.with_entries(layer_types=None, intermediate_size=size)
        ) | {
            "layer_types": config.layer_types(FULL, "linear_attention"),
            "state": _read_state(config),
            "mixture": mixture,
            "shared_size": shared_size,
        }

    def block(self, index: int) -> LlamaBlock:
        if self.layer_types[index] == FULL:
            return LlamaBlock(self, self.attention(index), self.mlp(index))
        mixer = GatedDeltaNet(self.hidden_size, self.state, self.norm_epsilon)
        return LlamaBlock(self, mixer, self.mlp(index))

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        head_norms = (
            self.norm("query_norm", "self_attn.q_norm", self.head_dim),
            self.norm("key_norm", "self_attn.k_norm", self.head_dim),
        )
        return GatedAttention(
            self.hidden_size, self.paged_kv(index), self.rope, head_norms=head_norms
        )

    def mlp(self, index: int) -> MLP | MoE:
        width, mixture = self.hidden_size, self.mixture
        if mixture is None:
            return super().mlp(index)
        return MoE(
            Router(width, mixture), Experts(width, mixture), SharedExpert(width, self.shared_size)
        )

    def norm(self, name: str, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, module, size or self.hidden_size, self.norm_epsilon, offset=1)

    def mtp(self) -> Mtp:
        return Mtp(
            prefix="mtp.",
            block_prefix="layers.0.",
            token_norm=self.norm("token_norm", "pre_fc_norm_embedding"),
            state_norm=self.norm("state_norm", "pre_fc_norm_hidden"),
            mix="fc",
            block=self.block(self.layer_types.index(FULL)),
            final_norm=self.norm("final_norm", "norm"),
        )

    def hub_tensors(self) -> dict[str, Stored]:
        heads, state = self.num_heads, self.state
        queries = heads * self.head_dim
        keys, values = state.key_heads * state.key_dim, state.value_heads * state.value_dim
        taps = {"query_taps": keys, "key_taps": keys, "value_taps": values}
        return (
            side_by_side(
                "self_attn.q_proj.weight", turns=heads, query=queries, attention_gate=queries
            )
            | side_by_side(f"{_MODULE}.conv1d.weight", axis=CHANNELS, **taps)
            | self.state_inputs(keys, values)
        )

    def state_inputs(self, keys: int, values: int) -> dict[str, Stored]:
        tensor = f"{_MODULE}.in_proj_qkv.weight"
        return side_by_side(tensor, state_query=keys, state_key=keys, state_value=values)


class Qwen35MoE(Qwen35):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    config_class = "Qwen3_5MoeTextConfig"
    implemented: ClassVar[Options] = Qwen35.implemented | {"norm_topk_prob": True}
    has_experts = True


class Qwen35WithVision(Qwen35):
    """The text half of a checkpoint that also takes images."""

    model_type = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"
    hub_prefix = module_prefix = "model.language_model."
    ignored_tensors = ("mtp.", "model.visual.")

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return super().read_fields(config) | {"rope": config.interleaved_rope([11, 11, 10])}


class Qwen35MoEWithVision(Qwen35WithVision, Qwen35MoE):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"


class Qwen3Next(Qwen35):
    """The Hub keeps a recurrent layer's inputs in two tensors, one key head after another."""

    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    config_class = "Qwen3NextConfig"
    has_experts = True

    def state_inputs(self, keys: int, values: int) -> dict[str, Stored]:
        turns, heads = self.state.key_heads, self.state.value_heads
        wide = {"state_query": keys, "state_key": keys, "state_value": values, "state_gate": values}
        narrow = {"state_rate": heads, "state_step": heads}
        return {
            **side_by_side(f"{_MODULE}.in_proj_qkvz.weight", turns=turns, **wide),
            **side_by_side(f"{_MODULE}.in_proj_ba.weight", turns=turns, **narrow),
        }


def _read_state(config: ConfigJson) -> RecurrentState:
    key_heads, heads, key_dim, value_dim, taps = (
        config.count(f"linear_{name}")
        for name in (
            "num_key_heads",
            "num_value_heads",
            "key_head_dim",
            "value_head_dim",
            "conv_kernel_dim",
        )
    )
    if heads % key_heads:
        raise StartupError("config.json: linear_num_key_heads must divide linear_num_value_heads")
    channels = 2 * key_heads * key_dim + heads * value_dim
    return RecurrentState(channels, taps, key_heads, heads, key_dim, value_dim, is_delta=True)
