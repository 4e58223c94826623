"""All that an engine keeps on its devices, between programs.

Shapes: R rows, one for each sequence that may run; B tokens of the largest batch; L rows of logits;
G groups of layers; P pages of the longest sequence; V the vocabulary; H the model's width.
"""

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.config import Limits
from jaxserve.ops.interface import LayerKV, Writes
from jaxserve.sampling.adjustments import TokenTables
from jaxserve.sampling.processors import ProcessorRows
from jaxserve.sampling.settings import Settings

A = TypeVar("A")
"""A NumPy array on the host, and a JAX array on the device."""

NO_ROW = 2**30
"""Out of range, so a write to it is dropped."""
FIRST_DRAFT = 2
"""Its column in `Rows.tokens`."""


class TableUpdates(NamedTuple, Generic[A]):
    """New entries of the block tables. Each is int32 `[entries]`, and padding has `NO_ROW`."""

    rows: A
    groups: A
    columns: A
    blocks: A


class Rows(NamedTuple, Generic[A]):
    """Each running sequence's row. A step reads its lengths and last tokens from here, so the host
    can launch it before it has seen the step before."""

    block_tables: A  # int32[R, G, P]; entries that have been freed are left as they were
    num_computed: A  # int32[R]
    num_absorbed: A  # int32[R]: how many of those its recurrent matrices have taken in
    tokens: A  # int32[R, 2 + drafts]: the last two, then those of a drafter on the device
    adapter_slots: A  # int32[R]
    is_long: A  # bool[R]: as in `Sequence`

    @staticmethod
    def blank(count: int, limits: Limits, zeros: Callable = np.zeros) -> "Rows":
        max_pages = limits.blocks_for(limits.max_model_len)
        return Rows(
            block_tables=zeros((count, len(limits.groups), max_pages), np.int32),
            num_computed=zeros(count, np.int32),
            num_absorbed=zeros(count, np.int32),
            tokens=zeros((count, FIRST_DRAFT + limits.max_drafts), np.int32),
            adapter_slots=zeros(count, np.int32),
            is_long=zeros(count, bool),
        )


def with_new_blocks(rows: Rows[Array], new: TableUpdates[Array]) -> Rows[Array]:
    entries = rows.block_tables.at[new.rows, new.groups, new.columns]
    return rows._replace(block_tables=entries.set(new.blocks, mode="drop"))


class Activations(NamedTuple):
    """What a forward launch leaves for the rest of its step.

    It has room for the largest batch, so that no later program depends on the token bucket.
    """

    hidden: Array  # float32[B, H]
    aux_states: Array  # float32[B, n * H]: the inputs of the model's `aux_layers`, side by side
    token_ids: Array  # int32[B]
    rows: Array  # int32[B]: each token's
    positions: Array  # int32[B]
    logit_indices: Array  # int32[B]; this and the next two are as in `Batch`
    depths: Array  # int32[B]
    num_logits: Array  # int32

    @staticmethod
    def blank(num_tokens: int, width: int, num_aux_layers: int) -> "Activations":
        return Activations(
            hidden=jnp.zeros((num_tokens, width), jnp.float32),
            aux_states=jnp.zeros((num_tokens, num_aux_layers * width), jnp.float32),
            token_ids=jnp.zeros(num_tokens, jnp.int32),
            rows=jnp.zeros(num_tokens, jnp.int32),
            positions=jnp.zeros(num_tokens, jnp.int32),
            logit_indices=jnp.zeros(num_tokens, jnp.int32),
            depths=jnp.zeros(num_tokens, jnp.int32),
            num_logits=jnp.zeros((), jnp.int32),
        )


class LayerState(NamedTuple):
    """A recurrent layer's, as `RecurrenceOps` lays it out."""

    windows: Array  # float32[R, W, channels]
    matrices: Array | None  # float32[R, heads, K, V]
    drafted: Writes | None  # float32, with L rows: those of the last step's `logit_indices`


Factors = list[dict[str, Any]]
"""For each block and product, `LowRank.factors`. Empty without LoRA."""

_ABSENT: Any = None


class DeviceState(NamedTuple):
    """A part is None if the engine lacks it, and within a program that has not asked for it."""

    weights: list[Array] = _ABSENT  # the decoder's leaves
    adapters: Factors = _ABSENT
    kv: list[LayerKV] = _ABSENT  # by pool
    states: list[LayerState] = _ABSENT  # by recurrent layer
    rows: Rows[Array] = _ABSENT
    settings: Settings[Array] = _ABSENT  # by row
    tables: TokenTables[Array] = _ABSENT  # by row
    masks: Array = _ABSENT  # uint8[L, V / 8]: the tokens that grammars allow
    activations: Activations = _ABSENT
    processors: ProcessorRows = _ABSENT
    steering: Array = _ABSENT  # float32[R, the hooks' steering layers, H]
    captured: Array = _ABSENT  # float32[B, the hooks' activation layers, H], before the final norm
    tower: list[Array] = _ABSENT  # the vision tower's leaves
    image_cache: Array = _ABSENT  # [Limits.image_rows, 1 + Vision.added_layers, H]
    image_carry: Array = _ABSENT  # float32: the tile that the tower has begun
    draft_weights: list[Array] = _ABSENT
    draft_columns: Array | None = None  # int32[V]: see `HeadLayout.columns`
    draft_kv: list[LayerKV] = _ABSENT
    draft_states: Array = _ABSENT  # float32[R, the head's width]

    def part(self, name: "Part") -> Any:
        return getattr(self, name)

    def with_parts(self, parts: "dict[Part, Any]") -> "DeviceState":
        return self._replace(**{str(name): value for name, value in parts.items()})


Part = Literal[
    "weights", "adapters", "kv", "states", "rows", "settings", "tables", "masks", "activations",
    "processors", "steering", "captured", "tower", "image_cache", "image_carry",
    "draft_weights", "draft_columns", "draft_kv", "draft_states",
]  # fmt: skip
"""The name of a field of `DeviceState`."""
