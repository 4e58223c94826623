"""Multi-token prediction: one more block, inside the target's own checkpoint."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.residual import Residual
from jaxserve.models.files import read_json
from jaxserve.models.llama import LlamaBlock
from jaxserve.models.spec import ModelSpec, Mtp
from jaxserve.ops.formats import FLOATS
from jaxserve.ops.interface import LayerKV
from jaxserve.speculation.drafter import DrafterFactory, Target
from jaxserve.speculation.heads import head
from jaxserve.speculation.heads.chained import ChainedDrafter
from jaxserve.weights.checkpoint import Reader
from jaxserve.weights.layout import ALL, Layout, whole
from jaxserve.weights.quantised_files import open_tensors

_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"


class MtpHead(head.Head):
    def __init__(self, target: ModelSpec) -> None:
        own, width = cast(Mtp, target.mtp()), target.hidden_size
        outer = "token_norm", "state_norm", "mix", "final_norm"
        self.scopes = (
            *((part, own.prefix) for part in outer),
            ("block", own.prefix + own.block_prefix),
        )
        self.vocabulary = head.Vocabulary({})
        self.token_norm, self.state_norm = own.token_norm, own.state_norm
        self.mix = head.matrix(f"{own.mix}.weight", (width, 2 * width))
        self.block, self.final_norm = cast(LlamaBlock, own.block), own.final_norm
        self.token_is_first, self.blanks_first_token = own.token_is_first, own.blanks_first_token
        self.reads_normed = own.reads_normed

    def start(self, aux_states: Array, live: Array) -> Array:
        """The last layer's output."""
        return aux_states

    def keys_and_values(
        self, embedded: Array, state: Array, context: ForwardContext
    ) -> list[tuple[Array, Array]]:
        normed = self.block.attention_norm(self._stream(embedded, state, context), context.live)
        return [cast(Attention, self.block.attention).keys_and_values(normed, context)]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], context: ForwardContext
    ) -> tuple[Array, Array, list[LayerKV]]:
        x, layer_kv = self.block(Residual(self._stream(embedded, state, context)), kv[0], context)
        normed = self.final_norm(x.total(), context.live)
        return normed, normed, [layer_kv]

    def _stream(self, embedded: Array, state: Array, context: ForwardContext) -> Array:
        if self.blanks_first_token:
            embedded = jnp.where(context.positions[:, None] == 0, 0, embedded)
        both = [self.token_norm(embedded, context.live), self.state_norm(state, context.live)]
        return self.mix.in_float32(
            jnp.hstack(both if self.token_is_first else both[::-1]), context.live
        )


def states_a_head(config_json: dict[str, Any]) -> bool:
    """Qwen3-Next has one without saying so."""
    entries = (config_json.get("text_config") or {}) | config_json
    return any(map(entries.get, _COUNTS)) or entries.get("model_type") == "qwen3_next"


def open_mtp(target: Target) -> DrafterFactory:
    if Path(target.speculation.model or target.config.model) != Path(target.config.model):
        raise StartupError("mtp takes no model: its head is in the target's checkpoint")
    if not (states_a_head(read_json(target.files.folder / "config.json")) and target.spec.mtp()):
        raise StartupError(
            "mtp needs a MiMo, Qwen3.5, Qwen3-Next or GLM-4.5 with a head for it: "
            f"see num_nextn_predict_layers or {_COUNTS[-1]} in its config.json"
        )
    unsplit = replace(target.spec, weight_format=FLOATS, num_shards=1)
    outline = head.HeadOutline(partial(MtpHead, unsplit), by_tensor=False)
    layout = head.HeadLayout(
        spec=head.one_layer_like(unsplit),
        aux_layers=(unsplit.num_layers,),
        outline=outline,
        read=None if target.config.load_format == "dummy" else _reader(target, outline),
        kernels_of=unsplit,
    )
    return ChainedDrafter.factory(target, layout)


def _reader(target: Target, outline: head.HeadOutline) -> Reader:
    """Its block's tensors are laid out as those of the target's blocks."""
    files = open_tensors(target.files.with_weights(), target.spec.scheme)
    layout = Layout(outline.parameters, target.spec.locations, files.shapes)
    files.check(layout.shapes, ignored=("",))  # The rest is the target's.

    def read(name: str, part: slice = ALL) -> np.ndarray:
        return whole(layout.take(name, files.read, part), np)

    return read
