"""EAGLE-3: one layer over the next token's embedding and a mix of three of the target's layers."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.models import families
from jaxserve.models.layer import Layer, Norm, ParameterSource, Projection, Step
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps, LayerKV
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

    def shapes(self, spec: ModelSpec, target_width: int) -> Shapes:
        width, aux_states = spec.hidden_size, self.num_aux_layers * target_width
        shapes = head.layer_shapes(spec, self.layer_prefix)
        for projection in ("q_proj", "k_proj", "v_proj"):
            name = f"{self.layer_prefix}self_attn.{projection}.weight"
            shapes[name] = shapes[name][0], 2 * width
        shapes[f"{self.layer_prefix}hidden_norm.weight"] = shapes["norm.weight"] = (width,)
        shapes["fc.weight"] = width, aux_states
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (aux_states,)
        if self.fc_norm:
            shapes |= {
                f"fc_norm.{layer}.weight": (target_width,) for layer in range(self.num_aux_layers)
            }
        return shapes


def default_aux_layers(target: ModelSpec) -> tuple[int, ...]:
    return 2, target.num_layers // 2, target.num_layers - 3


class Eagle3Head(nnx.Module):
    def __init__(
        self,
        spec: ModelSpec,
        options: Eagle3Options,
        shapes: Shapes,
        ops: DenseOps,
        read: ParameterSource,
    ) -> None:
        def norms(*names: str) -> nnx.List:
            return nnx.List(Norm(spec, ops, read(name)) for name in names if name in shapes)

        self.ops, self.options = ops, options
        self.vocabulary = head.Vocabulary(ops, shapes, read)
        self.joint_norms = norms("input_norm.weight")
        self.aux_norms = norms(
            *(f"fc_norm.{layer}.weight" for layer in range(options.num_aux_layers))
        )
        self.mix = Projection(ops, read("fc.weight"))
        self.state_norm = Norm(spec, ops, read(f"{options.layer_prefix}hidden_norm.weight"))
        self.layer = Layer(spec, ops, head.layer_source(read, options.layer_prefix))
        self.final_norm = Norm(spec, ops, read("norm.weight"))

    def start(self, aux_states: Array, live: Array) -> Array:
        for norm in self.joint_norms:
            aux_states = norm(aux_states, live)
        if self.aux_norms:
            parts = zip(self.aux_norms, jnp.hsplit(aux_states, len(self.aux_norms)), strict=True)
            aux_states = jnp.hstack([norm(part, live) for norm, part in parts])
        return self.ops.logits(aux_states, self.mix.weight, live)

    def context(self, embedded: Array, state: Array, step: Step) -> list[tuple[Array, Array]]:
        return [self.layer.keys_and_values(self._inputs(embedded, state, step.live)[1], step)]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], step: Step
    ) -> tuple[Array, Array, list[LayerKV]]:
        stream, inputs = self._inputs(embedded, state, step.live)
        residual, layer_kv = self.layer.transform(stream, inputs, kv[0], step)
        x, normed = self.final_norm.add(residual, step.live)
        options = self.options
        return (
            normed if options.norm_logits else x,
            normed if options.norm_output else x,
            [layer_kv],
        )

    def _inputs(self, embedded: Array, state: Array, live: Array) -> tuple[Array, Array]:
        """The residual stream, and what the attention reads."""
        normed = self.state_norm(state, live)
        residual = normed.astype(jnp.float32) if self.options.norm_before_residual else state
        return residual, jnp.hstack([self.layer.attention_norm(embedded, live), normed])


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
    is_qwen3 = config.get("model_type") == "qwen3"
    spec = head.read_head_spec(config, families.QWEN3 if is_qwen3 else families.LLAMA, target.spec)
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
    shapes, columns = head.vocabulary_of(config, spec, target.spec, files)
    shapes |= options.shapes(spec, target.spec.hidden_size)
    if files:
        files.check(shapes, ignored=("d2t", "t2d"))
    create = partial(Eagle3Head, spec, options, shapes)
    layout = head.HeadLayout(
        spec=spec, aux_layers=aux_layers, shapes=shapes, create=create, files=files, columns=columns
    )
    return ChainedDrafter.factory(target, layout)
