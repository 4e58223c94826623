"""What a layer says that it caches."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PagedKV:
    """A key and a value for each token and KV head."""

    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    """If a position sees only this many, itself included, older ones needn't be kept."""
    source: int | None = None
    """An earlier layer whose KV it reads, and so keeps none."""
    soft_cap: float | None = None
    has_sinks: bool = False
    """These two are as in `AttentionOptions`. A kernel's start-up check needs them."""

    @property
    def width(self) -> int:
        """Of a token's keys, and of its values."""
        return self.kv_heads * self.head_dim

    def on_device(self, num_shards: int) -> "PagedKV":
        """One device's share. With fewer KV heads than devices, each has a copy of one."""
        kv_heads = max(self.kv_heads // num_shards, 1)
        return replace(self, query_heads=self.query_heads // num_shards, kv_heads=kv_heads)

    def splits_over(self, num_shards: int) -> bool:
        """Each device needs equally many query heads, with the KV heads that those read."""
        shares_kv = self.kv_heads % num_shards == 0 or num_shards % self.kv_heads == 0
        return self.query_heads % num_shards == 0 and shares_kv
