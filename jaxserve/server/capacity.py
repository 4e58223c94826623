"""Bounds the work that a server holds, over all its API servers."""

import fcntl
import mmap
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple, Self

from starlette.exceptions import HTTPException

_RETRY_SECONDS = 1
_COUNTS = struct.Struct("4q")


class Load(NamedTuple):
    requests: int = 0
    completions: int = 0
    tokens: int = 0
    refused: int = 0
    """Requests, since the start."""


class Ledger:
    """A `Load` in a nameless file, which each process maps. In one process, one thread uses it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self._memory = file, mmap.mmap(file.fileno(), _COUNTS.size)

    @classmethod
    def new(cls) -> Self:
        file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the ledger.
        file.truncate(_COUNTS.size)
        return cls(file)

    @property
    def load(self) -> Load:
        return Load._make(_COUNTS.unpack_from(self._memory))

    def add(self, change: Load, sign: int = 1) -> None:
        """Call it while `locked`."""
        sums = (old + sign * step for old, step in zip(self.load, change, strict=True))
        _COUNTS.pack_into(self._memory, 0, *sums)

    @contextmanager
    def locked(self) -> Iterator[None]:
        fcntl.lockf(self.file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self.file, fcntl.LOCK_UN)


class Capacity:
    def __init__(self, max_completions: int, max_tokens: int, ledger: Ledger) -> None:
        self._max_completions, self._max_tokens, self._ledger = max_completions, max_tokens, ledger

    @property
    def load(self) -> Load:
        with self._ledger.locked():
            return self._ledger.load

    @contextmanager
    def hold(self, completions: int, prompt_tokens: int) -> Iterator[None]:
        """An idle server takes any request, so that none is told to retry for ever."""
        ledger, own = self._ledger, Load(1, completions, prompt_tokens)
        with ledger.locked():
            others = ledger.load
            has_room = (
                others.completions + completions <= self._max_completions
                and others.tokens + prompt_tokens <= self._max_tokens
            )
            if others.requests and not has_room:
                ledger.add(Load(refused=1))
                raise HTTPException(503, "the queue is full", {"Retry-After": str(_RETRY_SECONDS)})
            ledger.add(own)
        try:
            yield
        finally:
            with ledger.locked():
                ledger.add(own, sign=-1)
