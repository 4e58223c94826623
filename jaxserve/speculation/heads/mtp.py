"""Multi-token prediction as in MiMo-7B: one more layer, inside the target's own checkpoint."""

from functools import partial
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.models.families import MTP_PREFIX
from jaxserve.models.files import read_json
from jaxserve.models.layer import Layer, Norm, ParameterSource, Projection, Step
from jaxserve.models.residual import Residual
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_files import TensorFiles
from jaxserve.ops.interface import DenseOps, LayerKV
from jaxserve.speculation.drafter import DrafterFactory, Target
from jaxserve.speculation.heads import head
from jaxserve.speculation.heads.chained import ChainedDrafter

_PREFIX = f"{MTP_PREFIX}0."
_NORMS = [f"{_PREFIX}{name}_layernorm.weight" for name in ("hidden", "token", "final")]
_MIX = f"{_PREFIX}input_proj.weight"


class MtpHead(nnx.Module):
    def __init__(self, spec: ModelSpec, ops: DenseOps, read: ParameterSource) -> None:
        self.ops = ops
        self.vocabulary = head.Vocabulary(ops, {}, read)
        self.state_norm, self.token_norm, self.final_norm = (
            Norm(spec, ops, read(n)) for n in _NORMS
        )
        self.mix = Projection(ops, read(_MIX))
        self.layer = Layer(spec, ops, head.layer_source(read, _PREFIX))

    def start(self, aux_states: Array, live: Array) -> Array:
        """The last layer's output, from before the target's final norm."""
        return aux_states

    def context(self, embedded: Array, state: Array, step: Step) -> list[tuple[Array, Array]]:
        normed = self.layer.attention_norm(self._stream(embedded, state, step), step.live)
        return [self.layer.keys_and_values(normed, step)]

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], step: Step
    ) -> tuple[Array, Array, list[LayerKV]]:
        x, layer_kv = self.layer(Residual(self._stream(embedded, state, step)), kv[0], step)
        normed = self.final_norm(x.total(), step.live)
        return normed, normed, [layer_kv]

    def _stream(self, embedded: Array, state: Array, step: Step) -> Array:
        embedded = jnp.where(step.positions[:, None] == 0, 0, embedded)
        both = jnp.hstack([self.state_norm(state, step.live), self.token_norm(embedded, step.live)])
        return self.ops.logits(both, self.mix.weight, step.live)


def open_mtp(target: Target) -> DrafterFactory:
    if Path(target.speculation.model or target.config.model) != Path(target.config.model):
        raise StartupError("mtp takes no model: its head is in the target's checkpoint")
    if not read_json(target.files.folder / "config.json").get("num_nextn_predict_layers"):
        raise StartupError("mtp needs a model with num_nextn_predict_layers, such as MiMo-7B")
    spec, width = target.spec.one_plain_layer(), target.spec.hidden_size
    shapes = head.layer_shapes(spec, _PREFIX) | dict.fromkeys(_NORMS, (width,))
    shapes[_MIX] = width, 2 * width
    files = None
    if target.config.load_format != "dummy":
        files = TensorFiles(target.files.with_weights())
        files.check(shapes, ignored=("",))  # The rest is the target's.
    aux_layers, create = (target.spec.num_layers,), partial(MtpHead, spec)
    layout = head.HeadLayout(
        spec=spec, aux_layers=aux_layers, shapes=shapes, create=create, files=files
    )
    return ChainedDrafter.factory(target, layout)
