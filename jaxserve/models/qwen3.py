"""Qwen3: Llama, with a norm on each head of the queries and keys, and perhaps with experts."""

from dataclasses import dataclass

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.mlp import GatedMLP, MoE, SoftmaxRouter
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama


class Qwen3(Llama):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    config_class = "Qwen3Config"
    ignored_tensors = ()
    has_windows = True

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

    num_experts: int
    expert_size: int
    expert_layers: frozenset[int]
    router: SoftmaxRouter

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        entries = config.entries
        count = config.count(
            "num_local_experts" if "num_local_experts" in entries else "num_experts"
        )
        top_k, step = config.count("num_experts_per_tok"), config.count("decoder_sparse_step")
        if top_k > count:
            raise StartupError(f"config.json: num_experts_per_tok exceeds the {count} experts")
        sparse = frozenset(range(step - 1, entries["num_hidden_layers"], step))
        return super().read_fields(config) | {
            "num_experts": count,
            "expert_size": config.count("moe_intermediate_size"),
            "expert_layers": sparse - set(entries["mlp_only_layers"]),
            "router": SoftmaxRouter(top_k, renormalize=entries["norm_topk_prob"]),
        }

    def mlp(self, index: int) -> GatedMLP | MoE:
        if index in self.expert_layers:
            return MoE(self.hidden_size, self.expert_size, self.num_experts, self.router)
        return super().mlp(index)
