"""/v1/completions"""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxserve.errors import RequestError
from jaxserve.requests.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from jaxserve.server.encoding import Json
from jaxserve.server.errors import renaming
from jaxserve.server.exchange import Exchange
from jaxserve.server.forms import form_names, length_names, requested_form
from jaxserve.server.logprobs import LogprobWriter, TextOffsets
from jaxserve.server.schemas import CompletionRequest
from jaxserve.server.served_model import ServedModel

_DEFAULT_MAX_TOKENS = 16
# The step loop takes in a request's samples at once, and each has its own copy of its prompt.
MAX_SEQUENCES, MAX_PROMPT_TOKENS = 4096, 2**24


class CompletionExchange(Exchange):
    request: CompletionRequest

    def __init__(self, model: ServedModel, request: CompletionRequest, request_id: str) -> None:
        super().__init__(model, request, f"cmpl-{request_id}", "text_completion")
        self._prompts = _each_prompt(request.prompt)
        arguments, n = _sampling_arguments(request), request.n or 1
        if len(self._prompts) * n > MAX_SEQUENCES:
            field = "n" if n > 1 else "prompt"
            raise RequestError(field, f"asks for over {MAX_SEQUENCES} samples, over all prompts")
        jobs, num_tokens = [], 0
        with renaming(form_names(request) | length_names(request)):
            arguments["structured_outputs"] = requested_form(request)
            sampling = model.sampling(request, arguments, _DEFAULT_MAX_TOKENS)
            for index, prompt in enumerate(self._prompts):
                token_ids = sampling.encode(prompt, request.add_special_tokens)
                jobs.append(sampling.job(token_ids, request_id, self.adapter))
                # An echo is of what the model saw, and the body's own list can be freed.
                if request.truncate_prompt_tokens or not isinstance(prompt, str):
                    self._prompts[index] = jobs[-1].prompt_token_ids
                if (num_tokens := num_tokens + n * len(token_ids)) > MAX_PROMPT_TOKENS:
                    raise RequestError("prompt", f"has over {MAX_PROMPT_TOKENS} tokens in all")
            self.jobs = sampling.within_logprob_limit(jobs, n, model.options.max_reply_logprobs)
        self._logprobs = LogprobWriter(
            model.inputs.tokenizer, request.logprobs or 0, request.return_tokens_as_token_ids
        )
        # These come once for a prompt, and its samples may begin at different steps.
        self._prompt_logprobs: dict[int, list[TokenLogprobs | None]] = {}
        self._text_offsets: dict[int, TextOffsets] = {}  # For each choice that has begun.

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = (self._choices(job_index, output) for job_index, output in enumerate(outputs))
        return {"choices": [choice for of_one_job in choices for choice in of_one_job]}

    def chunks(self, job_index: int, output: RequestOutput) -> Iterator[Json]:
        for choice in self._choices(job_index, output):
            yield {"choices": [choice]}

    def _choices(self, job_index: int, output: RequestOutput) -> Iterator[Json]:
        if output.prompt_logprobs:
            self._prompt_logprobs[job_index] = output.prompt_logprobs
        for sample in output.outputs:
            index = job_index * self.jobs[job_index].params.n + sample.index
            choice: Json = {
                "index": index,
                "text": sample.text,
                "logprobs": None,
                "finish_reason": sample.finish_reason,
                "stop_reason": sample.stop_reason,
            }
            is_first = index not in self._text_offsets
            if is_first:
                self._text_offsets[index] = TextOffsets(self.model.inputs.tokenizer)
                self._add_prompt(choice, job_index)
            if self.request.logprobs is not None:
                self._add_logprobs(choice, job_index, sample, is_first and self.request.echo)
            if self.request.return_token_ids:
                choice["token_ids"] = sample.token_ids
            yield choice

    def _add_prompt(self, choice: Json, job_index: int) -> None:
        if self.request.echo:
            choice["text"] = self._echo(job_index) + choice["text"]
        if self.request.return_token_ids:
            choice["prompt_token_ids"] = lambda: self.jobs[job_index].prompt_token_ids
        if (num_top := self.request.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(
                self._prompt_logprobs[job_index], num_top
            )

    def _add_logprobs(
        self, choice: Json, job_index: int, sample: CompletionOutput, with_prompt: bool
    ) -> None:
        job, cursor = self.jobs[job_index], self._text_offsets[choice["index"]]
        token_ids, offsets = sample.token_ids, []
        positions: Sequence[TokenLogprobs | None] = sample.logprobs or []
        if with_prompt:
            offsets = cursor.of_prompt(job.prompt_token_ids, self._echo(job_index))
            token_ids = job.prompt_token_ids + token_ids
            positions = [*self._prompt_logprobs[job_index], *positions]
        offsets += cursor.advance(sample.token_ids, job.params.skip_special_tokens)
        choice["logprobs"] = self._logprobs.for_completion(token_ids, positions, offsets)

    def _echo(self, job_index: int) -> str:
        prompt, tokenizer = self._prompts[job_index], self.model.inputs.tokenizer
        if not isinstance(prompt, str):  # Decoded once, for all its samples.
            prompt = self._prompts[job_index] = tokenizer.decode(prompt) if tokenizer else ""
        return prompt


def _each_prompt(prompt: Any) -> list[str | list[int]]:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


def _sampling_arguments(request: CompletionRequest) -> dict[str, Any]:
    arguments = request.sampling_arguments() | {"logprobs": request.logprobs}
    # The engine runs a request for no tokens only if it scores the prompt.
    if request.echo and (request.logprobs is not None or arguments.get("max_tokens") == 0):
        least, most = sorted([request.prompt_logprobs or 0, request.logprobs or 0])
        arguments["prompt_logprobs"] = least if least < 0 else most  # -1 is all of them.
    return arguments
