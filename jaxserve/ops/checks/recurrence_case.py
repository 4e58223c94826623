"""Random recurrences with known answers, for the start-up check, tests and benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from jaxserve.cache.spec import RecurrentState
from jaxserve.ops.interface import RecurrenceOps, RowBatch, Writes

MAX_DRAFTS = 3
_WILD_ROW = 10**6


@dataclass(frozen=True)
class RecurrenceCase:
    """The first request starts afresh, the short ones have drafts, and all the rest is NaN."""

    is_delta: bool
    matrices: np.ndarray
    queries: np.ndarray
    writes: Writes
    batch: RowBatch

    @staticmethod
    def random(lengths: Sequence[int], state: RecurrentState) -> "RecurrenceCase":
        rng, count, num_tokens = np.random.default_rng(0), len(lengths), sum(lengths)

        def padded(values: np.ndarray) -> np.ndarray:
            return np.concatenate([values, np.full_like(values[:1], np.nan)]).astype(np.float32)

        def unit_vectors() -> np.ndarray:
            """They lean one way, as real keys do."""
            vectors = rng.normal(0.5, 1, (num_tokens, state.key_heads, state.key_dim))
            return padded(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))

        by_head = num_tokens, state.value_heads
        writes = unit_vectors(), padded(rng.normal(size=(*by_head, state.value_dim)))
        gates = padded(-(rng.uniform(0, 1, by_head) ** 4)), padded(rng.uniform(0, 1, by_head))
        matrices = rng.normal(size=(count + 1, state.value_heads, state.key_dim, state.value_dim))
        rows = rng.permutation(count + 1)[:count]
        matrices[rows[0]] = np.nan
        kept = [1 if length <= 1 + MAX_DRAFTS else length for length in lengths]
        starts = np.cumsum([0, *lengths])
        columns = [*rows, _WILD_ROW], starts, [*lengths, 0], [*kept, 0], range(count + 1)
        batch = RowBatch._make(np.array(column, np.int32) for column in columns)
        matrices = matrices.astype(np.float32)
        return RecurrenceCase(
            state.is_delta, matrices, unit_vectors(), Writes._make((*writes, *gates)), batch
        )

    def error(self, ops: RecurrenceOps) -> float:
        """The largest difference in an output or in any row's matrices."""
        scan = jax.jit(partial(ops.scan, is_delta=self.is_delta, max_drafts=MAX_DRAFTS))
        out, matrices = map(np.asarray, scan(self.matrices, self.queries, self.writes, self.batch))
        right_out, right_matrices = self._expected()
        differences = out[: len(right_out)] - right_out, matrices - right_matrices
        return float(np.max([np.abs(difference).max() for difference in differences]))

    def _expected(self) -> tuple[np.ndarray, np.ndarray]:
        """In float64, one token at a time."""
        matrices, outputs = self.matrices.astype(float), []
        repeats = matrices.shape[1] // self.queries.shape[1]
        for row, start, length, kept, position in list(zip(*self.batch, strict=True))[:-1]:
            matrix = matrices[row] if position else np.zeros_like(matrices[row])
            for token in range(start, start + length):
                key, value, log_decay, rate = (np.asarray(x[token], float) for x in self.writes)
                key, query = key.repeat(repeats, 0), self.queries[token].repeat(repeats, 0)
                matrix = matrix * np.exp(log_decay)[:, None, None]
                value = value - self.is_delta * np.einsum("hk,hkv->hv", key, matrix)
                matrix = matrix + np.einsum("h,hk,hv->hkv", rate, key, value)
                outputs.append(np.einsum("hk,hkv->hv", query, matrix))
                if token - start + 1 == kept:
                    matrices[row] = matrix
        return np.stack(outputs), matrices
