"""/v1/completions"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidatorFunctionWrapHandler, WrapValidator, model_validator

from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from jaxserve.server.api.logprobs import LogprobWriter, TextOffsets
from jaxserve.server.api.openai import OpenAIEndpoint
from jaxserve.server.api.sampling import Sampling
from jaxserve.server.api.schemas import GenerationRequest, List, must_be
from jaxserve.server.encoding import Json
from jaxserve.server.errors import renaming
from jaxserve.server.middleware.body_limits import ParsingAside
from jaxserve.server.served_model import ServedModel

_DEFAULT_MAX_TOKENS = 16
# The step loop takes in a request's sequences at once, and each has its own copy of its prompt.
MAX_SEQUENCES, MAX_PROMPT_TOKENS = 4096, 2**24


def _without_a_copy(prompt: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """A batch may have millions of token ids."""
    if not (isinstance(prompt, list) and all(isinstance(one, list) for one in prompt)):
        return handler(prompt)
    for one in prompt:
        handler([one])
    return prompt


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        str | List[int] | List[str] | List[List[int]],
        WrapValidator(_without_a_copy),
        must_be("a string, a list of token ids, or a list of either"),
    ]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_for_chat(cls, body: Any) -> Any:
        for name in ("tools", "messages", "documents", "top_logprobs", "reasoning_effort"):
            if isinstance(body, dict) and body.get(name):
                raise RequestError(name, "is only for /v1/chat/completions")
        return body


def completion_routes(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=ParsingAside)

    @router.post("/v1/completions")
    async def complete(body: CompletionRequest, http: Request) -> Response:
        return await Completions.serve(model, body, http)

    return router


class Completions(OpenAIEndpoint):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    body: CompletionRequest

    def __init__(
        self, model: ServedModel, body: CompletionRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        super().__init__(model, body, request_id, lora)
        self._prompts = _each_prompt(body.prompt)
        arguments, n = _sampling_arguments(body), body.n or 1
        if len(self._prompts) * n > MAX_SEQUENCES:
            field = "n" if n > 1 else "prompt"
            raise RequestError(field, f"asks for over {MAX_SEQUENCES} samples, over all prompts")
        requests, num_tokens = [], 0
        with renaming(body.own_names()):
            arguments["structured_outputs"] = body.structure()
            sampling = Sampling.of(model, body, arguments, _DEFAULT_MAX_TOKENS)
            for index, prompt in enumerate(self._prompts):
                token_ids = sampling.encode(prompt, body.add_special_tokens)
                requests.append(sampling.request({"prompt_token_ids": token_ids}, request_id, lora))
                # An echo is of what the model saw, and the body's own list can be freed.
                if body.truncate_prompt_tokens or not isinstance(prompt, str):
                    self._prompts[index] = requests[-1].prompt_token_ids
                if (num_tokens := num_tokens + n * len(token_ids)) > MAX_PROMPT_TOKENS:
                    raise RequestError("prompt", f"has over {MAX_PROMPT_TOKENS} tokens in all")
            self.requests = sampling.within_logprob_limit(
                requests, n, model.options.max_reply_logprobs
            )
        self._logprobs = LogprobWriter(
            model.inputs.tokenizer, body.logprobs or 0, body.return_tokens_as_token_ids
        )
        # These come once for a prompt, and its choices may begin at different steps.
        self._prompt_logprobs: dict[int, list[TokenLogprobs | None]] = {}
        self._text_offsets: dict[int, TextOffsets] = {}  # For each choice that has begun.

    def reply_fields(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = (
            self._choices(prompt_index, output) for prompt_index, output in enumerate(outputs)
        )
        return {"choices": [choice for of_one_prompt in choices for choice in of_one_prompt]}

    def chunk_fields(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        for choice in self._choices(prompt_index, output):
            yield {"choices": [choice]}

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        if output.prompt_logprobs:
            self._prompt_logprobs[prompt_index] = output.prompt_logprobs
        for completion in output.outputs:
            index = prompt_index * self.requests[prompt_index].params.n + completion.index
            choice: Json = {
                "index": index,
                "text": completion.text,
                "logprobs": None,
                "finish_reason": completion.finish_reason,
                "stop_reason": completion.stop_reason,
            }
            is_first = index not in self._text_offsets
            if is_first:
                self._text_offsets[index] = TextOffsets(self.model.inputs.tokenizer)
                self._add_prompt(choice, prompt_index)
            if self.body.logprobs is not None:
                self._add_logprobs(choice, prompt_index, completion, is_first and self.body.echo)
            if self.body.return_token_ids:
                choice["token_ids"] = completion.token_ids
            yield choice

    def _add_prompt(self, choice: Json, prompt_index: int) -> None:
        if self.body.echo:
            choice["text"] = self._echo(prompt_index) + choice["text"]
        if self.body.return_token_ids:
            choice["prompt_token_ids"] = self.requests[prompt_index].prompt_token_ids
        if (num_top := self.body.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(
                self._prompt_logprobs[prompt_index], num_top
            )

    def _add_logprobs(
        self, choice: Json, prompt_index: int, completion: CompletionOutput, with_prompt: bool
    ) -> None:
        request, cursor = self.requests[prompt_index], self._text_offsets[choice["index"]]
        token_ids, offsets = completion.token_ids, []
        positions: Sequence[TokenLogprobs | None] = completion.logprobs or []
        if with_prompt:
            offsets = cursor.of_prompt(request.prompt_token_ids, self._echo(prompt_index))
            token_ids = [*request.prompt_token_ids, *token_ids]
            positions = [*self._prompt_logprobs[prompt_index], *positions]
        offsets += cursor.advance(completion.token_ids, request.params.skip_special_tokens)
        choice["logprobs"] = self._logprobs.for_completion(token_ids, positions, offsets)

    def _echo(self, prompt_index: int) -> str:
        prompt, tokenizer = self._prompts[prompt_index], self.model.inputs.tokenizer
        if not isinstance(prompt, str):  # Decoded once, for all its choices.
            prompt = self._prompts[prompt_index] = (
                tokenizer.decode(list(prompt)) if tokenizer else ""
            )
        return prompt


def _each_prompt(prompt: Any) -> list[Any]:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


def _sampling_arguments(body: CompletionRequest) -> dict[str, Any]:
    arguments = body.sampling_arguments() | {"logprobs": body.logprobs}
    # The engine runs a request for no tokens only if it scores the prompt.
    if body.echo and (body.logprobs is not None or arguments.get("max_tokens") == 0):
        least, most = sorted([body.prompt_logprobs or 0, body.logprobs or 0])
        arguments["prompt_logprobs"] = least if least < 0 else most  # -1 is all of them.
    return arguments
