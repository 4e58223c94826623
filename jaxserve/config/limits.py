"""The sizes that follow from the settings, the model and the device."""

from dataclasses import dataclass
from functools import cached_property

from jaxserve.cache.kinds import CacheKind, FullAttention


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes that the engine settled on. The scheduler and the compiled steps share them."""

    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    block_size: int
    num_blocks: int
    max_drafts: int = 0
    """For one request in one step."""
    max_step_drafts: int = 0
    """For all requests together. Each needs a row of logits."""
    kv_lookahead: int = 0
    """How many later tokens the KV at a position depends on, as an EAGLE head's does."""
    more_groups: tuple[CacheKind, ...] = ()
    """The groups of layers after the first, each of which has a block table of its own."""
    num_host_blocks: int = 0
    adapter_slots: int = 0
    adapter_rank: int = 0

    @property
    def max_logits(self) -> int:
        return min(self.max_num_seqs + self.max_step_drafts, self.max_num_batched_tokens)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    @cached_property
    def groups(self) -> tuple[CacheKind, ...]:
        """The first keeps every block, and a drafter's layers use its table too."""
        return FullAttention(self.block_size), *self.more_groups

    def blocks_at_peak(self, num_tokens: int) -> int:
        """The most that a sequence of this length holds at once."""
        in_steps = self.max_num_batched_tokens + 2 * self.max_drafts
        return sum(self.blocks_for(kind.peak_tokens(num_tokens, in_steps)) for kind in self.groups)

    @property
    def pool_tokens(self) -> int:
        """What the pool holds of requests of the greatest length."""
        own, peak = self.blocks_for(self.max_model_len), self.blocks_at_peak(self.max_model_len)
        return self.num_blocks * self.block_size * own // peak
