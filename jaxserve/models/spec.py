"""What a family must say of itself, and all that follows from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from jax import Array

from jaxserve.cache.spec import PagedKV
from jaxserve.layers.decoder import Block, Decoder
from jaxserve.layers.embedding import HEAD_TENSOR, EmbeddingAndHead
from jaxserve.layers.linear import Linear
from jaxserve.layers.parameter import Loader, Parameter, declared, load, weighted_layers
from jaxserve.layers.rope import Rope
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.ops.formats import FLOATS, WeightFormat
from jaxserve.ops.interface import DenseOps

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """One model's sizes, with no arrays. Each family is a subclass, which builds its blocks."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    config_class: ClassVar[str]
    """transformers' class that knows the defaults of its `config.json`."""
    implemented: ClassVar[Options]
    """Entries there that would change the output, each with the one value that is implemented."""
    hub_prefix: ClassVar[str] = ""
    """What the Hub's names have before `model.` and `lm_head.`."""
    module_prefix: ClassVar[str] = "model."
    """What a `state_dict` of transformers 5 has before `layers.`."""
    ignored_tensors: ClassVar[tuple[str, ...]] = ()
    """Starts of names that are no part of the decoder."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    """That of the layers which see every position."""
    max_positions: int
    tied_embeddings: bool
    windows: tuple[int | None, ...]
    """By layer."""
    weight_format: WeightFormat = FLOATS
    num_shards: int = 1
    """How many devices it is split over."""

    @classmethod
    def read(cls, config_json: Options) -> Self:
        """Refuses, by name, whatever it would run wrongly."""
        return cls(**cls.read_fields(ConfigJson(config_json, cls.config_class, cls.implemented)))

    @classmethod
    @abstractmethod
    def read_fields(cls, config: ConfigJson) -> Options:
        """The arguments of its constructor."""

    @abstractmethod
    def block(self, index: int) -> Block:
        """A new one, with no arrays yet."""

    @abstractmethod
    def embedding_and_head(self) -> EmbeddingAndHead:
        """New, with no arrays yet."""

    def paged_kv(self, index: int) -> PagedKV:
        return PagedKV(self.num_heads, self.num_kv_heads, self.head_dim, self.windows[index])

    def decoder(self) -> Decoder:
        return Decoder(self.embedding_and_head(), map(self.block, range(self.num_layers)))

    def loader(self, ops: DenseOps) -> Loader:
        return Loader(ops, self.weight_format, self.num_shards)

    def load(self, ops: DenseOps, read: Callable[[str], Array]) -> Decoder:
        """A decoder, from a function that gives this device's share of a parameter by name."""
        return load(self.decoder(), lambda parameter: read(parameter.name), self.loader(ops))

    @cached_property
    def outline(self) -> Decoder:
        """A decoder that never gets arrays, to read declarations from."""
        return self.decoder()

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """By names such as `layers.3.query`. They are unfused."""
        return {parameter.name: parameter for parameter in declared(self.outline)}

    @cached_property
    def caches(self) -> list[PagedKV]:
        """What each layer keeps between steps."""
        return [block.attention.cache for block in self.outline.blocks]

    @cached_property
    def lora_targets(self) -> dict[str, Linear]:
        """The products that an adapter may change in some block, by name."""
        return {
            layer.name: layer
            for _, layer in weighted_layers(self.outline)
            if isinstance(layer, Linear) and layer.parameters[0].takes_lora
        }

    @property
    def num_parameters(self) -> int:
        return sum(parameter.size for parameter in self.parameters.values())

    @property
    def device_parameters(self) -> list[Parameter]:
        """One device's share of each."""
        return [parameter.on_device(self.num_shards) for parameter in self.parameters.values()]

    @property
    def device_kv(self) -> PagedKV:
        """One device's share of a layer's KV, with the model's window. Pages have one shape."""
        [shape] = {replace(cache, window=None) for cache in self.caches}
        window = max(cache.window or 0 for cache in self.caches)
        return replace(shape, window=window or None).on_device(self.num_shards)

    @property
    def needs_matmul_kernel(self) -> bool:
        """Whether it has products that a library of dense ones doesn't serve."""
        has_experts = any(len(parameter.shape) == 3 for parameter in self.parameters.values())
        return has_experts or self.weight_format.is_quantised

    @property
    def kv_values_per_token(self) -> int:
        return sum(2 * cache.kv_heads * cache.head_dim for cache in self.caches)

    def parameter_shapes(self) -> Shapes:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    def tensor_name(self, tensor: str, present: Container[str] = ()) -> str:
        """A declared tensor's whole name: the Hub's, unless transformers 5's is `present`."""
        is_head = tensor == HEAD_TENSOR
        in_module = tensor if is_head else self.module_prefix + tensor
        on_hub = self.hub_prefix + (tensor if is_head else f"model.{tensor}")
        return in_module if in_module in present else on_hub
