"""What the three kinds of head have in common: their interface, vocabulary and checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.errors import StartupError
from jaxserve.layers.context import ForwardContext
from jaxserve.layers.decoder import Decoder
from jaxserve.layers.linear import Linear
from jaxserve.layers.parameter import Loader, Parameter, declared, load
from jaxserve.models.files import ModelFiles, read_json
from jaxserve.models.llama import Llama
from jaxserve.models.qwen3 import Qwen3
from jaxserve.models.spec import ModelSpec, Shapes
from jaxserve.ops.interface import DenseOps, LayerKV
from jaxserve.speculation.drafter import Target
from jaxserve.utils.checks import brief, is_integer
from jaxserve.weights.checkpoint import Reader
from jaxserve.weights.tensor_files import TensorFiles

_MASK_EMBEDDING = "mask_embedding.pt"


def matrix(tensor: str, shape: tuple[int, ...]) -> Linear:
    """One of a head's own, which is whole on every device."""
    return Linear(Parameter(tensor, tensor, shape))


class Vocabulary(nnx.Module):
    """A head's own embedding and output matrix, where `shapes` has them, or else the target's."""

    def __init__(self, shapes: Shapes) -> None:
        self.embedding, self.output = (
            nnx.data(matrix(name, shapes[name]) if name in shapes else None)
            for name in ("embed_tokens.weight", "lm_head.weight")
        )

    def embed(self, token_ids: Array, target: Decoder) -> Array:
        own = self.embedding
        return own.ops.embed(token_ids, own.weight) if own else target.ends.embed(token_ids)

    def logits(self, normed: Array, target: Decoder, columns: Array | None, live: Array) -> Array:
        """Over the target's vocabulary, so that a token's noise is the same for both."""
        own = self.output
        logits = own.in_float32(normed, live) if own else target.ends.logits(normed, live)
        if columns is None:
            return logits
        return jnp.where((columns >= 0)[None], logits[:, columns], -jnp.inf)


class Head(nnx.Module):
    vocabulary: Vocabulary
    reads_normed = False
    """Whether `start` takes the target's states after its final norm."""

    def start(self, aux_states: Array, live: Array) -> Array:
        """Its state at each position, from the target's hidden states there."""
        raise NotImplementedError

    def keys_and_values(
        self, embedded: Array, state: Array, context: ForwardContext
    ) -> list[tuple[Array, Array]]:
        """Each layer's, for positions that the target has computed."""
        raise NotImplementedError

    def __call__(
        self, embedded: Array, state: Array, kv: list[LayerKV], context: ForwardContext
    ) -> tuple[Array, Array, list[LayerKV]]:
        """What `Vocabulary.logits` takes, the state for a next pass, and the new KV."""
        raise NotImplementedError


@dataclass(frozen=True)
class HeadOutline:
    """A head with no arrays."""

    create: Callable[[], Head]
    """Its `repr` keys the head's stored programs."""
    by_tensor: bool = True
    """Whether its parameters go by their names in its checkpoint, where each has a tensor."""

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {self._key(parameter): parameter for parameter in declared(self.create())}

    @property
    def shapes(self) -> Shapes:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    def load(self, ops: DenseOps, read: Callable[[str], Array]) -> Head:
        return load(self.create(), lambda parameter: read(self._key(parameter)), Loader(ops))

    def _key(self, parameter: Parameter) -> str:
        return parameter.tensor if self.by_tensor else parameter.name


@dataclass(frozen=True, kw_only=True)
class HeadLayout:
    """A head, and how it stands to its target and its files."""

    spec: ModelSpec
    aux_layers: tuple[int, ...]
    outline: HeadOutline
    read: Reader | None
    """None for dummy weights."""
    kernels_of: ModelSpec | None = None
    """A model with blocks like its own, if `spec` gives only their sizes."""
    columns: np.ndarray | None = None
    """For each target token, its column in a reduced vocabulary, or -1."""

    def share_of(self, target: ModelSpec) -> float:
        """The parameters that one pass reads, over those that one device reads for the target."""
        own = {parameter.name: parameter for parameter in target.device_parameters}
        shapes = {"lm_head.weight": own["embedding"].shape} | self.outline.shapes
        read = sum(math.prod(shape) for name, shape in shapes.items() if "embed_tokens" not in name)
        return read / sum(parameter.size for parameter in own.values())


class _WindowedLlama(Llama):
    has_windows = True
    config_class = "MistralConfig"  # Llama's refuses heads that don't divide the width, as GLM's.

    @classmethod
    def read(cls, config_json: dict[str, Any]) -> Self:
        llamas = {
            "num_key_value_heads": config_json.get("num_attention_heads", 32),
            "sliding_window": None,
            "intermediate_size": 11008,
        }
        return super().read(llamas | {"max_position_embeddings": 2048} | config_json)


def one_layer_like(target: ModelSpec) -> Llama:
    """The spec of a head that has the target's sizes, and one layer that sees everything."""
    sizes = {field.name: getattr(target, field.name) for field in fields(ModelSpec)}
    del sizes["weight_format"], sizes["scheme"], sizes["num_shards"], sizes["lora_modules"]
    sizes.update(num_layers=1, windows=(None,))
    return Llama(**sizes)


def open_head(target: Target) -> tuple[dict[str, Any], TensorFiles | None]:
    """A separate head's config and files. The speculators format wraps the layer's config."""
    files = ModelFiles.open(str(target.speculation.model), download_dir=target.config.download_dir)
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


def read_head_spec(config: dict[str, Any], target: ModelSpec) -> Llama:
    # Heads are trained with a window only in the layers that `layer_types` gives one.
    if "sliding_attention" not in (config.get("layer_types") or ()):
        config = config | {"sliding_window": None}
    spec = (Qwen3 if config.get("model_type") == "qwen3" else _WindowedLlama).read(config)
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
