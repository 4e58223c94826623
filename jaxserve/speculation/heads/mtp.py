"""Multi-token prediction as in MiMo-7B: one more layer, inside the target's own checkpoint."""

from functools import partial
from pathlib import Path

import jax.numpy as jnp
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.residual import Residual
from jaxserve.models.files import read_json
from jaxserve.models.llama import MTP_PREFIX, Llama, LlamaBlock
from jaxserve.ops.interface import LayerKV
from jaxserve.speculation.drafter import DrafterFactory, Target
from jaxserve.speculation.heads import head
from jaxserve.speculation.heads.chained import ChainedDrafter
from jaxserve.weights.tensor_files import TensorFiles


class MtpHead(head.Head):
    scopes = tuple(
        (part, f"{MTP_PREFIX}0.")
        for part in ("state_norm", "token_norm", "mix", "block", "final_norm")
    )

    def __init__(self, spec: Llama) -> None:
        self.vocabulary = head.Vocabulary({})
        self.state_norm = spec.norm("state_norm", "hidden_layernorm")
        self.token_norm = spec.norm("token_norm", "token_layernorm")
        self.mix = head.matrix("input_proj.weight", (spec.hidden_size, 2 * spec.hidden_size))
        self.block = LlamaBlock(spec, spec.attention(0), spec.mlp(0))
        self.final_norm = spec.norm("final_norm", "final_layernorm")

    def start(self, aux_states: Array, live: Array) -> Array:
        """The last layer's output, from before the target's final norm."""
        return aux_states

    def keys_and_values(
        self, embedded: Array, state: Array, context: ForwardContext
    ) -> list[tuple[Array, Array]]:
        normed = self.block.attention_norm(self._stream(embedded, state, context), context.live)
        return [self.block.attention.keys_and_values(normed, context)]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], context: ForwardContext
    ) -> tuple[Array, Array, list[LayerKV]]:
        x, layer_kv = self.block(Residual(self._stream(embedded, state, context)), kv[0], context)
        normed = self.final_norm(x.total(), context.live)
        return normed, normed, [layer_kv]

    def _stream(self, embedded: Array, state: Array, context: ForwardContext) -> Array:
        live, embedded = context.live, jnp.where(context.positions[:, None] == 0, 0, embedded)
        both = jnp.hstack([self.state_norm(state, live), self.token_norm(embedded, live)])
        return self.mix.in_float32(both, live)


def open_mtp(target: Target) -> DrafterFactory:
    if Path(target.speculation.model or target.config.model) != Path(target.config.model):
        raise StartupError("mtp takes no model: its head is in the target's checkpoint")
    has_head = read_json(target.files.folder / "config.json").get("num_nextn_predict_layers")
    if not (
        has_head and isinstance(target.spec, Llama) and MTP_PREFIX in target.spec.ignored_tensors
    ):
        raise StartupError("mtp needs a model with num_nextn_predict_layers, such as MiMo-7B")
    spec = head.one_layer_like(target.spec, type(target.spec))
    outline, files = head.HeadOutline(partial(MtpHead, spec)), None
    if target.config.load_format != "dummy":
        files = TensorFiles(target.files.with_weights())
        files.check(outline.shapes, ignored=("",))  # The rest is the target's.
    aux_layers = (target.spec.num_layers,)
    layout = head.HeadLayout(spec=spec, aux_layers=aux_layers, outline=outline, files=files)
    return ChainedDrafter.factory(target, layout)
