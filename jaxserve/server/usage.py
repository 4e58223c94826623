"""Counts a request's tokens."""

from collections.abc import Sequence

from jaxserve.engine.job import Job
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.encoding import Json


class Usage:
    """A prompt counts once, whatever its `n`."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._prompt_tokens = sum(len(job.prompt_token_ids) for job in jobs)
        self._cached_tokens = [0] * len(jobs)
        self._completion_tokens = 0

    def add(self, job_index: int, output: RequestOutput) -> None:
        self._cached_tokens[job_index] = output.num_cached_tokens
        for sample in output.outputs:
            self._completion_tokens += len(sample.token_ids)

    def as_json(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }
