"""A launched step's results, which reach the host when they are asked for."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxserve.requests.outputs import Scores
from jaxserve.runner.capture import Captured, LaunchedCapture
from jaxserve.runner.sample import BROKEN, REJECTED
from jaxserve.sampling.logprobs import unpack_scores
from jaxserve.scheduler import ScheduledChunk, Sequence

Sampled = tuple[ScheduledChunk, list[int], list[Scores] | None]
"""It has no tokens if its logits were not finite."""


class StepResult(NamedTuple):
    samples: list[Sampled]
    prompt_scores: list[tuple[Sequence, list[Scores]]]
    captured: list[Captured]

    @property
    def draft_outcomes(self) -> list[tuple[int, int]]:
        """How many were drafted and how many accepted, for each sequence that had drafts.

        Read it before the step is committed. It leaves out a sequence that had ended already.
        """
        return [
            (len(chunk.drafts), len(ids) - 1)
            for chunk, ids, _ in self.samples
            if chunk.drafts and ids and not chunk.sequence.finish_reason
        ]


class LaunchedStep(NamedTuple):
    num_tokens: int
    sampled: list[ScheduledChunk]
    samples: Array | None
    scorings: list[tuple[Sequence, int, Array]]
    """A sequence, how many of the rows are live, and the rows."""
    hidden_states: list[Array]
    """Rows for the sequences that want them: first of their new tokens, then of their scorings."""
    weight_version: int
    capture: LaunchedCapture | None

    def wait(self) -> StepResult:
        prompt_scores = [
            (
                sequence,
                unpack_scores(np.asarray(rows)[:count], sequence.params.prompt_logprobs or 0),
            )
            for sequence, count, rows in self.scorings
        ]
        captured = list(self.capture.wait()) if self.capture else []
        result = StepResult(list(self.sampled_tokens()), prompt_scores, captured)
        if self.hidden_states:
            self._attach_hidden_states(result)
        return result

    def _attach_hidden_states(self, result: StepResult) -> None:
        states = chain.from_iterable(map(np.asarray, self.hidden_states))
        wanted = [(g.sequence, 1 + len(g.drafts), scores or []) for g, _, scores in result.samples]
        wanted += [(sequence, len(scores), scores) for sequence, scores in result.prompt_scores]
        for sequence, count, scores in wanted:
            if sequence.params.hidden_states:
                own = zip(scores, list(islice(states, count)), strict=False)
                scores[:] = [entry._replace(hidden_state=state.copy()) for entry, state in own]

    def sampled_tokens(self) -> Iterator[Sampled]:
        if self.samples is None:
            return
        rows = np.asarray(self.samples)
        all_ids, start = rows[:, 0].tolist(), 0
        for chunk in self.sampled:
            end = start + 1 + len(chunk.drafts)
            token_ids, num_top = all_ids[start:end], chunk.sequence.params.logprobs
            while token_ids[-1] == REJECTED:
                token_ids.pop()
            if BROKEN in token_ids:
                yield chunk, [], None
            elif num_top is None:
                yield chunk, token_ids, None
            else:
                yield chunk, token_ids, unpack_scores(rows[start : start + len(token_ids)], num_top)
            start = end
