"""A LoRA adapter in host memory, checked against its model."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.layers.parameter import Parameter
from jaxserve.models.spec import ModelSpec

_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?(\.weight)?")

Pair = tuple[np.ndarray, np.ndarray]
"""`[rank, inputs]` and `[outputs, rank]`."""
Pairs = Mapping[tuple[int, str], Pair]
"""By layer and matrix."""


class AdapterError(ValueError):
    pass


@dataclass(frozen=True, eq=False)
class Adapter:
    pairs: Pairs
    """The second of a pair is scaled already."""
    digest: bytes
    stacks: Any = None
    """`stack_pairs` of it, in place of the pairs, if it was made on the device."""

    @staticmethod
    def of(
        modules: Mapping[str, Pair], spec: ModelSpec, max_rank: int, dtype: np.dtype
    ) -> "Adapter":
        """`modules` go by their names in transformers."""
        pairs, digest = {}, hashlib.sha256()
        for key, (a, b) in sorted(place_pairs(modules, spec, max_rank).items()):
            pairs[key] = a, b = a.astype(dtype), b.astype(dtype)
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise AdapterError(f"has values that are not finite, in layer {key[0]}'s {key[1]}")
            digest.update(repr((key, len(a))).encode() + a.tobytes() + b.tobytes())
        return Adapter(pairs, digest.digest())


def place_pairs(modules: Mapping[str, Pair], spec: ModelSpec, max_rank: int) -> Pairs:
    targets, pairs = _targets(spec), {}
    for module, (a, b) in modules.items():
        if "vision_tower." in module:  # Text never passes through it.
            continue
        if (matrix := targets.get(module.rpartition("layers.")[2])) is None:
            raise AdapterError(
                f"changes {module}; only the model's attention and dense MLP matrices can be"
            )
        outputs, inputs = matrix.shape
        if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
            raise AdapterError(
                f"is for another model: it has {b.shape} by {a.shape} "
                f"for {module}, which is {outputs, inputs}"
            )
        if len(a) > max_rank:
            raise AdapterError(f"has rank {len(a)}, and max_lora_rank is {max_rank}")
        _, layer, name = matrix.name.split(".")
        pairs[int(layer), name] = a, b
    if not pairs:
        raise AdapterError("changes no layer of the model")
    return pairs


def pair_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, Pair]:
    """From PEFT's names for tensors to each module's pair."""
    sides: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(name)) or tensor.ndim != 2 or tensor.size == 0:
            raise AdapterError(f"holds {name}; only lora_A and lora_B matrices are implemented")
        sides.setdefault(match["module"], {})[match["side"]] = tensor
    for module, pair in sides.items():
        if len(pair) != 2:
            raise AdapterError(f"has only one of lora_A and lora_B for {module}")
    return {module: (pair["A"], pair["B"]) for module, pair in sides.items()}


def _targets(spec: ModelSpec) -> dict[str, Parameter]:
    """By the likes of `3.self_attn.q_proj`, and of `3.query`."""
    targets = {}
    for parameter in spec.parameters.values():
        if parameter.takes_lora:
            for name in (parameter.name, parameter.tensor.removesuffix(".weight")):
                targets[name.removeprefix("layers.")] = parameter
    return targets
