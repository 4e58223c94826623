"""/v1/chat/completions"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxserve.engine.job import Job
from jaxserve.errors import RequestError
from jaxserve.requests.outputs import CompletionOutput, RequestOutput
from jaxserve.server.assistant import AssistantMessage
from jaxserve.server.body_limits import MAX_BODY_BYTES
from jaxserve.server.encoding import Json
from jaxserve.server.errors import renaming
from jaxserve.server.exchange import Exchange
from jaxserve.server.forms import form_names, length_names, requested_form
from jaxserve.server.logprobs import LogprobWriter
from jaxserve.server.schemas import ChatRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.server.tools import tool_use
from jaxserve.text.messages import plain_content
from jaxserve.text.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tool_calls import CALL_MARKERS


class ChatExchange(Exchange):
    request: ChatRequest

    def __init__(self, model: ServedModel, request: ChatRequest, request_id: str) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(model, request, f"chatcmpl-{request_id}", kind)
        tokenizer = model.inputs.require_tokenizer("messages")
        with renaming(form_names(request)):
            self._tools = tool_use(request, model.options.tool_call_parser, tokenizer)
        text = model.render_chat(request)
        self._thinking = Thinking.after(text) if model.options.parses_reasoning else Thinking.NEVER
        self.jobs = [self._job(text, request_id, tokenizer)]
        last = request.messages[-1]
        self._role = "assistant" if request.adds_turn else last["role"]
        self._echo = plain_content(last) if request.echo and last["role"] == self._role else ""
        if len(self._echo) * self.jobs[0].params.n > MAX_BODY_BYTES:
            raise RequestError("echo", f"would repeat over {MAX_BODY_BYTES} characters")
        self._messages = [
            AssistantMessage(request, self._thinking, self._tools)
            for _ in range(self.jobs[0].params.n)
        ]
        self._logprobs = LogprobWriter(
            model.inputs.tokenizer, request.top_logprobs, request.return_tokens_as_token_ids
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
            choice["logprobs"] = self._logprobs.for_chat(sample.logprobs)
        if self.request.return_token_ids:
            choice["token_ids"] = sample.token_ids
        return choice

    def _about_prompt(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if (num_top := self.request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(
                output.prompt_logprobs or [], num_top
            )
        return fields

    def _job(self, text: str, request_id: str, tokenizer: Tokenizer) -> Job:
        request, model = self.request, self.model
        arguments = request.sampling_arguments()
        names = {"prompt": "messages", "logprobs": "top_logprobs"} | form_names(request)
        names |= length_names(request)
        if request.logprobs:
            arguments["logprobs"] = request.top_logprobs
        elif request.top_logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        with renaming(names):
            form, tools = requested_form(request), self._tools
            if tools and tools.form:
                if not (form and request.tool_choice == "auto"):
                    names["structured_outputs"] = "tools"
                form = tools.form
            thinking, template = self._thinking, model.options.chat_template
            if tools and tools.covers_thought:
                thinking = Thinking.NEVER
            elif form and thinking is Thinking.MAY and not tokenizer.template_thinks(template):
                # A model that doesn't think may stumble into a thought, and would never close it.
                thinking = self._thinking = Thinking.NEVER
            sampling = model.sampling(
                request, arguments | {"structured_outputs": form}, None, thinking
            )
            token_ids = sampling.encode(text, request.add_special_tokens or False)
            jobs = [sampling.job(token_ids, request_id, self.adapter)]
            (job,) = sampling.within_logprob_limit(jobs, 1, model.options.max_reply_logprobs)
        markers = [*CALL_MARKERS] if self._tools else []
        if self._thinking is not Thinking.NEVER:
            markers += THINK_OPEN, THINK_CLOSE
        shown = tokenizer.ids_of(markers)
        return replace(job, shown_token_ids=shown)
