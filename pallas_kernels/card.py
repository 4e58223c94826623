"""What the kernels' tiles and grids follow from."""

import re
from typing import NamedTuple

import jax

_H100_MULTIPROCESSORS = 132
_INTERPRETED_MULTIPROCESSORS = 3  # An interpreter spends as long on starting a block as on a step.
_LEAST_SHARED_MEMORY = 99 * 1024  # Of any card from Ampere on.
_MORE_SHARED_MEMORY = {r"\b(A100|A30)\b": 163 * 1024, r"\bG?(H[12]00|B[23]00)\b": 227 * 1024}


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int
    """The bytes that one block may have."""


def target_card(interpret: bool = False) -> Card:
    """This machine's card, or the one that the abstract mesh names when compiling elsewhere."""
    if interpret:
        return Card(_INTERPRETED_MULTIPROCESSORS, _LEAST_SHARED_MEMORY)
    own, named = jax.local_devices()[0], jax.sharding.get_abstract_mesh().abstract_device
    if own.platform == "gpu" and (named is None or named.device_kind == own.device_kind):
        return Card(own.core_count, own.shared_memory_per_block_optin)
    kind = named.device_kind if named else ""
    sizes = (size for pattern, size in _MORE_SHARED_MEMORY.items() if re.search(pattern, kind))
    multiprocessors = named.num_cores if named else None
    return Card(multiprocessors or _H100_MULTIPROCESSORS, next(sizes, _LEAST_SHARED_MEMORY))
