"""What the suite that all backends share (tests/ops/test_dense.py) doesn't reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

from benchmarks.gpu.deviceless import A100, H100, L4, compile_for
from jaxserve.ops.checks.random_codes import random_matrix
from jaxserve.ops.formats import INT4, INT8, Grouped
from jaxserve.ops.pallas import PallasDense
from pallas_kernels import triton_expert_matmul, triton_matmul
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
        pytest.param(H100, Grouped("fp8", 128), 8192, 4096, 14336, id="H100 FP8 prefill"),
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
