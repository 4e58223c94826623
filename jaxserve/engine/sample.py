"""One sample of a job, from the scheduler's tokens to a caller's updates."""

import uuid

from jaxserve.engine.job import Job, Update
from jaxserve.sampling.logprobs import Scores
from jaxserve.scheduler import Sequence
from jaxserve.text.constraint import GrammarState
from jaxserve.text.stream import TextStream
from jaxserve.text.tokenizer import Tokenizer


class Sample:
    __slots__ = ("_grammar", "_text", "index", "job", "num_reported", "prompt_scores", "sequence")

    def __init__(self, job: Job, index: int, seed: int, tokenizer: Tokenizer | None) -> None:
        self.job, self.index = job, index
        self.num_reported = 0
        self._text = None
        if tokenizer and job.params.detokenize:
            self._text = TextStream(tokenizer, job.params, job.shown_token_ids)
        self._start(job.prompt_token_ids, seed, job.cache_salt)

    @property
    def is_isolated(self) -> bool:
        return not self.sequence.takes_drafts

    @property
    def grammar_has_failed(self) -> bool:
        return bool(self._grammar and self._grammar.failure)

    def isolate(self) -> None:
        """Go on as a new request that shares no block and takes no draft, which may bring a NaN."""
        old = self.sequence
        self._start(list(old.token_ids), old.seed, cache_salt=uuid.uuid4().hex)
        self.sequence.takes_drafts = False
        if self.num_reported:
            self.sequence.num_cached_tokens = old.num_cached_tokens

    def _start(self, token_ids: list[int], seed: int, cache_salt: str | None) -> None:
        job, prompt_len = self.job, len(self.job.prompt_token_ids)
        is_first = self.index == self.num_reported == 0
        scores_prompt = is_first and job.params.prompt_logprobs is not None
        self.prompt_scores: list[Scores] | None = [] if scores_prompt else None
        num_scored = prompt_len - 1 if job.num_scored is None else job.num_scored
        self._grammar = GrammarState(job.constraint) if job.constraint else None
        self.sequence = Sequence(
            token_ids=token_ids,
            prompt_len=prompt_len,
            max_len=job.max_len,
            params=job.params,
            seed=seed,
            stop_token_ids=job.stop_token_ids,
            priority=job.priority,
            cache_salt=cache_salt,
            num_unscored=num_scored if scores_prompt else 0,
            grammar=self._grammar,
            token_lists=job.token_lists,
            adapter=job.adapter,
        )

    def report(self, scores: list[Scores] | None, weight_version: int) -> Update:
        """An update of the tokens that the request has gained. It may end at a stop string."""
        sequence, params, stream = self.sequence, self.job.params, self._text
        first = self.num_reported
        token_ids = sequence.token_ids[sequence.prompt_len + first :]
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
        if finish_reason == "error":
            stop_reason = (self._grammar and self._grammar.failure) or "the model's logits were NaN"
            prompt_scores = None
        return Update(
            self.job,
            self.index,
            token_ids,
            text,
            scores and scores[: len(token_ids)],
            finish_reason,
            stop_reason,
            sequence.num_cached_tokens or 0,
            prompt_scores,
            weight_version,
        )
