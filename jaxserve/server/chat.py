"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence

from jaxserve.engine.job import Job
from jaxserve.errors import RequestError
from jaxserve.outputs import CompletionOutput, RequestOutput
from jaxserve.server.encoding import Json
from jaxserve.server.exchange import Exchange
from jaxserve.server.logprobs import LogprobWriter, prompt_logprobs
from jaxserve.server.schemas import ChatRequest
from jaxserve.server.served_model import ServedModel


class ChatExchange(Exchange):
    request: ChatRequest

    def __init__(self, model: ServedModel, request: ChatRequest, request_id: str) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(model, request, f"chatcmpl-{request_id}", kind)
        self._adds_turn = request.add_generation_prompt
        if self._adds_turn is None:
            self._adds_turn = not request.continue_final_message
        self.jobs = [self._job(request_id)]
        self._role = "assistant" if self._adds_turn else request.messages[-1]["role"]
        self._echo = _echo(request.messages[-1], self._role) if request.echo else ""
        self._logprobs = LogprobWriter(
            model.intake.tokenizer, request.top_logprobs, request.return_tokens_as_token_ids
        )
        self._has_begun = False

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        [output] = outputs
        choices = [
            self._choice(sample, message={"role": self._role, "content": self._echo + sample.text})
            for sample in output.outputs
        ]
        return {"choices": choices, **self._about_prompt(output)}

    def chunks(self, job_index: int, output: RequestOutput) -> Iterator[Json]:
        # Sent any sooner, the role would pass for the first token in a benchmark.
        if not self._has_begun:
            self._has_begun = True
            delta = {"role": self._role, "content": self._echo}
            for index in range(self.jobs[0].params.n):
                choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                yield {"choices": [choice], **(self._about_prompt(output) if index == 0 else {})}
        for sample in output.outputs:
            yield {"choices": [self._choice(sample, delta={"content": sample.text})]}

    def _choice(self, sample: CompletionOutput, **content: Json) -> Json:
        choice: Json = {
            "index": sample.index,
            **content,
            "logprobs": None,
            "finish_reason": sample.finish_reason,
            "stop_reason": sample.stop_reason,
        }
        if sample.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(sample.token_ids, sample.logprobs)
        if self.request.return_token_ids:
            choice["token_ids"] = sample.token_ids
        return choice

    def _about_prompt(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if (num_top := self.request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(output.prompt_logprobs or [], num_top)
        return fields

    def _job(self, request_id: str) -> Job:
        request = self.request
        arguments = request.sampling_arguments()
        chat_names = {"prompt": "messages", "logprobs": "top_logprobs"}
        if request.max_completion_tokens is not None:
            arguments["max_tokens"] = request.max_completion_tokens
            chat_names["max_tokens"] = "max_completion_tokens"
        if request.logprobs:
            arguments["logprobs"] = request.top_logprobs
        elif request.top_logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        try:
            return self.model.job(request, request_id, self._encode(), arguments, None)
        except RequestError as error:
            raise RequestError(chat_names.get(error.field, error.field), error.problem) from None

    def _encode(self) -> list[int]:
        request = self.request
        tokenizer = self.model.intake.require_tokenizer("messages")
        documents = {} if request.documents is None else {"documents": request.documents}
        text = tokenizer.render_chat(
            request.messages,
            add_generation_prompt=bool(self._adds_turn),
            continue_final_message=request.continue_final_message,
            chat_template_kwargs=request.chat_template_kwargs | documents,
        )
        return tokenizer.encode(text, request.add_special_tokens)


def _echo(message: Json, role: str) -> str:
    content = message.get("content") if message["role"] == role else None
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content)
    return content or ""
