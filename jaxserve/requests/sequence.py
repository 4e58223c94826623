"""One sequence, as the scheduler, the cache and the runner see it. A request has `n` of them."""

from collections import abc
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from jaxserve.requests.hook_choices import NO_HOOKS, HookChoice
from jaxserve.requests.images import PromptImages
from jaxserve.requests.sampling_params import SamplingParams, TokenLists

FinishReason = Literal["stop", "length", "abort", "error"]

NO_BLOCK = -1
NO_ADAPTER = -1


class Rank(NamedTuple):
    """Lower is admitted sooner and preempted later."""

    priority: int
    turn: int
    """A request of many sequences gets a few in each turn, so that it holds up no newcomer."""
    arrival: int


class Adapter(Protocol):
    """A LoRA adapter. The runner loads it; the scheduler knows it by its contents' digest."""

    @property
    def digest(self) -> bytes: ...


class Grammar(Protocol):
    """Says which tokens a sequence may draw. The runner asks it; the scheduler only carries it."""

    @property
    def num_taken(self) -> int: ...

    def advance(self, new_tokens: abc.Sequence[int], drafts: abc.Sequence[int]) -> list[Any]: ...


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """There is no prefill phase and no decode phase, only a gap for steps to close.

    0                num_computed           len(token_ids) + num_pending        max_len
    |-- KV written or planned --|---------- the gap ----------|....................|
    """

    token_ids: abc.MutableSequence[int]
    prompt_len: int
    max_len: int
    params: SamplingParams
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0
    cache_salt: str | None = None
    siblings: abc.Sequence["Sequence"] = ()
    """The sequences of one prompt, this one among them."""
    num_unscored: int = 0
    """How many tokens at the prompt's end still need their logprobs, or the activations
    that predict them."""
    grammar: Grammar | None = None
    token_lists: TokenLists | None = None
    """The runner reads them. The scheduler only carries them."""
    adapter: Adapter | None = None
    hooks: HookChoice = NO_HOOKS
    images: PromptImages | None = None
    takes_drafts: bool = True

    rank: Rank = Rank(0, 0, 0)  # noqa: RUF009  It is immutable.
    row: int | None = None
    """Its row of device state, held while it runs."""
    block_tables: list[list[int]] = field(default_factory=list)
    """For each group of layers, its blocks by column. `NO_BLOCK` where one has been freed."""
    num_covered: int = 0
    """The positions for which every group has been given blocks."""
    adapter_slot: int = NO_ADAPTER
    block_hashes: list[bytes] = field(default_factory=list)
    num_published_blocks: int = 0
    has_stale_kv: bool = False
    """Whether earlier weights computed some of its KV, which no other prompt may then take."""
    is_long: bool = False
    """Whether its KV is that of a sequence past `Limits.short_context`."""
    cuts: list[int] = field(default_factory=list)
    """The positions ahead at which a chunk must end, for a snapshot of its recurrent state."""
    num_computed: int = 0
    num_pending: int = 0
    """Tokens that launched steps will sample, at most. The device knows them before the host."""
    is_decoding: bool = False
    """Whether a step has sampled for it since it was last admitted."""
    num_cached_tokens: int | None = None
    """Prompt tokens that it didn't have to compute, once first admitted."""
    num_restored: int = 0
    """Tokens that it has waited for, from host memory."""
    finish_reason: FinishReason | None = None

    @property
    def blocks(self) -> list[int]:
        """The first group's. With a drafter that keeps KV, it has one for every position."""
        return self.block_tables[0]

    @property
    def first_unscored(self) -> int:
        """The position whose logits score the next prompt token that needs a logprob."""
        return self.prompt_len - 1 - self.num_unscored

    @property
    def max_reusable(self) -> int:
        """How many tokens' KV may come from elsewhere: those whose logits nobody needs."""
        return self.first_unscored if self.num_unscored else len(self.token_ids) - 1

    def gap(self, start: int) -> int:
        """The most tokens that one step may compute for it, from position `start` on."""
        if self.cuts:
            return self.cuts[0] - start
        last = self.prompt_len - 1
        if self.siblings and start < last and self.max_len <= self.prompt_len + 1:
            return last - start  # Its first token ends it, so it lets its siblings join first.
        return len(self.token_ids) + self.num_pending - start

    def running_sibling(self) -> "Sequence | None":
        """One of the same prompt whose KV this sequence can start from."""
        if len(self.token_ids) > self.prompt_len:
            return None
        running = (sibling for sibling in self.siblings if sibling.row is not None)
        return next((sibling for sibling in running if sibling.is_long == self.is_long), None)

    def append(self, token_id: int) -> FinishReason | None:
        """Take a sampled token, and say why the sequence ends with it, if it does."""
        if len(self.token_ids) == self.max_len:  # It asked for prompt logprobs alone.
            return "length"
        if len(self.token_ids) == self.prompt_len:  # Until now, its siblings shared the array.
            self.token_ids = self.token_ids[:]
        self.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) == self.max_len else None
