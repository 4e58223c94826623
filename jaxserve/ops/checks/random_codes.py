"""Random matrices in the formats that only checkpoints supply."""

import jax.numpy as jnp
import numpy as np

from jaxserve.ops.formats.grouped import Grouped, Quantised, integer_entries
from pallas_kernels.codes import CODE_BITS

# Of a code's value, roughly.
_SPREADS = {"uint4": 6, "uint8": 100, "fp4": 3, "fp8": 100, "compact4": 30}


def random_matrix(format: Grouped, shape: tuple[int, ...], seed: int = 0) -> Quantised:
    """In bfloat16. A row has a length of about 1."""
    rng, (*rows, inputs) = np.random.default_rng(seed), shape
    limit, groups = 2 ** CODE_BITS[format.code], (*rows, -(-inputs // format.size))
    codes = rng.integers(limit, size=shape, dtype=np.uint8)
    scales = rng.uniform(0.5, 1.5, groups).astype(jnp.bfloat16)
    if format.code == "fp4":
        entries = scales
    elif format.code == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        entries = scales.astype(np.float32).view(np.int32)
    elif format.code == "compact4":
        entries = rng.integers(256, size=groups, dtype=np.uint8)
    else:
        entries = integer_entries(scales, rng.integers(limit, size=groups))
    factors = rng.uniform(0.5, 1.5, (*rows, 1)) * inputs**-0.5 / _SPREADS[format.code]
    index = rng.integers(groups[-1], size=(*rows[:-1], 1, inputs), dtype=np.int32)
    balance = rng.uniform(0.5, 1.5, (*rows[:-1], inputs)).astype(np.float32)
    return Quantised(
        format,
        codes,
        factors.astype(np.float32),
        entries,
        index if format.is_indexed else None,
        np.dtype(jnp.bfloat16),
        balance if format.code == "compact4" else None,
    )
