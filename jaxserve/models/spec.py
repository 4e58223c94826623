"""What a family must say of itself, and all that follows from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import jax
from flax import nnx
from jax import Array

from jaxserve.cache.layer_groups import LayerGroups
from jaxserve.cache.spec import PagedKV, RecurrentState
from jaxserve.errors import StartupError
from jaxserve.layers.attention import Attention
from jaxserve.layers.decoder import Block, Decoder
from jaxserve.layers.embedding import HEAD_TENSOR, EmbeddingAndHead
from jaxserve.layers.kv_scales import KvScales
from jaxserve.layers.linear import Linear
from jaxserve.layers.mixer import Cache
from jaxserve.layers.norm import RMSNorm
from jaxserve.layers.parameter import Loader, Parameter, Stored, declared, load, weighted_layers
from jaxserve.layers.rope import Rope
from jaxserve.models.config_json import ConfigJson, Options
from jaxserve.ops.formats import FLOATS, WEIGHT_FORMATS, WeightFormat
from jaxserve.ops.interface import DenseOps
from jaxserve.quantization import Scheme, read_scheme
from jaxserve.utils.checks import brief

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Mtp:
    """A head for multi-token prediction: one more block, over a mix of a state and the next token.

    Its parts are new, with no arrays yet.
    """

    prefix: str
    """Of its tensors, with `block_prefix` after it for the block's."""
    block_prefix: str = ""
    token_norm: RMSNorm
    state_norm: RMSNorm
    mix: str
    """The module that mixes the two."""
    block: Block
    final_norm: RMSNorm
    token_is_first: bool = True
    blanks_first_token: bool = False
    reads_normed: bool = True
    """Whether the state is the target's after its final norm, or before."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """One model's sizes, with no arrays. Each family is a subclass, which builds its blocks."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    config_class: ClassVar[str]
    """transformers' class that knows the defaults of its `config.json`."""
    implemented: ClassVar[Options]
    """Entries there that would change the output, each with the one value that is implemented."""
    hub_prefix: ClassVar[str] = "model."
    """What the Hub's names have before `layers.`."""
    head_prefix: ClassVar[str] = ""
    """What they have before `lm_head.`."""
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
    """What floats are rounded to as they load."""
    scheme: Scheme | None = None
    """How its checkpoint is quantised, if it is."""
    num_shards: int = 1
    """How many devices it is split over."""
    lora_modules: tuple[str, ...] = ()
    """If any are named, adapters change only those."""

    @classmethod
    def describes(cls, config_json: Options) -> bool:
        is_named = config_json.get("architectures") in (None, [], [cls.architecture])
        return is_named and config_json.get("model_type") == cls.model_type

    @classmethod
    def read(cls, config_json: Options) -> Self:
        """Refuses, by name, whatever it would run wrongly."""
        entries = dict(config_json)
        scheme = read_scheme(entries.pop("quantization_config", None))
        fields = cls.read_fields(ConfigJson(entries, cls.config_class, cls.implemented))
        return cls(**fields, scheme=scheme)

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

    def hub_tensors(self) -> dict[str, Stored]:
        """The parameters that the Hub keeps elsewhere than their layers say, by name."""
        return {}

    def unused_tensors(self) -> tuple[str, ...]:
        """`ignored_tensors`, and those that depend on this model's sizes."""
        return self.ignored_tensors

    def mtp(self) -> Mtp | None:
        """Its checkpoint's own draft head, if the family has one."""
        return None

    def paged_kv(self, index: int) -> PagedKV:
        return PagedKV(self.num_heads, self.num_kv_heads, self.head_dim, self.windows[index])

    def whole_block(self, index: int) -> Block:
        """The family's, with what a quantised checkpoint adds to it."""
        block = self.block(index)
        if self.scheme and self.scheme.has_kv_scales:
            for part in vars(block).values():
                if isinstance(part, Attention):
                    part.kv_scales = nnx.data(KvScales())
        return block

    def decoder(self) -> Decoder:
        return Decoder(self.embedding_and_head(), map(self.whole_block, range(self.num_layers)))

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
    def block_kinds(self) -> list[int]:
        """For each block, the first that is like it. A kind shares its programs."""
        firsts: dict[object, int] = {}
        structures = map(jax.tree.structure, self.outline.blocks)
        return [firsts.setdefault(structure, index) for index, structure in enumerate(structures)]

    @cached_property
    def caches(self) -> list[Cache | None]:
        """What each layer keeps between steps."""
        return [block.cache for block in self.outline.blocks]

    @property
    def device_pages(self) -> dict[int, PagedKV]:
        """One device's share of each layer that has pages, by its index."""
        layers = enumerate(self.caches)
        return {n: own.on_device(self.num_shards) for n, own in layers if isinstance(own, PagedKV)}

    @property
    def device_states(self) -> dict[int, RecurrentState]:
        """The same for the recurrent ones."""
        layers = ((n, own) for n, own in enumerate(self.caches) if isinstance(own, RecurrentState))
        return {n: own.on_device(self.num_shards) for n, own in layers}

    @cached_property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups(self.device_pages)

    def quantised_as(self, setting: str | None) -> Self:
        """For the `quantization` setting, which may only repeat what a checkpoint says."""
        if self.scheme and setting in (None, *self.scheme.names):
            return self
        if self.scheme or setting not in WEIGHT_FORMATS:
            state = f"quantised as {self.scheme.names[0]}" if self.scheme else "not quantised"
            raise StartupError(f"quantization is {setting}, but the checkpoint is {state}")
        return replace(self, weight_format=WEIGHT_FORMATS[setting])

    def format_of(self, parameter: Parameter) -> WeightFormat:
        """As far as `config.json` tells. A checkpoint's tables are counted as floats."""
        if not (parameter.may_be_quantised and self.scheme):
            return parameter.format(self.weight_format)
        tensor = self.tensor_name(self.locations(parameter)[0].tensor).format(expert=0)
        encoding = self.scheme.expected(tensor.removesuffix(".weight"))
        return encoding.format if encoding and not parameter.is_table else FLOATS

    def adapting(self, modules: Sequence[str] | None) -> Self:
        """With `lora_modules`, each of which must be a word of some matrix's name on the Hub."""
        words = {word for matrix in self.adapted_matrices for word in self._words(matrix)}
        for module in modules or ():
            if not (isinstance(module, str) and module in words):
                raise StartupError(
                    f"lora_target_modules has {brief(module)}, and the model only "
                    + ", ".join(sorted(words))
                )
        return replace(self, lora_modules=tuple(modules)) if modules else self

    def lora_targets(self, index: int) -> list[Linear]:
        """The products of a block that an adapter may change."""

        def is_adapted(matrix: Parameter) -> bool:
            is_named = not self.lora_modules or self._words(matrix) & set(self.lora_modules)
            return matrix.takes_lora and bool(is_named)

        layers = (layer for _, layer in weighted_layers(self.outline.blocks[index]))
        products = (layer for layer in layers if isinstance(layer, Linear))
        return [product for product in products if any(map(is_adapted, product.parameters))]

    @cached_property
    def adapted_matrices(self) -> list[Parameter]:
        return [
            matrix.within(f"layers.{index}.")
            for index in range(self.num_layers)
            for product in self.lora_targets(index)
            for matrix in product.parameters
        ]

    @property
    def num_parameters(self) -> int:
        return sum(own.size for own in self.parameters.values() if not own.is_buffer)

    @property
    def device_parameters(self) -> list[Parameter]:
        """One device's share of each."""
        return [parameter.on_device(self.num_shards) for parameter in self.parameters.values()]

    @property
    def needs_matmul_kernel(self) -> bool:
        """Whether it has products that a library of dense ones doesn't serve."""
        has_experts = any(parameter.has_experts for parameter in self.parameters.values())
        return has_experts or self.weight_format.is_quantised or bool(self.scheme)

    @property
    def kv_values_per_token(self) -> int:
        pages = (cache for cache in self.caches if isinstance(cache, PagedKV))
        return sum(2 * cache.width for cache in pages if cache.source is None)

    def parameter_shapes(self) -> Shapes:
        return {name: parameter.shape for name, parameter in self.parameters.items()}

    def locations(self, parameter: Parameter) -> list[Stored]:
        """Where a checkpoint may keep it. The Hub's place is first."""
        scope, dot, name = parameter.name.rpartition(".")
        moved = self.hub_tensors().get(name)
        own = moved.within(scope + dot) if moved else Stored(parameter.tensor)
        usual = Stored(parameter.tensor) if parameter.tensor != own.tensor else None
        return [place for place in (own, usual, parameter.stack) if place]

    def tensor_name(self, tensor: str, present: Container[str] = ()) -> str:
        """A declared tensor's whole name: the Hub's, unless transformers 5's is `present`."""
        if tensor.format(expert=0) in present:  # As a model without a head is saved.
            return tensor
        is_head = tensor == HEAD_TENSOR
        in_module = tensor if is_head else self.module_prefix + tensor
        on_hub = (self.head_prefix if is_head else self.hub_prefix) + tensor
        return in_module if in_module.format(expert=0) in present else on_hub

    def _words(self, matrix: Parameter) -> set[str]:
        """What `lora_modules` may call it."""
        if matrix.has_experts:
            return {"experts"}
        return {self.locations(matrix)[0].tensor.removesuffix(".weight").rpartition(".")[2]}
