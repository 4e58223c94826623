"""A random batch of logits, on which the sampling kernels are compared with plain XLA."""

from typing import NamedTuple

import jax
import numpy as np

from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.interface import ChoiceOps, Truncation
from jaxserve.ops.xla import XlaChoice

_verify_in_xla = jax.jit(XlaChoice().verify)


class ChoiceCase(NamedTuple):
    """The arguments of `verify`, in order."""

    logits: np.ndarray
    temperature: np.ndarray
    cutoff: np.ndarray
    keys: np.ndarray
    drafts: np.ndarray
    live: np.ndarray

    @classmethod
    def random(
        cls,
        live: int,
        vocab_size: int,
        padding: int = 0,
        temperatures: tuple[float, ...] = (1, 0, 0.6, 2),
    ) -> "ChoiceCase":
        """Requests of four drafts, most of them right. Some rows have a cut-off or a mask."""
        rng, rows = np.random.default_rng(0), live + padding
        index = np.arange(rows)
        logits = rng.standard_normal((rows, vocab_size), np.float32)
        logits[2::5, : vocab_size // 2] = -np.inf
        temperature = np.resize(np.array(temperatures, np.float32), rows)
        cutoff = np.where((index % 3 == 2) & (temperature > 0), logits.max(axis=1) - 1, -np.inf)
        logits[live:] = np.nan
        keys = rng.integers(2**32, size=(rows, 2), dtype=np.uint32)
        no_drafts = np.full(rows, NO_DRAFT, np.int32)
        case = cls(logits, temperature, cutoff, keys, no_drafts, np.array(live, np.int32))
        tokens = np.asarray(_verify_in_xla(*case)[0])
        drafts = np.where(index % 7 == 6, (tokens + 1) % vocab_size, tokens)
        is_last = (index % 5 == 4) | (index >= live - 1)
        return case._replace(drafts=np.where(is_last, no_drafts, drafts))

    def wrong_rows(self, ops: ChoiceOps) -> int:
        """How many rows differ from XLA's in token or accepted length, or give no valid id."""
        result, expected = np.array(jax.jit(ops.verify)(*self)), np.array(_verify_in_xla(*self))
        differs = (result != expected).any(axis=0) & (np.arange(len(self.logits)) < self.live)
        return int((differs | (result[0] < 0) | (result[0] >= self.logits.shape[1])).sum())

    def wrong_cutoffs(self, ops: ChoiceOps) -> int:
        """How many rows keep other tokens than XLA's, under a mix of limits."""
        rows = len(self.logits)
        min_p = np.resize(np.array([0, 0, 0.01], np.float32), rows)
        top_k = np.resize(np.array([0, 0, 1, 50, 8000], np.int32), rows)
        top_p = np.resize(np.array([0.9, 0.5, 1, 0.99, 0.9, 1, 0.05], np.float32), rows)

        def survivors(ops: ChoiceOps, slack: float) -> np.ndarray:
            limits = Truncation._make([min_p, top_k, np.where(top_p < 1, top_p + slack, top_p)])
            cutoff = jax.jit(ops.cutoff)(self.logits, self.temperature, limits, self.live)
            return (self.logits >= np.asarray(cutoff)[:, None]).sum(axis=1)[: self.live]

        # Sums in another order may put the edge on either side of a token that it nearly meets.
        fewest, most = (survivors(XlaChoice(), slack) for slack in (-1e-5, 1e-5))
        found = survivors(ops, 0)
        return int(((found < fewest) | (found > most)).sum())

    def wrong_summaries(self, ops: ChoiceOps, k: int = 5) -> int:
        """How many wanted rows differ from XLA's in what logprobs are made of."""
        index = np.arange(len(self.logits))
        is_wanted = (index < self.live) & (index % 4 != 1)
        token_ids = (self.logits.shape[1] - 1 - index).astype(np.int32)
        result, expected = (
            jax.jit(each.summarize, static_argnums=2)(self.logits, token_ids, k, is_wanted)
            for each in (ops, XlaChoice())
        )
        errors = np.abs(np.column_stack(result) - np.column_stack(expected)).max(axis=1)
        return int((~(errors < 1e-4) & is_wanted).sum())
