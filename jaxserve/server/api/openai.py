"""The frame of OpenAI's completions and chat completions: the header, usage and event syntax."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from fastapi import Request, Response

from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.api.schemas import GenerationRequest, StreamOptions
from jaxserve.server.encoding import Json, to_json
from jaxserve.server.endpoint import Endpoint, request_id_of, respond
from jaxserve.server.errors import error_body
from jaxserve.server.served_model import ServedModel

_LIGHT_REPLY = 20_000  # About as many numbers as take 2 ms to write.
_DONE = "data: [DONE]\n\n"


class OpenAIEndpoint(Endpoint):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    """This and `whole_kind` are values of the reply's `object`."""

    def __init__(
        self, model: ServedModel, body: GenerationRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        self.model, self.body, self.is_streamed = model, body, body.stream
        self._header = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": lora.lora_name if lora else model.name,
        }
        self._opening = f"data: {to_json(self._header)[:-1]},"
        options = body.stream_options or StreamOptions()
        self._ends_with_usage = options.include_usage
        self._always_has_usage = options.include_usage and options.continuous_usage_stats
        self._cached_tokens: dict[int, int] = {}
        self._completion_tokens = 0

    @classmethod
    async def serve(cls, model: ServedModel, body: GenerationRequest, http: Request) -> Response:
        make = partial(cls, model, body, request_id_of(http, body.request_id))
        return await respond(
            model, http, body.model, make, body.may_need_a_grammar, body.has_images
        )

    @abstractmethod
    def reply_fields(self, outputs: Sequence[RequestOutput]) -> Json:
        """The reply without its header and usage."""

    @abstractmethod
    def chunk_fields(self, index: int, output: RequestOutput) -> Iterator[Json]:
        """Each chunk without its header and usage."""

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        for index, output in enumerate(outputs):
            self._count(index, output)
        version = max(output.weight_version for output in outputs)
        ending = {"usage": self._usage(), "weight_version": version}
        return self._header | self.reply_fields(outputs) | ending

    def events(self, index: int, output: RequestOutput) -> str:
        self._count(index, output)
        ending = f',"weight_version":{output.weight_version}'
        if self._always_has_usage:
            ending += f',"usage":{to_json(self._usage())}'
        chunks = self.chunk_fields(index, output)
        return "".join([f"{self._opening}{to_json(c)[1:-1]}{ending}}}\n\n" for c in chunks])

    def last_events(self, error: Exception | None) -> str:
        if error:
            return f"data: {to_json(error_body(error))}\n\n{_DONE}"
        if self._ends_with_usage:
            return f'{self._opening}"choices":[],"usage":{to_json(self._usage())}}}\n\n{_DONE}'
        return _DONE

    def is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        per_token, per_prompt_token = self._weights
        weight = 0
        for output in outputs:
            for completion in output.outputs:
                weight += per_token * (10 + len(completion.token_ids))
                weight += per_prompt_token * len(output.prompt_token_ids)
        return weight > _LIGHT_REPLY

    @cached_property
    def _weights(self) -> tuple[int, int]:
        """About how many numbers are written for a token of the output, and for one of a prompt."""
        params = self.requests[0].params
        per_token = 1 if params.logprobs is None else 10 * (1 + params.logprobs)
        if params.prompt_logprobs is not None:
            return per_token, _LIGHT_REPLY
        return per_token, int(self.body.echo or self.body.return_token_ids)

    @cached_property
    def _prompt_tokens(self) -> int:
        """A prompt counts once, whatever its `n`."""
        return sum(len(request.prompt_token_ids) for request in self.requests)

    def _count(self, index: int, output: RequestOutput) -> None:
        self._cached_tokens[index] = output.num_cached_tokens
        for completion in output.outputs:
            self._completion_tokens += len(completion.token_ids)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }
