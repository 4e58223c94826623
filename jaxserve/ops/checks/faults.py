"""Runs one kernel in this process, and says what is wrong with it."""

from itertools import product
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.cache.spec import RecurrentState
from jaxserve.ops.checks.attention_case import AttentionCase
from jaxserve.ops.checks.choice_case import ChoiceCase
from jaxserve.ops.checks.dense_case import dense_error
from jaxserve.ops.checks.fused_case import norm_error, rope_error
from jaxserve.ops.checks.recurrence_case import RecurrenceCase
from jaxserve.ops.interface import PageShape
from jaxserve.ops.pallas import PallasAttention, PallasChoice, PallasDense, PallasRecurrence

Kernel = Literal["mosaic", "triton", "rope", "norm", "matmul", "sampling", "recurrence"]

_TOLERANCE = 0.05  # Rounding to bfloat16 gives about 0.01; a wrong key gives about 1.
# Queries and keys of each request. Decodes alone, then mixed with prefills, since a kernel may tile
# the two differently. In both, the keys of a long request are split.
_BATCHES = [([1, 1], [1500, 3]), ([1, 150, 9], [77, 300, 9]), ([70, 1], [3000, 5])]
_INTERPRETED_BATCHES = [([1], [3])]  # The interpreter is slow, and would only repeat the tests.


class AttentionNeeds(NamedTuple):
    """One device's share of a layer."""

    num_heads: int
    page: PageShape
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    rotary_share: float = 1


class Needs(NamedTuple):
    """What a model asks of the kernels."""

    layers: tuple[AttentionNeeds, ...]
    """Each kind once."""
    kv_dtype: np.dtype | None = None
    matmul_kernel: bool = False
    """For int8 weights or experts."""
    hidden_size: int = 4096
    recurrences: tuple[RecurrentState, ...] = ()
    """Each kind that has matrices, once."""


def find_fault(kernel: Kernel, needs: Needs, interpret: bool = False) -> str | None:
    """What the kernel did, in words that follow "it". None if it is sound."""
    try:
        if kernel == "sampling":
            wrong = _wrong_rows(PallasChoice(interpret=interpret))
            return f"differs from the reference in {wrong} rows" if wrong else None
        error = _largest_error(kernel, needs, interpret)
    except Exception as failure:  # Lowering, ptxas and the driver each raise their own.
        message = " ".join(str(failure).split())[:500]
        return f"failed to compile or run: {type(failure).__name__}: {message}"
    return None if error <= _TOLERANCE else f"differs from the reference by {error:.3g}"


def _wrong_rows(ops: PallasChoice) -> int:
    # Large enough that a row is several pieces, and more than the cut-off's kernel keeps.
    case = ChoiceCase.random(live=120, vocab_size=9001, padding=8)
    return case.wrong_rows(ops) + case.wrong_cutoffs(ops) + case.wrong_summaries(ops)


def _largest_error(kernel: Kernel, needs: Needs, interpret: bool) -> float:
    if kernel == "mosaic" or kernel == "triton":
        return _attention_error(PallasAttention(kernel, interpret), needs)
    if kernel == "recurrence":
        lengths = [3, 1] if interpret else [70, 1, 3, 33, 1]
        cases = (RecurrenceCase.random(lengths, state) for state in needs.recurrences)
        return float(np.max([case.error(PallasRecurrence(interpret=interpret)) for case in cases]))
    if kernel == "rope":
        attention = PallasAttention("triton", interpret)
        shapes = {(own.num_heads, own.page, own.rotary_share) for own in needs.layers}
        return float(np.max([rope_error(attention, *shape) for shape in shapes]))
    ops = PallasDense(interpret=interpret)
    return norm_error(ops, needs.hidden_size) if kernel == "norm" else dense_error(ops)


def _attention_error(ops: PallasAttention, needs: Needs) -> float:
    errors = []
    batches = _INTERPRETED_BATCHES if ops.interpret else _BATCHES
    for lengths, layer in product(batches, needs.layers):
        case = AttentionCase.random(*lengths, layer.num_heads, layer.page, stored_as=needs.kv_dtype)
        sinks = (
            np.linspace(-2, 4, layer.num_heads).astype(jnp.bfloat16) if layer.has_sinks else None
        )
        options = {"window": layer.window, "soft_cap": layer.soft_cap, "sinks": sinks}
        errors.append(np.abs(case.run(ops, **options) - case.expected(**options)).max())
    return float(np.max(errors))  # Unlike `max`, it keeps a NaN.
