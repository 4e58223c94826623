"""Mixtral: Mistral, with experts in place of each MLP."""

from dataclasses import dataclass

from jaxserve.layers.moe import Experts, Mixture, MoE, Router
from jaxserve.layers.parameter import Stored
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.mistral import Mistral


@dataclass(frozen=True, kw_only=True)
class Mixtral(Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    config_class = "MixtralConfig"

    mixture: Mixture

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        return super().read_fields(config) | {"mixture": config.mixture("intermediate_size")}

    def mlp(self, index: int) -> MoE:
        return MoE(Router(self.hidden_size, self.mixture), Experts(self.hidden_size, self.mixture))

    def hub_tensors(self) -> dict[str, Stored]:
        return {
            "router": Stored("block_sparse_moe.gate.weight"),
            "expert_gate": Stored("block_sparse_moe.experts.{expert}.w1.weight"),
            "expert_up": Stored("block_sparse_moe.experts.{expert}.w3.weight"),
            "expert_down": Stored("block_sparse_moe.experts.{expert}.w2.weight"),
        }
