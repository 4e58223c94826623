"""The shape of a decoder."""

import math
from dataclasses import dataclass, replace

from jaxserve.models.family import Family
from jaxserve.models.rope import Rope

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    mlp_size: int
    renormalize: bool
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: Family
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    attention_scale: float
    rope: Rope
    max_positions: int
    tied_embeddings: bool
    window: int | None
    windowed_layers: frozenset[int]
    window_rope: Rope
    experts: Experts | None
    int8_weights: bool = False
    num_shards: int = 1
    """How many devices it is split over."""

    @property
    def share(self) -> "ModelSpec":
        """What one of those devices holds."""

        def part(size: int) -> int:
            return -(-size // self.num_shards)

        return replace(
            self,
            vocab_size=part(self.vocab_size),
            mlp_size=part(self.mlp_size),
            num_heads=part(self.num_heads),
            num_kv_heads=part(self.num_kv_heads),
            experts=self.experts and replace(self.experts, mlp_size=part(self.experts.mlp_size)),
            num_shards=1,
        )

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def one_plain_layer(self) -> "ModelSpec":
        """For a drafter's head of the same sizes."""
        return replace(
            self,
            num_layers=1,
            attention_scale=self.head_dim**-0.5,
            window=None,
            windowed_layers=frozenset(),
            experts=None,
            int8_weights=False,
            num_shards=1,
        )

    def layer_shapes(self, layer: int = 0) -> Shapes:
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes: Shapes = {
            "attention_norm": (hidden,),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "output": (hidden, queries),
            "mlp_norm": (hidden,),
        }
        if experts := self.experts_of(layer):
            count, mlp = experts.count, experts.mlp_size
            shapes["router"] = count, hidden
            shapes["expert_gate"] = shapes["expert_up"] = count, mlp, hidden
            shapes["expert_down"] = count, hidden, mlp
        else:
            shapes |= {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}
        if self.family.has_qkv_bias:
            shapes |= {"query_bias": (queries,), "key_bias": (keys,), "value_bias": (keys,)}
        if self.family.has_qk_norm:
            shapes |= {"query_norm": (self.head_dim,), "key_norm": (self.head_dim,)}
        if self.family.has_output_norms:
            shapes |= {"attention_output_norm": (hidden,), "mlp_output_norm": (hidden,)}
        return shapes

    def end_shapes(self) -> Shapes:
        table = self.vocab_size, self.hidden_size
        shapes: Shapes = {"embedding": table, "final_norm": (self.hidden_size,)}
        return shapes if self.tied_embeddings else shapes | {"head": table}

    def parameter_shapes(self) -> Shapes:
        """The canonical parameters: unfused, with matrices as `[outputs, inputs]`."""
        shapes = self.end_shapes()
        for index in range(self.num_layers):
            layer = self.layer_shapes(index)
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim
