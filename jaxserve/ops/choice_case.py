"""A random batch for `ChoiceOps.verify`, on which a kernel is compared with plain XLA."""

from typing import NamedTuple

import jax
import numpy as np

from jaxserve.ops.acceptance import NO_DRAFT
from jaxserve.ops.interface import ChoiceOps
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
