"""Qwen3: Llama, with a norm on each head of the queries and keys, and perhaps with experts."""

from dataclasses import dataclass
from typing import ClassVar

from jaxserve.layers.attention import Attention
from jaxserve.layers.mlp import MLP
from jaxserve.layers.moe import Experts, Mixture, MoE, Router
from jaxserve.layers.parameter import Stored, side_by_side
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama

_SECTIONS = [24, 20, 20]


class Qwen3(Llama):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    config_class = "Qwen3Config"
    ignored_tensors: ClassVar[tuple[str, ...]] = ()
    has_windows: ClassVar[bool] = True

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        head_norms = (
            self.norm("query_norm", "self_attn.q_norm", self.head_dim),
            self.norm("key_norm", "self_attn.k_norm", self.head_dim),
        )
        return Attention(
            self.hidden_size,
            self.paged_kv(index),
            self.rope,
            head_norms=head_norms,
            input_size=input_size,
        )


@dataclass(frozen=True, kw_only=True)
class Qwen3MoE(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    config_class = "Qwen3MoeConfig"

    mixture: Mixture
    expert_layers: frozenset[int]

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        entries, step = config.entries, config.count("decoder_sparse_step")
        count = "num_local_experts" if "num_local_experts" in entries else "num_experts"
        mixture = config.mixture("moe_intermediate_size", count)
        sparse = frozenset(range(step - 1, entries["num_hidden_layers"], step))
        return super().read_fields(config) | {
            "mixture": mixture._replace(renormalize=entries.get("norm_topk_prob", True)),
            "expert_layers": sparse - set(entries["mlp_only_layers"]),
        }

    def mlp(self, index: int) -> MLP | MoE:
        if index not in self.expert_layers:
            return super().mlp(index)
        return MoE(Router(self.hidden_size, self.mixture), Experts(self.hidden_size, self.mixture))


class Qwen3VL(Qwen3):
    """The text half of a checkpoint that also takes images."""

    model_type = "qwen3_vl"
    architecture = "Qwen3VLForConditionalGeneration"
    config_class = "Qwen3VLTextConfig"
    hub_prefix = module_prefix = "model.language_model."
    ignored_tensors = ("model.visual.",)
    has_windows = False

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return super().read_fields(config) | {"rope": config.interleaved_rope(_SECTIONS)}


class Qwen3VLMoE(Qwen3MoE):
    """The same with experts, which the Hub keeps stacked and transposed."""

    model_type = "qwen3_vl_moe"
    architecture = "Qwen3VLMoeForConditionalGeneration"
    config_class = "Qwen3VLMoeTextConfig"
    implemented: ClassVar[Options] = Qwen3.implemented | {"norm_topk_prob": True}
    hub_prefix = module_prefix = "model.language_model."
    ignored_tensors = ("model.visual.",)
    has_windows = False

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return super().read_fields(config) | {"rope": config.interleaved_rope(_SECTIONS)}

    def hub_tensors(self) -> dict[str, Stored]:
        size = self.mixture.size
        stacks = side_by_side("mlp.experts.gate_up_proj", expert_gate=size, expert_up=size)
        stacks["expert_down"] = Stored("mlp.experts.down_proj")
        return {name: stack._replace(is_transposed=True) for name, stack in stacks.items()}
