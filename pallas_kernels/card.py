"""What the kernels' tiles and grids follow from."""

import re
from typing import NamedTuple

import jax

_H100_MULTIPROCESSORS = 132
_INTERPRETED_MULTIPROCESSORS = 3  # An interpreter spends as long on starting a block as on a step.
_LEAST_SHARED_MEMORY = 99 * 1024  # Of any card from Ampere on.
_MORE_SHARED_MEMORY = {r"\b(A100|A30)\b": 163 * 1024, r"\bG?(H[12]00|B[23]00)\b": 227 * 1024}
_WITH_FP8 = r"\b(G?(H[12]00|B[23]00)|L4|L40S?|RTX (PRO|[45]0[6-9]0))\b"


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """The bytes that one block may have."""
    has_fp8: bool = True
    """Whether its tensor cores multiply in FP8, as they do from Ada on."""


def target_card(interpret: bool = False) -> Card:
    """This machine's card, or the one that the abstract mesh names when compiling elsewhere."""
    if interpret:
        return Card(_INTERPRETED_MULTIPROCESSORS, _LEAST_SHARED_MEMORY)
    own, named = jax.local_devices()[0], jax.sharding.get_abstract_mesh().abstract_device
    if own.platform == "gpu" and (named is None or named.device_kind == own.device_kind):
        has_fp8 = float(own.compute_capability) >= 8.9
        return Card(own.core_count, own.shared_memory_per_block_optin, has_fp8)
    kind = named.device_kind if named else ""
    sizes = (size for pattern, size in _MORE_SHARED_MEMORY.items() if re.search(pattern, kind))
    multiprocessors = named.num_cores if named else None
    return Card(
        multiprocessors or _H100_MULTIPROCESSORS,
        next(sizes, _LEAST_SHARED_MEMORY),
        has_fp8=re.search(_WITH_FP8, kind) is not None,
    )
