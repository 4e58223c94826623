"""From a body's prompts to the engine's requests, which share one set of options."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from jaxserve.engine.inputs import InputProcessor, Options
from jaxserve.engine.messages import EngineRequest
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.server.api.logprobs import num_logprobs
from jaxserve.server.api.schemas import SamplingRequest
from jaxserve.server.served_model import ServedModel


@dataclass(frozen=True)
class Sampling:
    """A request is refused for a length of its own that can't be met. A default shrinks to fit."""

    inputs: InputProcessor
    body: SamplingRequest
    options: Options
    has_own_length: bool
    output_len: int
    """What truncation must leave of the window."""

    @classmethod
    def of(
        cls,
        model: ServedModel,
        body: SamplingRequest,
        arguments: dict[str, Any],
        default_max_tokens: int | None,
        preamble: str | None = None,
    ) -> Self:
        """`arguments` are those of `SamplingParams` that the body gave."""
        chosen = model.with_defaults(arguments, default_max_tokens)
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        options = model.inputs.options(SamplingParams(**chosen, output_kind=kind), preamble)
        output_len = chosen["max_tokens"] if "max_tokens" in arguments else default_max_tokens or 1
        return cls(model.inputs, body, options, body.has_own_length, output_len)

    def encode(self, prompt: str | list[int], add_special_tokens: bool) -> list[int]:
        if self.body.truncate_prompt_tokens is None:
            if isinstance(prompt, str):
                return self.inputs.encode(prompt, add_special_tokens)
            return prompt
        length, keeps_end = self._truncated_length, self.body.truncation_side == "left"
        if not isinstance(prompt, str):
            return prompt[-length:] if keeps_end else prompt[:length]
        tokenizer = self.inputs.require_tokenizer("prompt")
        if keeps_end:
            return tokenizer.encode_end(prompt, add_special_tokens, length)
        return tokenizer.encode(prompt, add_special_tokens, most=length)[:length]

    def request(
        self, prompt: dict[str, Any], request_id: str, lora: LoRARequest | None
    ) -> EngineRequest:
        options, room = self.options, self.inputs.max_model_len - len(prompt["prompt_token_ids"])
        options = replace(options, params=(params := copy.copy(options.params)))
        if not self.has_own_length and (params.max_tokens or 0) > room:
            params.max_tokens = None
        if self.body.min_tokens is None:
            params.min_tokens = min(params.min_tokens, max(room, 0))
        prompt = prompt | {"cache_salt": self.body.cache_salt}
        return self.inputs.request(prompt, options, request_id, self.body.priority, lora)

    def within_logprob_limit(
        self, requests: list[EngineRequest], prompt_copies: int, limit: int
    ) -> list[EngineRequest]:
        """The reply has each prompt's logprobs `prompt_copies` times."""
        params = self.options.params
        prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        of_prompts = num_logprobs(prompt_copies * prompt_tokens, params.prompt_logprobs)
        output_tokens = sum(request.max_len for request in requests) - prompt_tokens
        total = of_prompts + num_logprobs(params.n * output_tokens, params.logprobs)
        if total <= limit:
            return requests
        per_step = num_logprobs(params.n * len(requests), params.logprobs)
        steps = (limit - of_prompts) // per_step if per_step else 0
        if self.has_own_length or steps < max(params.min_tokens, 1):
            field = "prompt_logprobs" if of_prompts > limit else "max_tokens"
            problem = f"allows a reply of {total} logprobs, and --max-reply-logprobs is {limit}"
            raise RequestError(field, problem)
        return [
            replace(r, max_len=min(r.max_len, len(r.prompt_token_ids) + steps)) for r in requests
        ]

    @cached_property
    def _truncated_length(self) -> int:
        asked, room = (
            self.body.truncate_prompt_tokens,
            self.inputs.max_model_len - self.output_len,
        )
        length = room if asked == -1 else asked or 0
        if not 0 < length <= room:
            problem = (
                f"must be -1 or from 1 to {room}, which is what the output leaves of the window"
            )
            raise RequestError("truncate_prompt_tokens", problem)
        return length
