"""GLM-4.5: partial RoPE, and after a few dense layers, routed experts beside a shared one."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jaxserve.layers.attention import Attention
from jaxserve.layers.mlp import MLP, GatedMLP
from jaxserve.layers.moe import Experts, Groups, Mixture, MoE, SigmoidRouter
from jaxserve.models.config_json import ANY, ConfigJson, Options
from jaxserve.models.llama import Llama
from jaxserve.models.spec import Mtp


@dataclass(frozen=True, kw_only=True)
class Glm4MoE(Llama):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    config_class = "Glm4MoeConfig"
    implemented: ClassVar[Options] = {
        "hidden_act": "silu",
        "partial_rotary_factor": ANY,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    ignored_tensors = ()

    has_bias: bool
    has_head_norms: bool
    num_dense_layers: int
    mixture: Mixture
    groups: Groups
    routed_scale: float
    num_shared_experts: int

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        entries, mixture = (
            config.entries,
            config.mixture("moe_intermediate_size", "n_routed_experts"),
        )
        return super().read_fields(config) | {
            "has_bias": entries["attention_bias"],
            "has_head_norms": entries["use_qk_norm"],
            "num_dense_layers": config.count("first_k_dense_replace", least=0),
            "mixture": mixture._replace(renormalize=entries["norm_topk_prob"]),
            "groups": config.groups(mixture),
            "routed_scale": config.positive("routed_scaling_factor"),
            "num_shared_experts": config.count("n_shared_experts"),
        }

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        head_norms = (
            self.norm("query_norm", "self_attn.q_norm", self.head_dim),
            self.norm("key_norm", "self_attn.k_norm", self.head_dim),
        )
        return Attention(
            self.hidden_size,
            self.paged_kv(index),
            self.rope,
            has_bias=self.has_bias,
            head_norms=head_norms if self.has_head_norms else (),
            input_size=input_size,
        )

    def mlp(self, index: int) -> MLP | MoE:
        if index < self.num_dense_layers:
            return super().mlp(index)
        width, shared_size = self.hidden_size, self.mixture.size * self.num_shared_experts
        return MoE(
            SigmoidRouter(width, self.mixture, self.groups, self.routed_scale),
            Experts(width, self.mixture),
            GatedMLP(width, shared_size, module="mlp.shared_experts", prefix="shared_"),
        )

    def mtp(self) -> Mtp:
        sparse = replace(self, num_dense_layers=0)
        return Mtp(
            prefix=self.unused_tensors()[0],
            token_norm=self.norm("token_norm", "enorm"),
            state_norm=self.norm("state_norm", "hnorm"),
            mix="eh_proj",
            block=sparse.block(0),
            final_norm=self.norm("final_norm", "shared_head.norm"),
            blanks_first_token=True,
        )

    def unused_tensors(self) -> tuple[str, ...]:
        """One more layer, for multi-token prediction."""
        return (f"model.layers.{self.num_layers}.",)
