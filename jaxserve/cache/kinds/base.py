"""The questions that a kind of cache answers. `CacheManager` does the rest, for all alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class CacheKind(ABC):
    """A sequence's block table has a column for each `block_size` positions."""

    block_size: int

    @abstractmethod
    def first_column(self, position: int) -> int:
        """The first that a token at this position reads. Blocks before it can be freed."""

    @abstractmethod
    def longest_hit(self, most: int, is_cached: Callable[[int], bool]) -> int:
        """The most columns, up to `most`, after which a sequence could resume."""

    @abstractmethod
    def reserved_tokens(self, num_tokens: int) -> int:
        """For how many of its known tokens a sequence takes blocks when it is admitted."""

    @abstractmethod
    def peak_tokens(self, num_tokens: int, step_tokens: int) -> int:
        """For how many tokens a sequence of that length holds blocks at once, at most.

        `step_tokens` bounds those that it has in steps which are planned or running.
        """
