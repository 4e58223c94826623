"""One completion of a request, from the scheduler's tokens to a caller's updates."""

import uuid
from collections.abc import MutableSequence

from jaxserve.engine.activations import PendingActivations
from jaxserve.engine.messages import EngineRequest, Update
from jaxserve.requests.outputs import Scores
from jaxserve.requests.sequence import Adapter, Sequence
from jaxserve.text.constraint import GrammarState
from jaxserve.text.stream import TextStream
from jaxserve.text.tokenizer import Tokenizer


class Completion:
    """Turns its sequence's new tokens into text, and ends it at a stop string.

    That is done here and not by the client, so that no token is computed past a stop.
    """

    __slots__ = (
        "_grammar",
        "_text",
        "activations",
        "adapter",
        "index",
        "num_reported",
        "prompt_scores",
        "request",
        "sequence",
    )

    def __init__(
        self,
        request: EngineRequest,
        index: int,
        seed: int,
        adapter: Adapter | None,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.request, self.index, self.adapter = request, index, adapter
        self.num_reported = 0
        self._text = None
        if tokenizer and request.params.detokenize:
            self._text = TextStream(tokenizer, request.params, request.shown_token_ids)
        self._start(request.prompt_token_ids, seed, request.cache_salt)

    @property
    def is_isolated(self) -> bool:
        return not self.sequence.takes_drafts

    @property
    def grammar_has_failed(self) -> bool:
        return bool(self._grammar and self._grammar.failure)

    def isolate(self) -> None:
        """Goes on as a new sequence with no shared block and no draft, which may bring a NaN."""
        old = self.sequence
        self._start(old.token_ids[:], old.seed, cache_salt=uuid.uuid4().hex)
        self.sequence.takes_drafts = False
        if self.num_reported:
            self.sequence.num_cached_tokens = old.num_cached_tokens

    def _start(self, token_ids: MutableSequence[int], seed: int, cache_salt: str | None) -> None:
        request, prompt_len = self.request, len(self.request.prompt_token_ids)
        is_first = self.index == self.num_reported == 0
        scores_prompt = is_first and request.params.prompt_logprobs is not None
        self.prompt_scores: list[Scores] | None = [] if scores_prompt else None
        hooks, captures_prompt = request.hooks, is_first and bool(request.hooks.prompt_layers)
        self.activations = None
        if captures_prompt or hooks.reply_layers:
            self.activations = PendingActivations(hooks, captures_prompt)
        num_scored = prompt_len - 1 if request.num_scored is None else request.num_scored
        self._grammar = GrammarState(request.constraint) if request.constraint else None
        self.sequence = Sequence(
            token_ids=token_ids,
            prompt_len=prompt_len,
            max_len=request.max_len,
            params=request.params,
            seed=seed,
            stop_token_ids=request.stop_token_ids,
            priority=request.priority,
            cache_salt=cache_salt,
            images=request.images,
            num_unscored=num_scored if scores_prompt or captures_prompt else 0,
            grammar=self._grammar,
            token_lists=request.token_lists,
            adapter=self.adapter,
            hooks=hooks,
        )

    def report(self, scores: list[Scores] | None, weight_version: int) -> Update:
        """An update of the tokens that the request has gained. It may end at a stop string."""
        sequence, params, stream = self.sequence, self.request.params, self._text
        first = self.num_reported
        token_ids = list(sequence.token_ids[sequence.prompt_len + first :])
        text, finish_reason = "", sequence.finish_reason
        stop_reason: str | int | None = None
        for token_id in token_ids:
            self.num_reported += 1
            if token_id in sequence.stop_token_ids:
                stop_reason = token_id if token_id in (params.stop_token_ids or ()) else None
                if not params.include_stop_str_in_output:
                    break
            if stream:
                text += stream.push(token_id, self.num_reported > params.min_tokens)
                if stream.stopped_by is not None:
                    finish_reason, stop_reason = "stop", stream.stopped_by
                    del token_ids[self.num_reported - first :]
        if finish_reason and stream:
            text += stream.flush()
        prompt_scores, self.prompt_scores = self.prompt_scores, None
        activations = self.activations.take(len(token_ids)) if self.activations else None
        if finish_reason == "error":
            stop_reason = (self._grammar and self._grammar.failure) or "the model's logits were NaN"
            prompt_scores = activations = None
        return Update(
            self.request.key,
            self.index,
            token_ids,
            text,
            scores and scores[: len(token_ids)],
            finish_reason,
            stop_reason,
            sequence.num_cached_tokens or 0,
            prompt_scores,
            weight_version,
            activations,
        )
