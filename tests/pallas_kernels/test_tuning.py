from functools import partial

import jax
import pytest

from pallas_kernels import (
    MosaicTuning,
    Tiling,
    TritonTuning,
    default_mosaic_tuning,
    mosaic_attention,
    mosaic_candidates,
)
from tests.ops.backends import require_pallas
from tests.pallas_kernels.shapes import operand_shapes


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_candidates_start_with_the_default_and_fit(head_dim):
    candidates = mosaic_candidates(head_dim)
    assert candidates[0] == default_mosaic_tuning(head_dim)
    assert len(set(candidates)) == len(candidates) > 1
    assert all(c.prefill.fits(head_dim) and c.decode.fits(head_dim) for c in candidates)


@pytest.mark.parametrize(
    ("build", "field"),
    [
        (lambda: Tiling(3, 64, 2), "consumers"),
        (lambda: Tiling(1, 96, 2), "keys"),
        (lambda: Tiling(1, 64, 1), "stages"),
        (lambda: MosaicTuning(decode=Tiling(2, 64, 2)), "decode.consumers"),
        (lambda: MosaicTuning(blocks=0), "blocks"),
        (lambda: TritonTuning(rows=48), "rows"),
    ],
)
def test_bad_sizes_are_refused_by_name(build, field):
    with pytest.raises(ValueError, match=field):
        build()


def test_a_tiling_too_large_for_the_head_size_is_refused():
    require_pallas("mosaic")
    attend = partial(mosaic_attention, scale=1.0, tuning=MosaicTuning(prefill=Tiling(2, 128, 4)))
    with pytest.raises(ValueError, match="overflows shared memory"):
        jax.eval_shape(attend, *operand_shapes())
