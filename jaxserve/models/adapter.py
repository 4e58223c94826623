"""A LoRA adapter in host memory, checked against its model."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from jaxserve.models.layer import FUSED
from jaxserve.models.spec import ModelSpec

_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?\.weight")

Pair = tuple[np.ndarray, np.ndarray]
"""`[rank, inputs]` and `[outputs, rank]`."""


class AdapterError(ValueError):
    pass


@dataclass(frozen=True, eq=False)
class Adapter:
    pairs: Mapping[tuple[int, str], Pair]
    """By layer and matrix. The second of a pair is scaled already."""
    digest: bytes

    @staticmethod
    def of(
        modules: Mapping[str, Pair], spec: ModelSpec, max_rank: int, dtype: np.dtype
    ) -> "Adapter":
        """`modules` go by their names in transformers."""
        targets, pairs, digest = _targets(spec), {}, hashlib.sha256()
        for module, (a, b) in sorted(modules.items()):
            if "vision_tower." in module:  # Text never passes through it.
                continue
            if (key := targets.get(module.rpartition("layers.")[2])) is None:
                raise AdapterError(
                    f"changes {module}; only the model's attention and dense MLP matrices can be"
                )
            outputs, inputs = spec.layer_shapes(key[0])[key[1]]
            if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
                raise AdapterError(
                    f"is for another model: it has {b.shape} by {a.shape} "
                    f"for {module}, which is {outputs, inputs}"
                )
            if len(a) > max_rank:
                raise AdapterError(f"has rank {len(a)}, and max_lora_rank is {max_rank}")
            pairs[key] = a, b = a.astype(dtype), b.astype(dtype)
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise AdapterError(f"has values that are not finite, for {module}")
            digest.update(repr((key, len(a))).encode() + a.tobytes() + b.tobytes())
        if not pairs:
            raise AdapterError("changes no layer of the model")
        return Adapter(pairs, digest.digest())


def pair_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, Pair]:
    """From PEFT's names for tensors to each module's pair, in float32."""
    sides: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(name)) or tensor.ndim != 2 or tensor.size == 0:
            raise AdapterError(f"holds {name}; only lora_A and lora_B matrices are implemented")
        sides.setdefault(match["module"], {})[match["side"]] = tensor.astype(np.float32)
    for module, pair in sides.items():
        if len(pair) != 2:
            raise AdapterError(f"has only one of lora_A and lora_B for {module}")
    return {module: (pair["A"], pair["B"]) for module, pair in sides.items()}


def _targets(spec: ModelSpec) -> dict[str, tuple[int, str]]:
    """From the likes of `3.self_attn.q_proj` to `(3, "query")`."""
    name_of, matrices = spec.family.tensor_name, list(chain.from_iterable(FUSED.values()))
    return {
        name_of(f"layers.{layer}.{matrix}").rpartition("layers.")[2].removesuffix(".weight"): (
            layer,
            matrix,
        )
        for layer in range(spec.num_layers)
        for matrix in spec.layer_shapes(layer).keys() & matrices
    }
