"""How far an attention result is from the reference."""

from typing import Any

import numpy as np

from benchmarks.gpu.harness import Row

TOLERANCE = 0.02  # Rounding to bfloat16 gives about 0.004. Losing 64 keys of 32,768 gives 0.04.


def judge(result: Any, expected: Any) -> Row:
    """By the worst head's relative error: long contexts average to outputs near zero."""
    result, expected = (np.asarray(array, np.float32) for array in (result, expected))
    misses = np.linalg.norm(result.reshape(expected.shape) - expected, axis=-1)
    error = float((misses / np.linalg.norm(expected, axis=-1)).max())
    if error <= TOLERANCE:
        return {"error": error}
    return {"fault": f"differs from the reference by {error:.3g}, and {TOLERANCE} is allowed"}
