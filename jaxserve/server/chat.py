"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxserve.engine.job import Job
from jaxserve.errors import RequestError
from jaxserve.outputs import CompletionOutput, RequestOutput
from jaxserve.server.assistant import AssistantMessage
from jaxserve.server.encoding import Json
from jaxserve.server.errors import renaming
from jaxserve.server.exchange import Exchange
from jaxserve.server.forms import form_names, requested_form
from jaxserve.server.logprobs import LogprobWriter, prompt_logprobs
from jaxserve.server.schemas import ChatRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.server.tools import tool_use
from jaxserve.text.messages import plain_content
from jaxserve.text.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from jaxserve.text.tool_calls import CALL_MARKERS


class ChatExchange(Exchange):
    request: ChatRequest

    def __init__(self, model: ServedModel, request: ChatRequest, request_id: str) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(model, request, f"chatcmpl-{request_id}", kind)
        self._tools = tool_use(request, model.options.tool_call_parser)
        text = model.render_chat(request)
        self._thinking = Thinking.after(text) if model.options.parses_reasoning else Thinking.NEVER
        self.jobs = [self._job(text, request_id)]
        last = request.messages[-1]
        self._role = "assistant" if request.adds_turn else last["role"]
        self._echo = plain_content(last) if request.echo and last["role"] == self._role else ""
        self._messages = [
            AssistantMessage(request, self._thinking, self._tools)
            for _ in range(self.jobs[0].params.n)
        ]
        self._logprobs = LogprobWriter(
            model.intake.tokenizer, request.top_logprobs, request.return_tokens_as_token_ids
        )
        self._has_begun = False

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        [output] = outputs
        choices = [self._choice(sample, "message") for sample in output.outputs]
        for message in (choice["message"] for choice in choices):
            message["role"] = self._role
            if self._echo:
                message["content"] = self._echo + (message["content"] or "")
        return {"choices": choices, **self._about_prompt(output)}

    def chunks(self, job_index: int, output: RequestOutput) -> Iterator[Json]:
        # Sent any sooner, the role would pass for the first token in a benchmark.
        if not self._has_begun:
            self._has_begun = True
            delta = {"role": self._role, "content": self._echo}
            for index in range(len(self._messages)):
                choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
                yield {"choices": [choice], **(self._about_prompt(output) if index == 0 else {})}
        for sample in output.outputs:
            yield {"choices": [self._choice(sample, "delta")]}

    def _choice(self, sample: CompletionOutput, key: str) -> Json:
        fields, finish_reason = self._messages[sample.index].add(sample)
        choice: Json = {
            "index": sample.index,
            key: fields,
            "logprobs": None,
            "finish_reason": finish_reason,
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

    def _job(self, text: str, request_id: str) -> Job:
        request, model = self.request, self.model
        arguments = request.sampling_arguments()
        names = {"prompt": "messages", "logprobs": "top_logprobs"} | form_names(request)
        if request.max_completion_tokens is not None:
            arguments["max_tokens"] = request.max_completion_tokens
            names["max_tokens"] = "max_completion_tokens"
        if request.logprobs:
            arguments["logprobs"] = request.top_logprobs
        elif request.top_logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        with renaming(names):
            arguments["structured_outputs"] = requested_form(request)
            if self._tools and self._tools.form:  # The reply will have no content to shape.
                arguments["structured_outputs"] = self._tools.form
                names["structured_outputs"] = "tools"
            token_ids = model.encode(text, request, request.add_special_tokens or False)
            job = model.job(
                request, request_id, token_ids, arguments, None, self.adapter, self._thinking
            )
        markers = [*CALL_MARKERS] if self._tools else []
        if self._thinking is not Thinking.NEVER:
            markers += THINK_OPEN, THINK_CLOSE
        shown = model.intake.require_tokenizer("messages").ids_of(markers)
        return replace(job, shown_token_ids=shown)
