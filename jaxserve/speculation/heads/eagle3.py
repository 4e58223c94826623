"""EAGLE-3: one layer over the next token's embedding and a mix of three of the target's layers."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.context import ForwardContext
from jaxserve.models.llama import Llama, LlamaBlock
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import LayerKV
from jaxserve.speculation.drafter import DrafterFactory, Target
from jaxserve.speculation.heads import head
from jaxserve.speculation.heads.chained import ChainedDrafter
from jaxserve.utils.checks import is_integer

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Options:
    """The switches have their names in `config.json`."""

    layer_prefix: str = "midlayer."
    num_aux_layers: int = 3
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    """Whether the next pass takes the state after the final norm, as speculators means it."""
    norm_logits: bool = True
    """Whether the logits do. SpecForge calls this `norm_output`."""


def default_aux_layers(target: ModelSpec) -> tuple[int, ...]:
    return 2, target.num_layers // 2, target.num_layers - 3


class Eagle3Head(head.Head):
    def __init__(
        self, spec: Llama, options: Eagle3Options, vocabulary: Shapes, target_width: int
    ) -> None:
        width, count = spec.hidden_size, options.num_aux_layers
        self.options = options
        self.scopes = ("block", options.layer_prefix), ("state_norm", options.layer_prefix)
        self.vocabulary = head.Vocabulary(vocabulary)
        joint_norm = spec.norm("joint_norm", "input_norm", count * target_width)
        self.joint_norm = nnx.data(joint_norm if options.norm_before_fc else None)
        self.aux_norms = nnx.List(
            spec.norm(f"aux_norm_{index}", f"fc_norm.{index}", target_width)
            for index in range(count if options.fc_norm else 0)
        )
        self.mix = head.matrix("fc.weight", (width, count * target_width))
        self.state_norm = spec.norm("state_norm", "hidden_norm")
        self.block = LlamaBlock(spec, spec.attention(0, input_size=2 * width), spec.mlp(0))
        self.final_norm = spec.norm("final_norm", "norm")

    def start(self, aux_states: Array, live: Array) -> Array:
        if self.joint_norm:
            aux_states = self.joint_norm(aux_states, live)
        if self.aux_norms:
            parts = zip(self.aux_norms, jnp.hsplit(aux_states, len(self.aux_norms)), strict=True)
            aux_states = jnp.hstack([norm(part, live) for norm, part in parts])
        return self.mix.in_float32(aux_states, live)

    def keys_and_values(
        self, embedded: Array, state: Array, context: ForwardContext
    ) -> list[tuple[Array, Array]]:
        _, inputs = self._inputs(embedded, state, context.live)
        return [cast(Attention, self.block.attention).keys_and_values(inputs, context)]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], context: ForwardContext
    ) -> tuple[Array, Array, list[LayerKV]]:
        stream, inputs = self._inputs(embedded, state, context.live)
        residual, layer_kv = self.block.after_norm(stream, inputs, kv[0], context)
        x, normed = self.final_norm.add(residual, context.live)
        for_logits = normed if self.options.norm_logits else x
        return for_logits, normed if self.options.norm_output else x, [layer_kv]

    def _inputs(self, embedded: Array, state: Array, live: Array) -> tuple[Array, Array]:
        """The residual stream, and what the attention reads."""
        normed = self.state_norm(state, live)
        residual = normed.astype(jnp.float32) if self.options.norm_before_residual else state
        return residual, jnp.hstack([self.block.attention_norm(embedded, live), normed])


def _as_speculators_means_it(config: dict[str, Any]) -> dict[str, Any]:
    nested = dict(config.get("eagle_config") or {})
    if "speculators_model_type" in config:
        return {"norm_before_residual": True, "norm_logits": True} | config | nested
    # In `eagle_config`, SpecForge counts the layers whose outputs are read.
    if isinstance(outputs := nested.get(_LAYER_IDS), list) and all(map(is_integer, outputs)):
        nested[_LAYER_IDS] = [layer + 1 for layer in outputs]
    config = config | nested
    return config | {"norm_logits": config.get("norm_output", True), "norm_output": False}


def open_eagle3(target: Target) -> DrafterFactory:
    config, files = head.open_head(target)
    config = _as_speculators_means_it(config)
    spec = head.read_head_spec(config, target.spec)
    if spec.num_layers != 1 or not config.get("use_aux_hidden_state", True):
        raise StartupError("an EAGLE-3 head must have one layer, and use_aux_hidden_state")
    layers = config.get(_LAYER_IDS) or default_aux_layers(target.spec)
    aux_layers = head.check_aux_layers(layers, target.spec)
    switches: dict[str, Any] = {
        field.name: bool(config.get(field.name))
        for field in fields(Eagle3Options)
        if field.type is bool
    }
    prefix = "layers.0." if files and "layers.0.hidden_norm.weight" in files else "midlayer."
    options = Eagle3Options(layer_prefix=prefix, num_aux_layers=len(aux_layers), **switches)
    vocabulary, columns = head.vocabulary_of(config, spec, target.spec, files)
    outline = head.HeadOutline(
        partial(Eagle3Head, spec, options, vocabulary, target.spec.hidden_size)
    )
    if files:
        files.check(outline.shapes, ignored=("d2t", "t2d"))
    layout = head.HeadLayout(
        spec=spec,
        aux_layers=aux_layers,
        outline=outline,
        read=files.read if files else None,
        columns=columns,
    )
    return ChainedDrafter.factory(target, layout)
