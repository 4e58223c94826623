"""A launched step's results, which reach the host when they are asked for."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxserve.sampling.logprobs import Scores, unpack_scores
from jaxserve.scheduler import Request


class StepResult(NamedTuple):
    samples: Iterable[tuple[Request, list[int], list[Scores] | None]]
    prompt_scores: Iterable[tuple[Request, list[Scores]]]


class LaunchedStep(NamedTuple):
    num_tokens: int
    sampled: list[Request]
    samples: Array | None
    scorings: list[tuple[Request, int, Array]]
    """A request, how many of the rows are live, and the rows."""

    def wait(self) -> StepResult:
        prompt_scores = [
            (request, unpack_scores(np.asarray(rows)[:count], request.params.prompt_logprobs or 0))
            for request, count, rows in self.scorings
        ]
        if self.samples is None:
            return StepResult((), prompt_scores)
        return StepResult(self._split(np.asarray(self.samples)), prompt_scores)

    def _split(self, rows: np.ndarray) -> Iterator[tuple[Request, list[int], list[Scores] | None]]:
        token_ids = rows[:, 0].tolist()
        for index, request in enumerate(self.sampled):
            own, num_top = slice(index, index + 1), request.params.logprobs
            scores = None if num_top is None else unpack_scores(rows[own], num_top)
            yield request, token_ids[own], scores
