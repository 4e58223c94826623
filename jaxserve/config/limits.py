"""The sizes that follow from the settings, the model and the device."""

from dataclasses import dataclass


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
    window_groups: int = 0
    """Groups of windowed layers that have page tables of their own, and free their old blocks."""
    window: int = 0
    num_host_blocks: int = 0
    adapter_slots: int = 0
    adapter_rank: int = 0

    @property
    def max_logits(self) -> int:
        return min(self.max_num_seqs + self.max_step_drafts, self.max_num_batched_tokens)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def first_window_block(self, position: int) -> int:
        """The first that windowed layers read for this position."""
        return max(position - self.window + 1, 0) // self.block_size

    def blocks_at_peak(self, num_tokens: int) -> int:
        """The most that a request of this length holds at once."""
        span = self.window + self.max_num_batched_tokens + 2 * self.max_drafts + self.block_size
        windowed = self.blocks_for(min(num_tokens, span))
        return self.blocks_for(num_tokens) + self.window_groups * windowed

    @property
    def pool_tokens(self) -> int:
        """What the pool holds of requests of the greatest length."""
        own, peak = self.blocks_for(self.max_model_len), self.blocks_at_peak(self.max_model_len)
        return self.num_blocks * self.block_size * own // peak
