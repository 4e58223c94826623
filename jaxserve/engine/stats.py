"""What the step loop tells an observer of each step. Times are in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxserve.scheduler import FinishReason


@dataclass(frozen=True, kw_only=True)
class FinishedCompletion:
    key: int
    index: int
    n: int
    prompt_token_ids: Sequence[int]
    max_tokens: int
    cache_roots: tuple[str | None, bytes | None]
    """Its salt and its adapter's digest, which keep its prefixes apart from others'."""
    arrival_time: float
    reason: FinishReason
    num_generated: int
    queue_time: float
    prefill_time: float
    decode_time: float


@dataclass(kw_only=True)
class Stats:
    """The first group is the present state, the second totals since start-up, and the rest what
    has happened since the last report. A prompt counts once, whatever its `n`."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0
    num_state_blocks: int = 0
    """Of the pool, those that hold snapshots of recurrent state."""
    sleep_level: int | None = None
    running_adapters: tuple[str, ...] = ()
    waiting_adapters: tuple[str, ...] = ()

    total_preemptions: int = 0
    total_prefix_queries: int = 0
    total_prefix_hits: int = 0
    total_host_queries: int = 0
    total_host_hits: int = 0

    step_tokens: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    draft_outcomes: list[tuple[int, int]] = field(default_factory=list)
    """For each time that a request had drafts: how many, and how many were accepted."""
    first_token_latencies: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)
    longest_outputs: list[int] = field(default_factory=list)
    """For each request whose samples have all ended well, the tokens of its longest."""
    finished: list[FinishedCompletion] = field(default_factory=list)
