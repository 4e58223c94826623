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


@dataclass(frozen=True)
class RecurrentState:
    """What stands for a whole sequence so far: a convolution's last inputs, and perhaps matrices.

    Each value head has a matrix `[key_dim, value_dim]`, and several may share a key head.
    """

    channels: int
    taps: int
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    is_delta: bool = False
    """Whether a token writes only what the matrix doesn't yet give for its key."""

    def window(self, max_drafts: int) -> int:
        """How many of the convolution's inputs are kept. Drafts may yet be rejected."""
        return max(self.taps - 1 + max_drafts, 1)

    def size(self, max_drafts: int) -> int:
        """In float32 values."""
        matrices = self.value_heads * self.key_dim * self.value_dim
        return self.window(max_drafts) * self.channels + matrices

    @property
    def input_size(self) -> int:
        """Of what a token writes to the matrices with."""
        return self.key_heads * self.key_dim + self.value_heads * (self.value_dim + 2)

    def on_device(self, num_shards: int) -> "RecurrentState":
        return replace(
            self,
            channels=self.channels // num_shards,
            key_heads=self.key_heads // num_shards,
            value_heads=self.value_heads // num_shards,
        )

    def splits_over(self, num_shards: int) -> bool:
        return self.channels % num_shards == 0 and self.key_heads % num_shards == 0
