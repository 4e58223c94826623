"""From a request's prompts to its jobs, which share one set of options."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

from jaxserve.engine.inputs import InputProcessor
from jaxserve.engine.job import Job
from jaxserve.engine.options import Options
from jaxserve.errors import RequestError
from jaxserve.models.adapter import Adapter
from jaxserve.server.logprobs import num_logprobs
from jaxserve.server.schemas import GenerationRequest


@dataclass(frozen=True)
class Sampling:
    """A request is refused for a length of its own that can't be met. A default shrinks to fit."""

    inputs: InputProcessor
    request: GenerationRequest
    options: Options
    has_own_length: bool
    output_len: int
    """What truncation must leave of the window."""

    def encode(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        if self.request.truncate_prompt_tokens is None:
            if isinstance(prompt, str):
                return self.inputs.encode(prompt, add_special_tokens)
            return prompt
        length, keeps_end = self._truncated_length, self.request.truncation_side == "left"
        if not isinstance(prompt, str):
            return prompt[-length:] if keeps_end else prompt[:length]
        tokenizer = self.inputs.require_tokenizer("prompt")
        if keeps_end:
            return tokenizer.encode_end(prompt, add_special_tokens, length)
        return tokenizer.encode(prompt, add_special_tokens, most=length)[:length]

    def job(self, token_ids: list[int], request_id: str, adapter: Adapter | None) -> Job:
        options, room = self.options, self.inputs.max_model_len - len(token_ids)
        options = replace(options, params=(params := copy.copy(options.params)))
        if not self.has_own_length and (params.max_tokens or 0) > room:
            params.max_tokens = None
        if self.request.min_tokens is None:
            params.min_tokens = min(params.min_tokens, max(room, 0))
        prompt = {"prompt_token_ids": token_ids, "cache_salt": self.request.cache_salt}
        return self.inputs.job(prompt, options, request_id, self.request.priority, adapter)

    def within_logprob_limit(self, jobs: list[Job], prompt_copies: int, limit: int) -> list[Job]:
        """The reply has each prompt's logprobs `prompt_copies` times."""
        params = self.options.params
        prompt_tokens = sum(len(job.prompt_token_ids) for job in jobs)
        of_prompts = num_logprobs(prompt_copies * prompt_tokens, params.prompt_logprobs)
        output_tokens = sum(job.max_len for job in jobs) - prompt_tokens
        total = of_prompts + num_logprobs(params.n * output_tokens, params.logprobs)
        if total <= limit:
            return jobs
        per_step = num_logprobs(params.n * len(jobs), params.logprobs)
        steps = (limit - of_prompts) // per_step if per_step else 0
        if self.has_own_length or steps < max(params.min_tokens, 1):
            field = "prompt_logprobs" if of_prompts > limit else "max_tokens"
            problem = f"allows a reply of {total} logprobs, and --max-reply-logprobs is {limit}"
            raise RequestError(field, problem)
        return [replace(j, max_len=min(j.max_len, len(j.prompt_token_ids) + steps)) for j in jobs]

    @cached_property
    def _truncated_length(self) -> int:
        asked, room = (
            self.request.truncate_prompt_tokens,
            self.inputs.max_model_len - self.output_len,
        )
        length = room if asked == -1 else asked or 0
        if not 0 < length <= room:
            problem = (
                f"must be -1 or from 1 to {room}, which is what the output leaves of the window"
            )
            raise RequestError("truncate_prompt_tokens", problem)
        return length
