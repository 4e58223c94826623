"""A LoRA adapter in host memory, checked against its model."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.layers.parameter import Parameter, Stored
from jaxserve.models.spec import ModelSpec
from jaxserve.utils.checks import brief

logger = logging.getLogger(__name__)

_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?(\.weight)?")
_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_ALL_EXPERTS = re.compile(r"(?P<module>.+\.experts)(\.base_layer)*")
_OTHER_TOWERS = re.compile(
    r"\b(vision_(tower|model)|audio_tower|visual|multi_modal_projector|connector"
    r"|embed_(vision|audio))\."
)

Pair = tuple[np.ndarray, np.ndarray]
"""`[rank, inputs]` and `[outputs, rank]`, perhaps both with a first axis of experts."""


class Target(NamedTuple):
    matrix: str
    """Such as `layers.3.query`."""
    expert: int = -1
    """If the pair is for one alone."""


Pairs = Mapping[Target, Pair]
_Places = dict[str, list[tuple[Parameter, Stored]]]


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
                raise AdapterError(f"has values that are not finite, in {key.matrix}")
            digest.update(repr((key, a.shape)).encode() + a.tobytes() + b.tobytes())
        return Adapter(pairs, digest.digest())


def place_pairs(modules: Mapping[str, Pair], spec: ModelSpec, max_rank: int) -> Pairs:
    """A module that holds several matrices, as Phi-3's do, gives each its rows of `lora_B`."""
    places, pairs = _places(spec), {}
    if skipped := next(filter(_OTHER_TOWERS.search, modules), None):
        logger.warning("Adapters change only the decoder, and not %s", brief(skipped))
    for module, (a, b) in modules.items():
        if _OTHER_TOWERS.search(module):
            continue
        name, number = module.rpartition("layers.")[2], _ONE_EXPERT.search(module)
        expert, rank = int(number[0]) if number else -1, a.shape[-2]
        if not (found := places.get(_ONE_EXPERT.sub("{expert}", name))):
            which = "those of lora_target_modules" if spec.lora_modules else "a block's products"
            raise AdapterError(f"changes {module}; only {which} can be, and no router")
        if rank > max_rank:
            raise AdapterError(f"has rank {rank}, and max_lora_rank is {max_rank}")
        for matrix, stored in found:
            shape = matrix.shape[1:] if number else matrix.shape
            *experts, outputs, inputs = whole = stored.tensor_shape(shape)
            fits = (a.shape, b.shape) == ((*experts, rank, inputs), (*experts, outputs, rank))
            if not fits or expert >= matrix.shape[0]:
                raise AdapterError(
                    f"is for another model: it has {b.shape} by {a.shape} "
                    f"for {module}, which is {whole}"
                )
            pairs[Target(matrix.name, expert)] = a, stored.view(b, shape)
    if not pairs:
        raise AdapterError("changes no layer of the model")
    if twice := [key for key in pairs if key.expert >= 0 and Target(key.matrix) in pairs]:
        raise AdapterError(f"changes {twice[0].matrix} both as a stack and expert by expert")
    return pairs


def pair_tensors(tensors: Mapping[str, np.ndarray], spec: ModelSpec) -> dict[str, Pair]:
    """From PEFT's names for tensors to each module's pair."""
    sides: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(name)) or tensor.ndim not in (2, 3) or tensor.size == 0:
            raise AdapterError(f"holds {name}; only lora_A and lora_B matrices are implemented")
        sides.setdefault(match["module"], {})[match["side"]] = tensor
    places, pairs = _places(spec), dict[str, Pair]()
    for module, pair in sides.items():
        if len(pair) != 2:
            raise AdapterError(f"has only one of lora_A and lora_B for {module}")
        if stack := _ALL_EXPERTS.fullmatch(module):
            pairs |= _by_expert(stack["module"], pair["A"], pair["B"], places)
        else:
            pairs[module] = pair["A"], pair["B"]
    return pairs


def _by_expert(module: str, a: np.ndarray, b: np.ndarray, places: _Places) -> dict[str, Pair]:
    """For PEFT's `target_parameters`, which folds the experts into the rank.

    It names a pair by the experts' module alone, so only the shapes tell which stack it is for.
    """
    for name in (f"{module}.{stack}_proj" for stack in ("gate_up", "up", "down")):
        for matrix, stored in places.get(name.rpartition("layers.")[2], ()):
            count, outputs, inputs = stored.tensor_shape(matrix.shape)
            folded = len(a) // count * count
            if (a.shape, b.shape) == ((folded, inputs), (outputs, folded)):
                expand = b.reshape(outputs, -1, count).transpose(2, 0, 1)
                return {name: (a.reshape(count, -1, inputs), expand)}
    raise AdapterError(
        f"changes {module} by {b.shape} and {a.shape}, which fit no stack of experts: "
        "it is for another model, or lora_target_modules leaves them out"
    )


def _places(spec: ModelSpec) -> _Places:
    """By the likes of `3.self_attn.q_proj` and of `3.query`, the matrices that a module holds."""
    places: _Places = defaultdict(list)
    for matrix in spec.adapted_matrices:
        by_name = {
            stored.tensor.removeprefix("layers.").removesuffix(".weight"): stored
            for stored in [
                Stored(matrix.name),
                *reversed(spec.locations(matrix)),
            ]  # The Hub's wins.
        }
        for name, stored in by_name.items():
            places[name].append((matrix, stored._replace(is_transposed=False)))
    return dict(places)
