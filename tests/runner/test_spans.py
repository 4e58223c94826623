"""Image tokens that attend both ways, on every backend."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.checks.attention_case import AttentionCase
from jaxserve.ops.interface import AttentionOptions, PageShape
from jaxserve.runner.batch import Batch
from jaxserve.runner.forward import PagedAttend, locate_tokens
from jaxserve.runner.spans import Spans
from tests.ops.backends import HOST_BACKENDS, PALLAS_BACKENDS, attention_backend

LENGTH, WINDOW = 12, 9
QUERY_LENS, KV_LENS = [1, 30, 12], [20, 70, 12]
IMAGES = (1, 2), (1, 16), (2, 0)
"""Each one's request, and its first token among that request's queries."""


@pytest.mark.parametrize("name", HOST_BACKENDS + PALLAS_BACKENDS)
def test_an_image_sees_all_of_itself_and_nothing_later(name):
    backend = attention_backend(name)
    case = AttentionCase.random(QUERY_LENS, KV_LENS, 2, PageShape(16, 1, 64), padding=21)
    expected, rows = case.expected(window=WINDOW), np.full(len(case.queries), -1)
    for request, offset in IMAGES:
        own = slice(start := sum(QUERY_LENS[:request]) + offset, start + LENGTH)
        end = KV_LENS[request] - QUERY_LENS[request] + offset + LENGTH
        alone = case.batch._make((case.batch.page_table[request][None], [end], [0, LENGTH]))
        image = replace(case, queries=case.queries[own], batch=alone)
        expected[own], rows[own] = image.expected(window=WINDOW, causal=False), 0
    owners = jnp.repeat(jnp.arange(3), np.array(QUERY_LENS), total_repeat_length=len(rows))
    batch = Batch._make([None] * len(Batch._fields))._replace(owners=owners, image_rows=rows)

    @jax.jit
    def attend(queries, kv):
        positions, slots = locate_tokens(case.batch, owners, 16)
        paged = PagedAttend(backend, case.batch, slots, spans=Spans.of(batch, positions, LENGTH))
        return paged(kv, queries, (), None, AttentionOptions(case.scale, WINDOW))[0]

    found = np.asarray(attend(case.queries, case.stored_by(backend)), float)
    np.testing.assert_allclose(found[: len(expected)], expected, atol=0.02)
