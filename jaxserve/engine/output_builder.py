"""Gathers a job's updates into `RequestOutput`s, on the caller's thread."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxserve.engine.job import Job, Update
from jaxserve.requests.outputs import CompletionOutput, Logprob, RequestOutput, TokenLogprobs
from jaxserve.requests.sampling_params import RequestOutputKind
from jaxserve.sampling.logprobs import Scores
from jaxserve.text.tokenizer import Tokenizer


class OutputBuilder:
    """Updates that nobody has taken yet merge, so a slow reader costs no more than its reply."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None) -> None:
        self._job, self._tokenizer = job, tokenizer if job.params.detokenize else None
        self._is_delta = job.params.output_kind is RequestOutputKind.DELTA
        self._samples = [self._empty(index, 0.0) for index in range(job.params.n)]
        self._changed: set[int] = set()
        self._num_unfinished = job.params.n
        self._num_cached_tokens: int | None = None
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        self._weight_version = 0
        self._states: list[list[np.ndarray | None]] = [[] for _ in self._samples]
        self._prompt_states: np.ndarray | None = None

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    @property
    def has_output(self) -> bool:
        if self._job.params.output_kind is RequestOutputKind.FINAL_ONLY and not self.finished:
            return False
        # The first sample brings what is known of the prompt.
        return bool(self._changed) and self._num_cached_tokens is not None

    def add(self, update: Update) -> None:
        sample = self._samples[update.sample]
        self._changed.add(update.sample)
        sample.text += update.text
        sample.token_ids += update.token_ids
        sample.weight_versions += [update.weight_version] * len(update.token_ids)
        self._weight_version = update.weight_version
        if self._job.params.hidden_states:
            self._states[update.sample] += [scores.hidden_state for scores in update.scores or ()]
            if update.prompt_scores is not None:
                self._prompt_states = self._stack([s.hidden_state for s in update.prompt_scores])
        if update.scores and sample.logprobs is not None and sample.cumulative_logprob is not None:
            sample.logprobs += map(self._logprobs, update.scores)
            for scores in update.scores:
                sample.cumulative_logprob += scores.logprob
        if update.finish_reason:
            sample.finish_reason, sample.stop_reason = update.finish_reason, update.stop_reason
            self._num_unfinished -= 1
        if update.sample == 0:
            self._num_cached_tokens = update.num_cached_tokens
        if update.prompt_scores is not None:
            self._prompt_logprobs = [None, *map(self._logprobs, update.prompt_scores)]

    def take(self) -> RequestOutput:
        job, prompt_logprobs, prompt_states = self._job, self._prompt_logprobs, self._prompt_states
        if job.params.hidden_states:
            for index in self._changed:
                self._samples[index].hidden_states = self._stack(self._states[index])
        if self._is_delta:
            outputs = [self._samples[index] for index in sorted(self._changed)]
            for output in outputs:
                self._samples[output.index] = self._empty(output.index, output.cumulative_logprob)
                self._states[output.index] = []
            self._prompt_logprobs = self._prompt_states = None
        else:
            outputs = [_snapshot(sample) for sample in self._samples]
        self._changed.clear()
        return RequestOutput(
            job.request_id,
            job.prompt,
            self._prompt_token_ids,
            prompt_logprobs,
            outputs,
            self.finished,
            self._num_cached_tokens or 0,
            self._weight_version,
            prompt_states,
        )

    @cached_property
    def _prompt_token_ids(self) -> list[int]:
        """The caller may edit it, and samples that are waiting still need the job's."""
        return list(self._job.prompt_token_ids)

    @staticmethod
    def _stack(states: list) -> np.ndarray:
        return np.stack(states) if states else np.zeros((0, 0), np.float32)

    def _empty(self, index: int, cumulative_logprob: float | None) -> CompletionOutput:
        if self._job.params.logprobs is None:
            return CompletionOutput(index, "", [], None, None)
        return CompletionOutput(index, "", [], cumulative_logprob, [])

    def _logprobs(self, scores: Scores) -> TokenLogprobs:
        return as_logprobs(scores, self._tokenizer)


def as_logprobs(scores: Scores, tokenizer: Tokenizer | None) -> TokenLogprobs:
    def entry(token_id: int, logprob: float, rank: int) -> tuple[int, Logprob]:
        text = tokenizer.token_text(token_id) if tokenizer else None
        return token_id, Logprob(logprob, rank, text)

    ranks = range(1, len(scores.top_ids) + 1)
    top = map(entry, scores.top_ids, scores.top_logprobs, ranks)
    return dict([entry(scores.token_id, scores.logprob, scores.rank), *top])


def _snapshot(sample: CompletionOutput) -> CompletionOutput:
    logprobs = None if sample.logprobs is None else list(sample.logprobs)
    token_ids, versions = list(sample.token_ids), list(sample.weight_versions)
    return replace(sample, token_ids=token_ids, logprobs=logprobs, weight_versions=versions)
