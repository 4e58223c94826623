"""What the three kinds of head have in common: their interface, vocabulary and checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.models.config_json import read_sizes
from jaxserve.models.decoder import Decoder
from jaxserve.models.family import LAYER_TENSORS, Family
from jaxserve.models.files import ModelFiles, read_json
from jaxserve.models.layer import ParameterSource, Projection, Step
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.models.tensor_files import TensorFiles
from jaxserve.ops.interface import DenseOps, LayerKV
from jaxserve.speculation.drafter import Target
from jaxserve.utils.checks import brief, is_integer

_MASK_EMBEDDING = "mask_embedding.pt"


class Vocabulary(nnx.Module):
    """A head's own embedding and output matrix, or else the target's."""

    def __init__(self, ops: DenseOps, shapes: Shapes, read: ParameterSource) -> None:
        self.ops = ops
        self.embedding, self.output = (
            nnx.data(Projection(ops, read(name)) if name in shapes else None)
            for name in ("embed_tokens.weight", "lm_head.weight")
        )

    def embed(self, token_ids: Array, target: Decoder) -> Array:
        own = self.embedding
        return self.ops.embed(token_ids, own.weight) if own else target.embed(token_ids)

    def logits(self, normed: Array, target: Decoder, columns: Array | None, live: Array) -> Array:
        """Over the target's vocabulary, so that a token's noise is the same for both."""
        own = self.output
        logits = self.ops.logits(normed, own.weight, live) if own else target.logits(normed, live)
        if columns is None:
            return logits
        return jnp.where((columns >= 0)[None], logits[:, columns], -jnp.inf)


class Head(Protocol):
    vocabulary: Vocabulary

    def start(self, aux_states: Array, live: Array) -> Array:
        """Its state at each position, from the target's hidden states there."""

    def context(self, embedded: Array, state: Array, step: Step) -> list[tuple[Array, Array]]:
        """Each layer's keys and values for positions that the target has computed."""

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], step: Step
    ) -> tuple[Array, Array, list[LayerKV]]:
        """What `Vocabulary.logits` takes, the state for a next pass, and the new KV."""


@dataclass(frozen=True, kw_only=True)
class HeadLayout:
    """A head, described. Its parameters go by their names in its checkpoint."""

    spec: ModelSpec
    aux_layers: tuple[int, ...]
    shapes: Shapes
    create: Callable[[DenseOps, ParameterSource], Any]
    files: TensorFiles | None
    """None for dummy weights."""
    columns: np.ndarray | None = None
    """For each target token, its column in a reduced vocabulary, or -1."""

    def parameters_per_pass(self, target: ModelSpec) -> int:
        shapes = {"lm_head.weight": (target.vocab_size, target.hidden_size)} | self.shapes
        return sum(math.prod(shape) for name, shape in shapes.items() if "embed_tokens" not in name)


def layer_shapes(spec: ModelSpec, prefix: str) -> Shapes:
    return {prefix + LAYER_TENSORS[name]: shape for name, shape in spec.layer_shapes().items()}


def layer_source(read: ParameterSource, prefix: str) -> ParameterSource:
    return lambda name: read(prefix + LAYER_TENSORS[name])


def open_head(target: Target) -> tuple[dict[str, Any], TensorFiles | None]:
    """A separate head's config and files. The speculators format wraps the layer's config."""
    files = ModelFiles.open(str(target.speculation.model))
    config = read_json(files.folder / "config.json")
    if isinstance(layer := config.get("transformer_layer_config"), dict):
        config = (
            {"model_type": "llama"} | layer | {k: v for k, v in config.items() if k != "model_type"}
        )
    if target.config.load_format == "dummy":
        return config, None
    files.fetch(_MASK_EMBEDDING)
    if (files.folder / _MASK_EMBEDDING).exists():
        raise StartupError(f"the drafter's {_MASK_EMBEDDING} is not implemented")
    return config, TensorFiles(files.with_weights())


def read_head_spec(config: dict[str, Any], family: Family, target: ModelSpec) -> ModelSpec:
    # Heads are trained with a window only in the layers that `layer_types` gives one.
    if "sliding_attention" not in (config.get("layer_types") or ()):
        config = config | {"sliding_window": None}
    spec = read_sizes(config, replace(family, has_windows=True))
    target_width = config.get("target_hidden_size") or spec.hidden_size
    for what, ours, theirs in (
        ("vocabulary", spec.vocab_size, target.vocab_size),
        ("hidden size", target_width, target.hidden_size),
    ):
        if ours != theirs:
            raise StartupError(
                f"the drafter is for a {what} of {ours}, and the target's is {theirs}"
            )
    if config.get("logit_scale") not in (None, 1):
        raise StartupError("the drafter's logit_scale is not implemented")
    return spec


def check_aux_layers(layers: Any, target: ModelSpec) -> tuple[int, ...]:
    is_list = isinstance(layers, list | tuple) and layers
    if not (is_list and all(is_integer(n) and 0 <= n <= target.num_layers for n in layers)):
        raise StartupError(
            f"the drafter reads the inputs of layers {brief(layers)}, "
            f"and the target has {target.num_layers} layers"
        )
    return tuple(layers)


def vocabulary_of(
    config: Mapping[str, Any], spec: ModelSpec, target: ModelSpec, files: TensorFiles | None
) -> tuple[Shapes, np.ndarray | None]:
    """The shapes of the matrices that the head brings, and `HeadLayout.columns`."""
    size = config.get("draft_vocab_size") or spec.vocab_size
    is_reduced, is_as_wide = size != spec.vocab_size, spec.hidden_size == target.hidden_size
    shapes: Shapes = {}
    if not is_as_wide or (files and "embed_tokens.weight" in files):
        shapes["embed_tokens.weight"] = spec.vocab_size, spec.hidden_size
    if is_reduced or not is_as_wide or (files and "lm_head.weight" in files):
        shapes["lm_head.weight"] = size, spec.hidden_size
    has_map = files is not None and "d2t" in files
    if not (is_reduced or has_map):
        return shapes, None
    if files and not has_map:
        raise StartupError("the drafter has a draft_vocab_size, but no d2t tensor")
    offsets = files.read("d2t") if files else np.zeros(size, int)
    token_ids = np.arange(offsets.size) + offsets.ravel().astype(int)
    if len(token_ids) != size or token_ids.min() < 0 or token_ids.max() >= spec.vocab_size:
        raise StartupError(f"the drafter's d2t must map {size} tokens into the target's vocabulary")
    columns = np.full(spec.vocab_size, -1, np.int32)
    columns[token_ids] = np.arange(size)
    return shapes, columns
