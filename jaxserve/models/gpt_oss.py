"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jax import Array

from jaxserve.layers.attention import Attention
from jaxserve.layers.linear import biases_of
from jaxserve.layers.moe import Experts, Mixture, MoE, Router
from jaxserve.layers.parameter import Stored
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.llama import Llama
from jaxserve.ops.interface import ClampedSwiGLU, Routing


class BiasedRouter(Router):
    def __init__(self, width: int, mixture: Mixture) -> None:
        super().__init__(width, mixture)
        self.bias = biases_of(*self.matrix.parameters)

    def route(self, logits: Array) -> Routing:
        return super().route(logits + self.bias.only[None])


@dataclass(frozen=True, kw_only=True)
class GptOss(Llama):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    config_class = "GptOssConfig"
    implemented: ClassVar[Options] = {"hidden_act": "silu", "attention_bias": True}
    ignored_tensors = ()
    has_windows = True

    mixture: Mixture
    activation: ClampedSwiGLU

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        alpha, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7)
        return super().read_fields(config) | {
            "mixture": config.mixture("intermediate_size"),
            "activation": ClampedSwiGLU(alpha, limit),
        }

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        return Attention(
            self.hidden_size,
            replace(self.paged_kv(index), has_sinks=True),
            self.rope,
            has_bias=True,
            has_output_bias=True,
            input_size=input_size,
        )

    def mlp(self, index: int) -> MoE:
        experts = Experts(self.hidden_size, self.mixture, self.activation, has_biases=True)
        return MoE(BiasedRouter(self.hidden_size, self.mixture), experts)

    def hub_tensors(self) -> dict[str, Stored]:
        """The experts are stacked and transposed, and their gates and ups take turns."""
        both = 2 * self.mixture.size
        matrices = Stored("mlp.experts.gate_up_proj", both, step=2, is_transposed=True)
        biases = Stored("mlp.experts.gate_up_proj_bias", both, step=2, axis=-1)
        return {
            "router": Stored("mlp.router.weight"),
            "router_bias": Stored("mlp.router.bias"),
            "expert_gate": matrices,
            "expert_up": matrices._replace(start=1),
            "expert_down": Stored("mlp.experts.down_proj", is_transposed=True),
            "expert_gate_bias": biases,
            "expert_up_bias": biases._replace(start=1),
            "expert_down_bias": Stored("mlp.experts.down_proj_bias"),
        }
