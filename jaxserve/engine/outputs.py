"""Gathers a request's updates into `RequestOutput`s, on the caller's thread."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxserve.engine.activations import ByLayer, joined
from jaxserve.engine.messages import EngineRequest, Update
from jaxserve.requests.outputs import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    Scores,
    TokenLogprobs,
)
from jaxserve.requests.sampling_params import RequestOutputKind
from jaxserve.text.tokenizer import Tokenizer


class OutputBuilder:
    """Updates that nobody has taken yet merge, so a slow reader costs no more than its reply."""

    def __init__(self, request: EngineRequest, tokenizer: Tokenizer | None = None) -> None:
        self.request, self._tokenizer = request, tokenizer if request.params.detokenize else None
        self._is_delta = request.params.output_kind is RequestOutputKind.DELTA
        self._completions = [self._empty(index, 0.0) for index in range(request.params.n)]
        self._changed: set[int] = set()
        self._num_unfinished = request.params.n
        self._num_cached_tokens: int | None = None
        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        self._weight_version = 0
        self._states: list[list[np.ndarray | None]] = [[] for _ in self._completions]
        self._prompt_states: np.ndarray | None = None
        self._activations: dict[int, list[ByLayer]] = {}  # By completion.
        self._prompt_activations: ByLayer | None = None

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    @property
    def has_output(self) -> bool:
        if self.request.params.output_kind is RequestOutputKind.FINAL_ONLY and not self.finished:
            return False
        # The first completion brings what is known of the prompt.
        return bool(self._changed) and self._num_cached_tokens is not None

    def add(self, update: Update) -> None:
        completion = self._completions[update.completion]
        self._changed.add(update.completion)
        completion.text += update.text
        completion.pooled = update.pooled
        completion.token_ids += update.token_ids
        completion.weight_versions += [update.weight_version] * len(update.token_ids)
        self._weight_version = update.weight_version
        if new := update.activations:
            if new.reply:
                self._activations.setdefault(update.completion, []).append(new.reply)
            self._prompt_activations = new.prompt or self._prompt_activations
        if self.request.params.hidden_states:
            self._states[update.completion] += [
                scores.hidden_state for scores in update.scores or ()
            ]
            if update.prompt_scores is not None:
                self._prompt_states = self._stack([s.hidden_state for s in update.prompt_scores])
        if (
            update.scores
            and completion.logprobs is not None
            and completion.cumulative_logprob is not None
        ):
            completion.logprobs += map(self._logprobs, update.scores)
            for scores in update.scores:
                completion.cumulative_logprob += scores.logprob
        if update.finish_reason:
            completion.finish_reason, completion.stop_reason = (
                update.finish_reason,
                update.stop_reason,
            )
            self._num_unfinished -= 1
        if update.completion == 0:
            self._num_cached_tokens = update.num_cached_tokens
        if update.prompt_scores is not None:
            self._prompt_logprobs = [None, *map(self._logprobs, update.prompt_scores)]

    def take(self) -> RequestOutput:
        request, prompt_logprobs, prompt_states = (
            self.request,
            self._prompt_logprobs,
            self._prompt_states,
        )
        if request.params.hidden_states:
            for index in self._changed:
                self._completions[index].hidden_states = self._stack(self._states[index])
        prompt_activations = self._prompt_activations
        if self._activations:
            for index in self._changed:
                self._completions[index].activations = joined(self._activations.get(index, []))
        if self._is_delta:
            outputs = [self._completions[index] for index in sorted(self._changed)]
            for output in outputs:
                self._completions[output.index] = self._empty(
                    output.index, output.cumulative_logprob
                )
                self._states[output.index] = []
            self._prompt_logprobs = self._prompt_states = self._prompt_activations = None
            self._activations.clear()
        else:
            outputs = [_snapshot(completion) for completion in self._completions]
        self._changed.clear()
        return RequestOutput(
            request.request_id,
            request.prompt,
            self._prompt_token_ids,
            prompt_logprobs,
            outputs,
            self.finished,
            self._num_cached_tokens or 0,
            self._weight_version,
            prompt_states,
            prompt_activations,
        )

    @cached_property
    def _prompt_token_ids(self) -> list[int]:
        """The caller may edit it, so it is a copy."""
        return list(self.request.prompt_token_ids)

    @staticmethod
    def _stack(states: list) -> np.ndarray:
        return np.stack(states) if states else np.zeros((0, 0), np.float32)

    def _empty(self, index: int, cumulative_logprob: float | None) -> CompletionOutput:
        if self.request.params.logprobs is None:
            return CompletionOutput(index, "", [], None, None)
        return CompletionOutput(index, "", [], cumulative_logprob, [])

    def _logprobs(self, scores: Scores) -> TokenLogprobs:
        return as_logprobs(scores, self._tokenizer)


class ScoresBuilder(OutputBuilder):
    """For the server, which leaves each position as its `Scores`, a quarter of the size, and the
    prompt as its array, until it writes them."""

    def _logprobs(self, scores: Scores) -> Any:
        return scores

    @cached_property
    def _prompt_token_ids(self) -> Any:
        return self.request.prompt_token_ids


def as_logprobs(scores: Scores, tokenizer: Tokenizer | None) -> TokenLogprobs:
    def entry(token_id: int, logprob: float, rank: int) -> tuple[int, Logprob]:
        text = tokenizer.token_text(token_id) if tokenizer else None
        return token_id, Logprob(logprob, rank, text)

    ranks = range(1, len(scores.top_ids) + 1)
    top = map(entry, scores.top_ids, scores.top_logprobs, ranks)
    return dict([entry(scores.token_id, scores.logprob, scores.rank), *top])


def _snapshot(completion: CompletionOutput) -> CompletionOutput:
    logprobs = None if completion.logprobs is None else list(completion.logprobs)
    token_ids, versions = list(completion.token_ids), list(completion.weight_versions)
    return replace(completion, token_ids=token_ids, logprobs=logprobs, weight_versions=versions)
