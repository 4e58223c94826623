"""Token choice on the CPU kernels."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxserve.ops.acceptance import accepted_lengths
from jaxserve.ops.cpu.library import Kernels, check_shape
from jaxserve.ops.interface import Summary, Truncation
from jaxserve.ops.xla.top_tokens import rank_tokens


@dataclass(frozen=True)
class CpuChoice:
    kernels: Kernels
    name: str = "cpu"

    def cutoff(self, logits: Array, temperature: Array, limits: Truncation, live: Array) -> Array:
        for name, setting in {"temperature": temperature, **limits._asdict()}.items():
            check_shape(name, setting, len(logits))
        cutoffs = ShapeDtypeStruct((len(logits),), jnp.float32)
        return self.kernels.call("cutoff", cutoffs, logits, temperature, *limits, live)

    def draw(
        self, logits: Array, temperature: Array, cutoff: Array, keys: Array, live: Array
    ) -> Array:
        check_shape("temperature", temperature, len(logits))
        check_shape("cutoff", cutoff, len(logits))
        check_shape("keys", keys, len(logits), 2)
        tokens = ShapeDtypeStruct((len(logits),), jnp.int32)
        return self.kernels.call("draw", tokens, logits, temperature, cutoff, keys, live)

    def verify(
        self,
        logits: Array,
        temperature: Array,
        cutoff: Array,
        keys: Array,
        drafts: Array,
        live: Array,
    ) -> tuple[Array, Array]:
        token_ids = self.draw(logits, temperature, cutoff, keys, live)
        return token_ids, accepted_lengths(token_ids, drafts)

    def summarize(self, logits: Array, token_ids: Array, k: int, is_wanted: Array) -> Summary:
        live = jnp.where(is_wanted, 1 + jnp.arange(len(logits), dtype=jnp.int32), 0).max()
        per_row = ShapeDtypeStruct((len(logits),), jnp.float32)
        normalizers = self.kernels.call("log_normalizer", per_row, logits, live)
        return Summary(normalizers, *rank_tokens(logits, token_ids), *lax.top_k(logits, k))
