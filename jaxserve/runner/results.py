"""A launched step's results, which reach the host when they are asked for."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxserve.runner.sample import BROKEN, REJECTED
from jaxserve.sampling.logprobs import Scores, unpack_scores
from jaxserve.scheduler import Grant, Request

Sampled = tuple[Grant, list[int], list[Scores] | None]
"""It has no tokens if its logits were not finite."""


class StepResult(NamedTuple):
    samples: list[Sampled]
    prompt_scores: list[tuple[Request, list[Scores]]]

    @property
    def draft_outcomes(self) -> list[tuple[int, int]]:
        """How many were drafted and how many accepted, for each request that had drafts.

        Read it before the step is committed. It leaves out a request that had ended already.
        """
        return [
            (len(grant.drafts), len(ids) - 1)
            for grant, ids, _ in self.samples
            if grant.drafts and ids and not grant.request.finish_reason
        ]


class LaunchedStep(NamedTuple):
    start_time: float
    num_tokens: int
    sampled: list[Grant]
    samples: Array | None
    scorings: list[tuple[Request, int, Array]]
    """A request, how many of the rows are live, and the rows."""
    hidden_states: list[Array]
    """Rows for the requests that want them: first of their picks, then of their scorings."""
    weight_version: int

    def wait(self) -> StepResult:
        prompt_scores = [
            (request, unpack_scores(np.asarray(rows)[:count], request.params.prompt_logprobs or 0))
            for request, count, rows in self.scorings
        ]
        result = StepResult(list(self.sampled_tokens()), prompt_scores)
        if self.hidden_states:
            self._attach_hidden_states(result)
        return result

    def _attach_hidden_states(self, result: StepResult) -> None:
        states = chain.from_iterable(map(np.asarray, self.hidden_states))
        wanted = [(g.request, 1 + len(g.drafts), scores or []) for g, _, scores in result.samples]
        wanted += [(request, len(scores), scores) for request, scores in result.prompt_scores]
        for request, count, scores in wanted:
            if request.params.hidden_states:
                own = zip(scores, list(islice(states, count)), strict=False)
                scores[:] = [entry._replace(hidden_state=state.copy()) for entry, state in own]

    def sampled_tokens(self) -> Iterator[Sampled]:
        if self.samples is None:
            return
        rows = np.asarray(self.samples)
        all_ids, start = rows[:, 0].tolist(), 0
        for grant in self.sampled:
            end = start + 1 + len(grant.drafts)
            token_ids, num_top = all_ids[start:end], grant.request.params.logprobs
            while token_ids[-1] == REJECTED:
                token_ids.pop()
            if BROKEN in token_ids:
                yield grant, [], None
            elif num_top is None:
                yield grant, token_ids, None
            else:
                yield grant, token_ids, unpack_scores(rows[start : start + len(token_ids)], num_top)
            start = end
