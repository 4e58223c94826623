"""Nemotron-H and Nemotron 3: blocks of one branch: Mamba-2, attention, an MLP or experts."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.cache.spec import RecurrentState
from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block
from jaxserve.layers.linear import Linear, Vectors, column_parallel, row_parallel
from jaxserve.layers.mixer import Cache, Mixer
from jaxserve.layers.mlp import MLP
from jaxserve.layers.moe import Experts, Groups, Mixture, MoE, SigmoidRouter
from jaxserve.layers.norm import UnscaledNorm
from jaxserve.layers.parameter import Parameter, Stored, side_by_side
from jaxserve.layers.recurrence import CHANNELS, Convolution, Decay, Recurrent
from jaxserve.layers.residual import Residual, Update
from jaxserve.models.config_json import FULL, ConfigJson, Options
from jaxserve.models.llama import Llama
from jaxserve.ops.interface import Writes

_MAMBA = "linear_attention"
_MODULES = {
    "embedding": "embeddings",
    "final_norm": "norm_f",
    "router": "mixer.gate",
    **{name: f"mixer.{name[0]}_proj" for name in ("query", "key", "value", "output")},
}


class Mamba2(Recurrent):
    """Its paper's x, B and C are values, keys and queries. A group of heads shares the last two."""

    def __init__(self, width: int, cache: RecurrentState, epsilon: float, has_bias: bool) -> None:
        def matrix(name: str, outputs: int) -> Parameter:
            return column_parallel(f"state_{name}", "mixer.in_proj.weight", outputs, width)

        self.cache, heads = cache, cache.value_heads
        keys, values = cache.key_heads * cache.key_dim, heads * cache.value_dim
        self.inputs = Linear(
            matrix("gate", values),
            matrix("value", values),
            matrix("key", keys),
            matrix("query", keys),
        )
        self.steps = Linear(replace(matrix("step", heads), may_be_quantised=False))
        self.convolution = Convolution(
            "mixer.conv1d",
            cache.taps,
            silu=True,
            has_bias=has_bias,
            value=values,
            key=keys,
            query=keys,
        )
        self.decay = Decay("mixer", heads)
        self.skip = Vectors(Parameter("skip", "mixer.D", (heads,), split=-1, is_float32=True))
        self.unit = UnscaledNorm(values // cache.key_heads, epsilon)
        self.scale = Vectors(Parameter("state_norm", "mixer.norm.weight", (values,), split=-1))
        self.output = Linear(row_parallel("state_output", "mixer.out_proj.weight", width, values))

    def __call__(self, x: Array, state: Any, context: ForwardContext) -> tuple[Update, Any]:
        with jax.named_scope("qkv"):
            (gate, *projected), (steps,) = self.inputs(x, context), self.steps(x, context)
        (values, keys, queries), state = self.convolution(projected, state, context)
        rates, log_decays = self.decay(steps)
        read, state = self.scan(queries, Writes(keys, values, log_decays, rates), state, context)
        read += values * self.skip.only.repeat(self.cache.value_dim)[None]
        normed = self.unit.of_heads(read * jax.nn.silu(gate.astype(jnp.float32)), context.live)
        scaled = normed.astype(jnp.float32) * self.scale.only[None]
        return self.output.update(scaled, context, "attention_output"), state


class SquaredReluMLP(MLP):
    def __init__(self, width: int, size: int, module: str, prefix: str = "") -> None:
        self.size = size
        self.up = Linear(column_parallel(f"{prefix}up", f"{module}.up_proj.weight", size, width))
        self.down = Linear(row_parallel(f"{prefix}down", f"{module}.down_proj.weight", width, size))

    def hidden(self, x: Array, context: ForwardContext) -> Array:
        return jnp.square(jax.nn.relu(self.up(x, context)[0].astype(jnp.float32)))


class NemotronBlock(Block):
    def __init__(self, spec: "NemotronH", branch: Mixer | MLP | MoE) -> None:
        self.norm, self.branch = spec.norm("norm", "norm"), nnx.data(branch)

    def __call__(self, x: Residual, kept: Any, context: ForwardContext) -> tuple[Residual, Any]:
        stream, normed = self.norm.add(x, context.live)
        if isinstance(self.branch, Mixer):
            update, kept = self.branch(normed, kept, context)
        else:
            update = self.branch(normed, context)
        return update.added_to(stream), kept

    @property
    def cache(self) -> Cache | None:
        return self.branch.cache if isinstance(self.branch, Mixer) else None


@dataclass(frozen=True, kw_only=True)
class NemotronH(Llama):
    model_type = "nemotron_h"
    architecture = "NemotronHForCausalLM"
    config_class = "NemotronHConfig"
    implemented: ClassVar[Options] = {
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "attention_bias": False,
        "use_bias": False,
        "mamba_proj_bias": False,
        "moe_latent_size": None,
        "n_shared_experts": 1,
    }
    hub_prefix = "backbone."
    ignored_tensors = ("mtp.",)

    layer_types: tuple[str, ...]
    state: RecurrentState
    has_tap_bias: bool
    mixture: Mixture
    groups: Groups
    routed_scale: float
    shared_size: int

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        entries = config.entries
        kinds = config.layer_types(FULL, _MAMBA, "mlp", "moe", key="layers_block_type")
        if tuple(entries["time_step_limit"]) != (0, math.inf):
            config.refuse_others({"time_step_limit": None})
        usual = config.with_entries(
            num_hidden_layers=len(kinds),
            rms_norm_eps=config.positive("layer_norm_epsilon"),
            rope_parameters={"rope_theta": 1e4},  # Only a draft head's: attention here has no RoPE.
        )
        mixture = config.mixture("moe_intermediate_size", "n_routed_experts")
        return super().read_fields(usual) | {
            "layer_types": kinds,
            "state": _read_state(config),
            "has_tap_bias": entries["use_conv_bias"],
            "mixture": mixture._replace(renormalize=entries["norm_topk_prob"]),
            "groups": config.groups(mixture),
            "routed_scale": config.positive("routed_scaling_factor"),
            "shared_size": config.count("moe_shared_expert_intermediate_size"),
        }

    def block(self, index: int) -> NemotronBlock:
        width, kind = self.hidden_size, self.layer_types[index]
        if kind == _MAMBA:
            return NemotronBlock(
                self, Mamba2(width, self.state, self.norm_epsilon, self.has_tap_bias)
            )
        if kind == FULL:
            return NemotronBlock(self, Attention(width, self.paged_kv(index), rope=None))
        if kind == "mlp":
            return NemotronBlock(self, SquaredReluMLP(width, self.mlp_size, "mixer"))
        router = SigmoidRouter(width, self.mixture, self.groups, self.routed_scale, "mixer.gate")
        experts = Experts(width, self.mixture, "relu2", module="mixer.experts")
        shared = SquaredReluMLP(width, self.shared_size, "mixer.shared_experts", "shared_")
        return NemotronBlock(self, MoE(router, experts, shared))

    def hub_tensors(self) -> dict[str, Stored]:
        state = self.state
        keys, values = state.key_heads * state.key_dim, state.value_heads * state.value_dim
        convolved = {"value": values, "key": keys, "query": keys}
        inputs = {"gate": values} | convolved | {"step": state.value_heads}
        return (
            {name: Stored(f"{module}.weight") for name, module in _MODULES.items()}
            | side_by_side("mixer.in_proj.weight", **_named("state_{}", inputs))
            | side_by_side("mixer.conv1d.weight", axis=CHANNELS, **_named("{}_taps", convolved))
            | side_by_side("mixer.conv1d.bias", axis=-1, **_named("{}_tap_bias", convolved))
        )


def _named(pattern: str, sizes: dict[str, int]) -> dict[str, int]:
    return {pattern.format(name): size for name, size in sizes.items()}


def _read_state(config: ConfigJson) -> RecurrentState:
    keys = "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"
    groups, heads, key_dim, value_dim, taps = map(config.count, keys)
    if heads % groups:
        raise StartupError("config.json: n_groups must divide mamba_num_heads")
    channels = heads * value_dim + 2 * groups * key_dim
    return RecurrentState(channels, taps, groups, heads, key_dim, value_dim)
