"""Attention's entry points. Each imports its backend when called, as JAX need not have both."""

from importlib.util import find_spec

import jax
from jax import Array

from pallas_kernels.card import target_card
from pallas_kernels.problem import MOSAIC_MAX_HEAD_DIM, Operands, Problem
from pallas_kernels.tuning import (
    MosaicTuning,
    TritonTuning,
    default_mosaic_tuning,
    default_triton_tuning,
)


def mosaic_available() -> bool:
    """Whether this JAX can build `mosaic_attention`. Running it also takes a Hopper card."""
    return jax.__version_info__ >= (0, 11, 2)


def triton_available() -> bool:
    """Whether this JAX still has Pallas's Triton backend, which is deprecated."""
    return find_spec("jax.experimental.pallas.triton") is not None


def require_triton() -> None:
    if not triton_available():
        raise ValueError(f"jax {jax.__version__} has no Triton backend for Pallas")


def mosaic_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    kv_lens: Array,
    query_starts: Array,
    kv_scales: tuple[Array, Array] | None = None,
    *,
    scale: float,
    window: int | None = None,
    causal: bool = True,
    soft_cap: float | None = None,
    sinks: Array | None = None,
    tuning: MosaicTuning | None = None,
    interpret: bool = False,
) -> Array:
    """Attend a ragged batch of queries to paged keys and values, on a Hopper GPU.

    Args:
        q: bfloat16 `[T, q_heads, D]`. Tokens from `query_starts[-1]` on are padding.
        k_pages: `[P, page, kv_heads, D]` of bfloat16, float8_e4m3fn or int8. Slots past a
            request's length may hold NaN, and so may their scales.
        v_pages: like `k_pages`.
        page_table: int32 `[S, max_pages]`. Entries that no query can see are never followed.
        kv_lens: int32 `[S]`, each request's length, its queries included.
        query_starts: int32 `[S + 1]`. Request i owns `q[query_starts[i]:query_starts[i + 1]]`,
            which are its last tokens.
        kv_scales: for int8 pages, the factors of the keys and of the values: float32
            `[P, kv_heads, page]` each.
        scale: the positive factor of the scores.
        window: if given, position p sees no key before p - window + 1.
        causal: whether position p sees no key after p.
        soft_cap: if given, a scaled score s becomes `soft_cap * tanh(s / soft_cap)`.
        sinks: if given, `[q_heads]`: each head's score for one more key, whose value is zero.
        tuning: tile sizes, by default `default_mosaic_tuning`'s.
        interpret: run on the CPU, slowly, with race detection.

    Returns:
        bfloat16 `[T, q_heads, D]`, whose padding rows are unspecified.
    """
    if not mosaic_available():
        raise ValueError(f"the Mosaic kernel needs jax 0.11.2 or later, not {jax.__version__}")
    from pallas_kernels.mosaic.launch import attend

    operands = Operands(q, k_pages, v_pages, page_table, kv_lens, query_starts, kv_scales)
    problem = Problem.of(operands, scale, window, causal, soft_cap)
    if problem.head_dim > MOSAIC_MAX_HEAD_DIM:
        raise ValueError(f"head size {problem.head_dim} needs triton_attention")
    tuning = tuning or default_mosaic_tuning(problem.head_dim, quantised=problem.quantised)
    blocks = tuning.blocks or target_card(interpret).multiprocessors
    return attend(operands, sinks, problem, tuning, blocks, interpret)


def triton_attention(
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    kv_lens: Array,
    query_starts: Array,
    kv_scales: tuple[Array, Array] | None = None,
    *,
    scale: float,
    window: int | None = None,
    causal: bool = True,
    soft_cap: float | None = None,
    sinks: Array | None = None,
    tuning: TritonTuning | None = None,
    interpret: bool = False,
) -> Array:
    """The contract of `mosaic_attention`, on any NVIDIA GPU from Ampere on. D may be 512."""
    require_triton()
    from pallas_kernels.triton_kernel import attend

    operands = Operands(q, k_pages, v_pages, page_table, kv_lens, query_starts, kv_scales)
    problem = Problem.of(operands, scale, window, causal, soft_cap)
    card = target_card(interpret)
    tuning = tuning or default_triton_tuning(problem.head_dim, card.shared_memory)
    return attend(
        operands, sinks, problem, tuning, tuning.blocks or card.multiprocessors, interpret
    )
