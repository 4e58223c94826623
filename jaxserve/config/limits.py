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
    kinds: tuple[CacheKind, ...] = ()
    """The `groups`, unless there is one that keeps every block."""
    short_context: int | None = None
    """The KV of a sequence of up to this many tokens is of no use to a longer one."""
    snapshot_blocks: int = 0
    """How many blocks of the pool a copy of a sequence's recurrent state takes, if it has one."""
    num_host_blocks: int = 0
    adapter_slots: int = 0
    adapter_rank: int = 0
    image_rows: int = 0
    """How many tokens of the vision tower's output are kept, if there is a tower."""
    image_stages: int = 0
    """How many stages a tile's encoding can be cut into."""
    has_image_positions: bool = False
    """Whether images give tokens other positions than their indices, as M-RoPE does."""
    has_whole_spans: bool = False
    """Whether a tile's tokens attend both ways, so that no chunk may end among them."""

    @property
    def max_logits(self) -> int:
        return min(self.max_num_seqs + self.max_step_drafts, self.max_num_batched_tokens)

    def is_long(self, num_tokens: int) -> bool:
        return self.short_context is not None and num_tokens > self.short_context

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    @cached_property
    def groups(self) -> tuple[CacheKind, ...]:
        """Of layers, each with a block table of its own. A drafter's layers use the first's."""
        return self.kinds or (FullAttention(self.block_size),)

    def blocks_at_peak(self, num_tokens: int) -> int:
        """The most that a sequence of this length holds at once."""
        in_steps = self.max_num_batched_tokens + 2 * self.max_drafts
        return sum(self.blocks_for(kind.peak_tokens(num_tokens, in_steps)) for kind in self.groups)

    @property
    def pool_tokens(self) -> int:
        """What the pool holds of requests of the greatest length."""
        own, peak = self.blocks_for(self.max_model_len), self.blocks_at_peak(self.max_model_len)
        return self.num_blocks * self.block_size * own // peak
