"""What the suite that all backends share (tests/ops/test_dense.py) doesn't reach."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks.gpu.deviceless import A100, H100, L4, compile_for
from jaxserve.ops.checks.random_codes import random_matrix
from jaxserve.ops.formats import INT4, INT8, Grouped
from jaxserve.ops.pallas import PallasDense
from pallas_kernels import fp8_terms, matmul, triton_expert_matmul, triton_matmul
from pallas_kernels.card import target_card
from tests.deviceless import require_cuda_compiler

pytestmark = pytest.mark.pallas

OPS = PallasDense()
# Ampere's and Ada's smaller cards have the least shared memory.
SMALL_AMPERE = A100._replace(
    compute_capability="major: 8 minor: 6", shared_memory_per_block=99 * 1024
)


def test_tall_tiles_cross_bands_and_those_not_in_use_are_skipped():
    rng, experts, used = np.random.default_rng(0), np.int32([2, 0, 1, 1, 2, 0]), 5
    tiles = rng.integers(-3, 4, (6, 130, 20)).astype(jnp.bfloat16)
    weights = rng.integers(-127, 128, (3, 40, 20), np.int8)

    result = triton_expert_matmul(tiles, weights, None, experts, np.int32(used), interpret=True)

    expected = tiles.astype(np.float32) @ weights[experts].mT
    np.testing.assert_array_equal(result[:used], expected[:used])
    assert np.isnan(result[used:]).all()  # as the interpreter leaves what was never written


@pytest.mark.parametrize(
    ("target", "rows", "outputs", "inputs"),
    [
        pytest.param(H100, 8, 28672, 4096, id="H100 decode"),
        pytest.param(H100, 16384, 4096, 14336, id="H100 prefill"),
        pytest.param(A100, 1, 50257, 1001, id="A100 odd sizes"),
    ],
)
def test_an_int8_product_has_no_room_for_a_dequantised_matrix(target, rows, outputs, inputs):
    require_cuda_compiler()
    weight = jax.eval_shape(lambda: OPS.pack(jnp.zeros((outputs, inputs), "bfloat16"), format=INT8))
    operands = Shape((rows, inputs), "bfloat16"), weight, np.int32(rows)
    compiled = compile_for(target, OPS.linear, operands)
    assert "triton_matmul" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < weight.data.size // 100


@pytest.mark.parametrize(
    ("target", "format", "rows", "outputs", "inputs"),
    [
        pytest.param(H100, Grouped("fp4", 32), 16, 5760, 2880, id="H100 MXFP4"),
        pytest.param(A100, Grouped("uint4", 128), 1, 4096, 14336, id="A100 AWQ"),
        pytest.param(L4, INT4, 8, 4096, 14336, id="L4 int4"),
        pytest.param(A100, Grouped("uint8"), 8, 4096, 4096, id="A100 8 bits"),
        pytest.param(L4, Grouped("uint4", 128, True), 256, 4096, 4096, id="L4 ordered GPTQ"),
    ],
)
def test_grouped_codes_stay_packed_into_the_kernel(target, format, rows, outputs, inputs):
    require_cuda_compiler()
    row = random_matrix(format, (1, inputs))
    matrix = row.with_outputs(lambda own: Shape((outputs, own.shape[1]), own.dtype))
    weight = jax.eval_shape(OPS.pack_quantised, matrix)
    operands = Shape((rows, inputs), "bfloat16"), weight, np.int32(rows)
    compiled = compile_for(target, OPS.linear, operands)
    assert "triton_matmul" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < weight.data.size // 100


def test_two_terms_of_fp8_hold_bfloat16_exactly():
    rng = np.random.default_rng(0)
    row_sizes = 2.0 ** rng.integers(-60, 60, (64, 1))
    rows = rng.choice([-1, 1], (64, 512)) * 2.0 ** rng.uniform(-13, 0, (64, 512)) * row_sizes
    rows[0] = 0
    rows = rows.astype(jnp.bfloat16)

    high, low, scales = (np.float64(own) for own in jax.jit(fp8_terms.split)(rows))

    np.testing.assert_array_equal((high + low / 16) * scales[:, None], np.float64(rows))


@pytest.mark.parametrize("has_fp8", [True, False])
@pytest.mark.parametrize("format", [Grouped("fp8"), Grouped("fp8", 128), Grouped("fp8", 32)])
def test_fp8_weights_give_the_dequantised_product_on_any_card(format, has_fp8, monkeypatch):
    card = target_card(interpret=True)._replace(has_fp8=has_fp8)
    monkeypatch.setattr(matmul, "target_card", lambda interpret: card)
    ops, matrix = PallasDense(interpret=True), random_matrix(format, (40, 320))
    x = np.random.default_rng(0).standard_normal((19, 320)).astype(jnp.bfloat16)
    weight = ops.pack_quantised(matrix)

    result = ops.matmul(x, weight, float32_result=True)

    expected = np.float64(x) @ np.float64(matrix.dequantised()).T
    # Widened weights are rounded to bfloat16; in FP8 they are multiplied as they are.
    np.testing.assert_allclose(result, expected, atol=(1e-5 if has_fp8 else 1e-2) * expected.max())


@pytest.mark.parametrize(
    ("target", "format", "rows", "in_fp8"),
    [
        pytest.param(H100, Grouped("fp8", 128), 8192, True, id="H100 prefill"),
        pytest.param(H100, Grouped("fp8"), 8, True, id="H100 decode"),
        pytest.param(L4, Grouped("fp8", 128), 256, True, id="L4"),
        pytest.param(A100, Grouped("fp8", 128), 8, False, id="A100"),
    ],
)
def test_cards_that_have_fp8_multiply_in_it(target, format, rows, in_fp8, tmp_path):
    require_cuda_compiler()
    outputs, inputs = 28672, 4096
    row = random_matrix(format, (1, inputs))
    matrix = row.with_outputs(lambda own: Shape((outputs, own.shape[1]), own.dtype))
    weight = jax.eval_shape(OPS.pack_quantised, matrix)
    operands = Shape((rows, inputs), "bfloat16"), weight, np.int32(rows)

    dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
    compiled = compile_for(target, OPS.linear, operands, compiler_options=dump)

    ptx = "".join(file.read_text() for file in tmp_path.glob("*.ptx"))
    products = re.findall(r"mma(?:_async)?\.sync\.aligned\S*", ptx)
    assert products and all(("e4m3.e4m3" in product) == in_fp8 for product in products)
    terms = 2 * rows * inputs
    assert compiled.memory_analysis().temp_size_in_bytes < terms + weight.data.size // 100


@pytest.mark.parametrize(
    ("target", "height", "dtype"), [(H100, 16, "int8"), (SMALL_AMPERE, 128, "bfloat16")]
)
def test_experts_compile(target, height, dtype):
    require_cuda_compiler()
    scales = Shape((128, 1536), "float32") if dtype == "int8" else None
    operands = Shape((64, height, 2048), "bfloat16"), Shape((128, 1536, 2048), dtype), scales
    routes = Shape((64,), "int32"), np.int32(0)
    compiled = compile_for(target, triton_expert_matmul, (*operands, *routes))
    assert compiled.memory_analysis().temp_size_in_bytes < 1536 * 2048


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        (Shape((8, 64), "float32"), Shape((32, 64), "int8"), "tiles must be bfloat16"),
        (Shape((8, 64), "bfloat16"), Shape((32, 65), "int8"), r"\(1, 8, 65\)"),
        (Shape((0, 64), "bfloat16"), Shape((32, 64), "int8"), "non-empty"),
        (Shape((8, 2**16), "bfloat16"), Shape((2**16, 2**16), "int8"), "would wrap"),
    ],
)
def test_unsupported_calls_are_refused(x, weights, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(triton_matmul, x, weights)
