import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from jaxserve.ops.checks.faults import AttentionNeeds, Needs, find_fault
from jaxserve.ops.checks.fused_case import norm_error, rope_error
from jaxserve.ops.interface import PageShape
from jaxserve.ops.pallas import PallasAttention, PallasDense

pytestmark = pytest.mark.pallas

ONE_ROUNDING = 2**-5  # Of a bfloat16 below 8.


@pytest.mark.parametrize("width", [64, 576])
def test_add_and_norm_equals_its_steps(width):
    assert norm_error(PallasDense(interpret=True), width) <= ONE_ROUNDING


@pytest.mark.parametrize(("heads", "page"), [(9, PageShape(16, 3, 64)), (4, PageShape(32, 1, 256))])
def test_rope_and_write_equals_its_steps(heads, page):
    assert rope_error(PallasAttention("triton", interpret=True), heads, page) <= ONE_ROUNDING


@pytest.mark.parametrize(("head_dim", "share"), [(128, 0.75), (128, 0.5), (96, 1)])
def test_a_part_of_a_head_turns(head_dim, share):
    ops = PallasAttention("triton", interpret=True)
    assert rope_error(ops, 3, PageShape(16, 1, head_dim), share) <= ONE_ROUNDING


def ignores_the_offset(right, *operands, **options):
    return right(*operands, **options | {"offset": 0})


def writes_skipped_tokens(right, *operands, **options):
    return right(*operands[:-1], jnp.abs(operands[-1]), **options)


def ignores_top_p(right, logits, temperature, min_p, top_k, top_p, live, **options):
    return right(logits, temperature, min_p, top_k, jnp.ones_like(top_p), live, **options)


def ranks_another(right, logits, token_ids, *rest, **options):
    return right(logits, token_ids - 1, *rest, **options)


@pytest.mark.parametrize(
    ("kernel", "function", "fault"),
    [
        ("norm", "triton_add_norm", ignores_the_offset),
        ("rope", "triton_rope_and_write", writes_skipped_tokens),
        pytest.param("sampling", "triton_cutoff", ignores_top_p, marks=pytest.mark.slow),
        pytest.param("sampling", "triton_summary", ranks_another, marks=pytest.mark.slow),
    ],
)
def test_the_start_up_check_passes_a_kernel_and_sees_a_fault(kernel, function, fault, monkeypatch):
    needs, right = (
        Needs((AttentionNeeds(2, PageShape(16, 1, 64)),), hidden_size=48),
        getattr(pallas_kernels, function),
    )
    assert find_fault(kernel, needs, interpret=True) is None
    monkeypatch.setattr(pallas_kernels, function, lambda *a, **k: fault(right, *a, **k))
    jax.clear_caches()
    assert "differs from the reference" in find_fault(kernel, needs, interpret=True)
    jax.clear_caches()


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"update must be float32 \(2, 8\)"):
        pallas_kernels.triton_add_norm(jnp.zeros((2, 8)), jnp.zeros(8), np.ones(8), epsilon=1)
