"""The shape of a decoder, apart from any file format."""

import math
from dataclasses import dataclass

from jaxserve.models.rope import Rope

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    max_positions: int
    tied_embeddings: bool
    has_qkv_bias: bool = False
    has_qk_norm: bool = False

    def layer_shapes(self) -> Shapes:
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        layer: Shapes = {
            "attention_norm": (hidden,),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "output": (hidden, queries),
            "mlp_norm": (hidden,),
            "gate": (mlp, hidden),
            "up": (mlp, hidden),
            "down": (hidden, mlp),
        }
        if self.has_qkv_bias:
            layer |= {"query_bias": (queries,), "key_bias": (keys,), "value_bias": (keys,)}
        if self.has_qk_norm:
            layer |= {"query_norm": (self.head_dim,), "key_norm": (self.head_dim,)}
        return layer

    def parameter_shapes(self) -> Shapes:
        """The canonical parameters: unfused, with matrices as `[outputs, inputs]`."""
        hidden, layer = self.hidden_size, self.layer_shapes()
        shapes: Shapes = {"embedding": (self.vocab_size, hidden), "final_norm": (hidden,)}
        if not self.tied_embeddings:
            shapes["head"] = (self.vocab_size, hidden)
        for index in range(self.num_layers):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim
