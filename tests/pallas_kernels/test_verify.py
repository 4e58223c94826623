"""What the suite that all backends share (tests/ops/test_choice.py) doesn't reach."""

import jax
import numpy as np
import pytest

from benchmarks.gpu.deviceless import A100, H100, compile_for
from jaxserve.ops import noise
from jaxserve.ops.checks.choice_case import ChoiceCase
from jaxserve.ops.pallas import PallasChoice
from pallas_kernels import triton_verify
from pallas_kernels.noise import gumbel
from tests.deviceless import require_cuda_compiler

pytestmark = pytest.mark.pallas


def blank(rows, vocab_size):
    """Greedy rows of equal logits, with no drafts."""
    return ChoiceCase(
        logits=np.zeros((rows, vocab_size), np.float32),
        temperature=np.zeros(rows, np.float32),
        cutoff=np.full(rows, -np.inf, np.float32),
        keys=np.zeros((rows, 2), np.uint32),
        drafts=np.full(rows, -1, np.int32),
        live=np.int32(rows),
    )


def test_the_noise_is_the_engines():
    keys = np.uint32([[2**32 - 5, 0x9ABCDEF0]])
    ours = jax.jit(gumbel)(tuple(keys[0]), np.arange(200_000))
    np.testing.assert_array_equal(ours, jax.jit(noise.gumbel, static_argnums=1)(keys, 200_000)[0])


@pytest.mark.parametrize(
    ("live", "vocab_size", "padding"),
    [(3, 5003, 1), (500, 2100, 12)],
    ids=["many pieces", "pieces of two steps"],
)
def test_it_agrees_with_xla(live, vocab_size, padding):
    case = ChoiceCase.random(live, vocab_size, padding)
    assert case.wrong_rows(PallasChoice(interpret=True)) == 0


def test_the_first_of_equals_wins_across_lanes_steps_and_pieces():
    case = blank(512, 2100)
    for row, equals in enumerate([(7, 1031), (1000, 1030), (1500, 2050), (2099,)]):
        case.logits[row, equals] = 1
    tokens, _ = triton_verify(*case, interpret=True)
    assert tokens[:5].tolist() == [7, 1000, 1500, 2099, 0]


@pytest.mark.parametrize(("target", "rows"), [(H100, 1), (A100, 40)], ids=["H100", "A100"])
def test_it_compiles_with_no_copy_of_the_logits(target, rows):
    require_cuda_compiler()
    compiled = compile_for(target, triton_verify, blank(rows, 50257))
    assert "triton_verify_scan" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 50257


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", np.zeros((2, 0), np.float32)),
        ("logits", np.zeros((2, 9), np.float16)),
        ("keys", np.zeros(2, np.uint32)),
        ("drafts", np.zeros(1, np.int32)),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        triton_verify(*blank(2, 9)._replace(**{name: value}))
