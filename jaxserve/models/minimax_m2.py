"""MiniMax-M2: Mixtral, with a sigmoid router, QK norms over all heads, and partial RoPE."""

from typing import ClassVar

from jaxserve.layers.attention import Attention
from jaxserve.layers.moe import Experts, MoE, SigmoidRouter
from jaxserve.layers.norm import projection_norms
from jaxserve.layers.parameter import Stored
from jaxserve.models.config_json import ANY, ConfigJson, Options
from jaxserve.models.mixtral import Mixtral


class MiniMaxM2(Mixtral):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    config_class = "MiniMaxM2Config"
    implemented: ClassVar[Options] = Mixtral.implemented | {
        "partial_rotary_factor": ANY,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
    }
    has_windows = False

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        if kinds := config.entries.get("attn_type_list"):  # 0 is linear attention.
            config.refuse_others({"attn_type_list": [1] * len(kinds)})
        return super().read_fields(config)

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        cache = self.paged_kv(index)
        norms = projection_norms(cache, self.norm_epsilon)
        return Attention(
            self.hidden_size, cache, self.rope, head_norms=norms, input_size=input_size
        )

    def mlp(self, index: int) -> MoE:
        router = SigmoidRouter(self.hidden_size, self.mixture, bias_module="mlp")
        return MoE(router, Experts(self.hidden_size, self.mixture))

    def hub_tensors(self) -> dict[str, Stored]:
        bias = Stored("block_sparse_moe.e_score_correction_bias")
        return super().hub_tensors() | {"router_bias": bias}
