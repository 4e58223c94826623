"""The running engine, as the routes see it."""

import asyncio
import time
from functools import partial
from typing import Any

from jaxserve.engine.adapter_library import NamedAdapter
from jaxserve.engine.async_streams import AsyncStreams
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.startup import Started
from jaxserve.engine.stats import Stats
from jaxserve.errors import EngineStoppedError, RequestError
from jaxserve.models.adapter import Adapter
from jaxserve.requests.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.server.capacity import Capacity
from jaxserve.server.encoding import Json
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.logprobs import ScoresBuilder
from jaxserve.server.metrics import Metrics
from jaxserve.server.options import ServerOptions
from jaxserve.server.sampling import Sampling
from jaxserve.server.schemas import Conversation, GenerationRequest
from jaxserve.server.trace_recorder import TraceRecorder
from jaxserve.text.reasoning import Thinking
from jaxserve.utils.checks import brief


class ServedModel:
    def __init__(
        self, options: ServerOptions, started: Started, loop: EngineLoop | None = None
    ) -> None:
        """A `loop` that is given is someone else's, and outlives the server."""
        self.options, config = options, started.config
        self._root, self._names = config.model, options.model_names or (config.model,)
        self.name = self._names[0]
        self.inputs, self.limits = started.inputs, started.limits
        for name, path in options.lora_modules:
            self.load_adapter(name, path)
        self.capacity = Capacity(
            self.limits.max_num_seqs + options.max_queued_samples,
            self.limits.num_blocks * self.limits.block_size + options.max_queued_tokens,
        )
        self.metrics = Metrics(self.name, config, self.limits, self.capacity, options.replica)
        self.loop, self._owns_loop = loop or EngineLoop(started.engine), loop is None
        trace = options.trace_file
        self._recorder = TraceRecorder(trace, self.limits.block_size) if trace else None
        self.loop.observer = self._observe
        self.streams = AsyncStreams(self.loop, partial(ScoresBuilder, tokenizer=None))
        self._sampling_defaults = started.sampling_defaults
        # A length that the operator chose is a cap. The model's own is only a default.
        overrides = config.override_generation_config or {}
        is_cap = config.generation_config != "auto" or "max_new_tokens" in overrides
        self._most_tokens = started.sampling_defaults.get("max_tokens") if is_cap else None
        self._created = int(time.time())

    async def close(self) -> None:
        """Requests that are still open get an error."""
        if self._owns_loop:
            await asyncio.to_thread(self.loop.close, timeout=5)
        else:
            self.streams.receive(EngineStoppedError("the server is closed"))
            self.loop.observer = None
        if self._recorder:
            await asyncio.to_thread(self._recorder.close)

    def _observe(self, stats: Stats) -> None:
        self.metrics.observe(stats)
        if self._recorder:
            self._recorder.observe(stats)

    def cards(self) -> list[Json]:
        card = {"object": "model", "created": self._created, "owned_by": "jaxserve"}
        card |= {"root": self._root, "parent": None, "max_model_len": self.limits.max_model_len}
        return [{"id": name, **card} for name in self._names] + [
            {"id": name, **card, "root": named.source, "parent": self.name}
            for name, named in self.inputs.adapters.named.copy().items()
        ]

    def check_name(self, name: str | None) -> Adapter | None:
        """The adapter that a request's `model` names, if it names one."""
        if not name or name in self._names:
            return None
        if named := self.inputs.adapters.named.get(name):
            return named.adapter
        others = ", or an adapter in /v1/models" if self.inputs.adapters.named else ""
        raise UnknownModelError("model", f"{brief(name)} does not exist: use {self.name!r}{others}")

    def load_adapter(self, name: str, path: str, replaces: bool = False) -> None:
        library = self.inputs.adapters
        if not name or name in self._names:
            raise RequestError("lora_name", "must be a name, and not the base model's")
        if name in library.named and not replaces:
            raise RequestError("lora_name", f"{brief(name)} is loaded already: set load_inplace")
        library.named[name] = NamedAdapter(library.read(path), path)

    def render_chat(self, chat: Conversation) -> str:
        variables = dict(self.options.template_variables)
        if (effort := chat.reasoning_effort) is not None:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= chat.chat_template_kwargs
        if chat.documents is not None:
            variables["documents"] = chat.documents
        return self.inputs.require_tokenizer("messages").render_chat(
            chat.messages,
            chat_template=self.options.chat_template,
            add_generation_prompt=chat.adds_turn,
            continue_final_message=chat.continue_final_message,
            tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
            chat_template_kwargs=variables,
        )

    def sampling(
        self,
        request: GenerationRequest,
        arguments: dict[str, Any],
        default_max_tokens: int | None,
        thinking: Thinking = Thinking.NEVER,
    ) -> Sampling:
        """The request's own arguments beat the generation config, which beats neutral values."""
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens} | self._sampling_defaults
        chosen = defaults | arguments
        if self._most_tokens and arguments.get("max_tokens", 0) > self._most_tokens:
            chosen["max_tokens"] = self._most_tokens
        if "min_tokens" not in arguments and chosen["max_tokens"] is not None:
            chosen["min_tokens"] = max(min(chosen.get("min_tokens", 0), chosen["max_tokens"]), 0)
        if "logit_bias" in defaults:
            chosen["logit_bias"] = defaults["logit_bias"] | arguments.get("logit_bias", {})
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        options = self.inputs.options(SamplingParams(**chosen, output_kind=kind), thinking)
        has_own_length = "max_tokens" in arguments
        output_len = chosen["max_tokens"] if has_own_length else default_max_tokens or 1
        return Sampling(self.inputs, request, options, has_own_length, output_len)
