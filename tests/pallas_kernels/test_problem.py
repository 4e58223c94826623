"""What the kernels refuse."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from tests.pallas_kernels.shapes import operand_shapes


def replaced(name, shape, dtype):
    return operand_shapes()._replace(**{name: jax.ShapeDtypeStruct(shape, dtype)})


@pytest.mark.parametrize("name", ["mosaic", "triton"])
@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        (operand_shapes(head_dim=80), {}, "head size"),
        (operand_shapes(page=8), {}, "page size"),
        (operand_shapes(q_heads=9), {}, "equal groups"),
        (operand_shapes(q_heads=65, kv_heads=1), {}, "at most 64"),
        (operand_shapes(tokens=0), {}, "q must have 3 non-empty axes"),
        (replaced("q", (4, 32, 128), jnp.float32), {}, "q must be bfloat16"),
        (replaced("v_pages", (9, 16, 8, 128), jnp.bfloat16), {}, "must match"),
        (replaced("query_starts", (64,), jnp.int32), {}, "query_starts of 65"),
        (operand_shapes(dtype="float16"), {}, "k_pages must be one of"),
        (replaced("v_pages", (4096, 16, 8, 128), jnp.int8), {}, "v_pages must be bfloat16"),
        (operand_shapes(dtype="int8")._replace(kv_scales=None), {}, "int8 pages need kv_scales"),
        (operand_shapes(), {"window": 0}, "window"),
        (operand_shapes(), {"scale": -1.0}, "scale"),
    ],
)
def test_unsupported_calls_are_refused_by_name(name, operands, options, message):
    if not getattr(pallas_kernels, f"{name}_available")():
        message = f"jax.*{jax.__version__}"
    kernel = getattr(pallas_kernels, f"{name}_attention")
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(kernel, **{"scale": 1.0, **options}), *operands)
