"""Bounds the work that the server holds. Everything here runs on the event loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

_RETRY_SECONDS = 1


class Capacity:
    def __init__(self, max_samples: int, max_tokens: int) -> None:
        self._max_samples, self._max_tokens = max_samples, max_tokens
        self._samples = self._tokens = 0
        self.num_requests = 0
        self.num_refused = 0

    @contextmanager
    def hold(self, samples: int, prompt_tokens: int) -> Iterator[None]:
        """An idle server takes any request, so that none is told to retry for ever."""
        total_samples, total_tokens = self._samples + samples, self._tokens + prompt_tokens
        is_full = total_samples > self._max_samples or total_tokens > self._max_tokens
        if self.num_requests and is_full:
            self.num_refused += 1
            raise HTTPException(503, "the queue is full", {"Retry-After": str(_RETRY_SECONDS)})
        self.num_requests += 1
        self._samples, self._tokens = total_samples, total_tokens
        try:
            yield
        finally:
            self.num_requests -= 1
            self._samples -= samples
            self._tokens -= prompt_tokens
