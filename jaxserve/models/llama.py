"""Llama: a norm before attention, a norm before a gated MLP, and RoPE. Many families vary it."""

from dataclasses import dataclass, replace
from typing import ClassVar

from jax import Array

from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Block
from jaxserve.layers.embedding import EmbeddingAndHead
from jaxserve.layers.mixer import Mixer
from jaxserve.layers.mlp import MLP, GatedMLP
from jaxserve.layers.moe import MoE
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.residual import Residual
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.models.spec import ModelSpec, Mtp
from jaxserve.ops.interface import LayerKV

_MTP_PREFIX = "model.mtp_layers."  # As in MiMo-7B.


class LlamaBlock(Block):
    def __init__(self, spec: "Llama", attention: Mixer, mlp: MLP | MoE) -> None:
        self.attention_norm = spec.norm("attention_norm", "input_layernorm")
        self.attention = attention
        self.mlp_norm = spec.norm("mlp_norm", "post_attention_layernorm")
        self.mlp = mlp

    def __call__(
        self, x: Residual, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        stream, normed = self.attention_norm.add(x, context.live)
        return self.after_norm(stream, normed, kv, context)

    def after_norm(
        self, stream: Array, normed: Array, kv: LayerKV, context: ForwardContext
    ) -> tuple[Residual, LayerKV]:
        """The rest of the block. An EAGLE head enters here, with an input of its own."""
        attended, kv = self.attention(normed, kv, context)
        stream, normed = self.mlp_norm.add(attended.added_to(stream), context.live)
        return self.mlp(normed, context).added_to(stream), kv


@dataclass(frozen=True, kw_only=True)
class Llama(ModelSpec):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    config_class = "LlamaConfig"
    implemented: ClassVar[Options] = {"hidden_act": "silu", "attention_bias": False}
    ignored_tensors: ClassVar[tuple[str, ...]] = (_MTP_PREFIX,)
    has_windows: ClassVar[bool] = False

    @classmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        sizes, rope = config.sizes(), config.rope()
        if any(sizes["windows"]) and not cls.has_windows:
            if config.entries.get("use_sliding_window") is not False:
                config.refuse_others({"sliding_window": None})
            sizes["windows"] = (None,) * sizes["num_layers"]
        length = rope.stretch(config.count("max_position_embeddings"))
        return sizes | {"rope": rope, "max_positions": length}

    def block(self, index: int) -> Block:
        return LlamaBlock(self, self.attention(index), self.mlp(index))

    def attention(self, index: int, input_size: int | None = None) -> Attention:
        return Attention(self.hidden_size, self.paged_kv(index), self.rope, input_size=input_size)

    def mlp(self, index: int) -> MLP | MoE:
        return GatedMLP(self.hidden_size, self.mlp_size)

    def norm(self, name: str, module: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(name, module, size or self.hidden_size, self.norm_epsilon)

    def mtp(self) -> Mtp | None:
        if _MTP_PREFIX not in self.ignored_tensors:
            return None
        unwindowed = replace(self, windows=(None,))
        return Mtp(
            prefix=f"{_MTP_PREFIX}0.",
            token_norm=self.norm("token_norm", "token_layernorm"),
            state_norm=self.norm("state_norm", "hidden_layernorm"),
            mix="input_proj",
            block=unwindowed.block(0),
            final_norm=self.norm("final_norm", "final_layernorm"),
            token_is_first=False,
            blanks_first_token=True,
            reads_normed=False,
        )

    def embedding_and_head(self) -> EmbeddingAndHead:
        norm = self.norm("final_norm", "norm")
        return EmbeddingAndHead(self.vocab_size, self.hidden_size, norm, self.tied_embeddings)


class SmolVLM(Llama):
    """The text half of a checkpoint that also takes images."""

    model_type = "idefics3"
    architecture = "Idefics3ForConditionalGeneration"
    hub_prefix = module_prefix = "model.text_model."
    ignored_tensors = ("model.vision_model.", "model.connector.")

    @classmethod
    def describes(cls, config_json: Options) -> bool:
        text = config_json.get("text_config")
        is_own = isinstance(text, dict) and text.get("model_type", "llama") == "llama"
        return is_own and super().describes(config_json)
