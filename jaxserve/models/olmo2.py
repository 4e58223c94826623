"""OLMo 2: a norm after each sublayer and none before, and QK norms over all heads together."""

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block
from jaxserve.layers.norm import projection_norms
from jaxserve.layers.residual import Residual
from jaxserve.models.llama import Llama
from jaxserve.ops.interface import LayerKV


class Olmo2Block(Block):
    def __init__(self, spec: "Olmo2", index: int) -> None:
        cache = spec.paged_kv(index)
        norms = projection_norms(cache, spec.norm_epsilon)
        self.attention = Attention(spec.hidden_size, cache, spec.rope, head_norms=norms)
        self.attention_output_norm = spec.norm("attention_output_norm", "post_attention_layernorm")
        self.mlp = spec.mlp(index)
        self.mlp_output_norm = spec.norm("mlp_output_norm", "post_feedforward_layernorm")

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        stream, live = x.total(), context.live
        attended, kv = self.attention(stream, kv, context)
        stream += self.attention_output_norm(attended.alone(), live)
        return Residual(stream, self.mlp_output_norm(self.mlp(stream, context).alone(), live)), kv


class Olmo2(Llama):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    config_class = "Olmo2Config"
    ignored_tensors = ()

    def block(self, index: int) -> Olmo2Block:
        return Olmo2Block(self, index)
