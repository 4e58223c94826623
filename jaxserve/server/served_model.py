"""The running engine, as the routes see it."""

import asyncio
import time
from typing import Any

from jaxserve.checks import brief
from jaxserve.engine.adapter_library import NamedAdapter
from jaxserve.engine.async_streams import AsyncStreams
from jaxserve.engine.job import Job
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.startup import Started
from jaxserve.engine.stats import Stats
from jaxserve.errors import EngineStoppedError, RequestError
from jaxserve.models.adapter import Adapter
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.server.capacity import Capacity
from jaxserve.server.encoding import Json
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.metrics import Metrics
from jaxserve.server.options import ServerOptions
from jaxserve.server.schemas import Conversation, GenerationRequest
from jaxserve.server.trace_recorder import TraceRecorder
from jaxserve.text.reasoning import Thinking


class ServedModel:
    def __init__(
        self, options: ServerOptions, started: Started, loop: EngineLoop | None = None
    ) -> None:
        """A `loop` that is given is someone else's, and outlives the server."""
        self.options, config = options, started.config
        self._root, self._names = config.model, options.model_names or (config.model,)
        self.name = self._names[0]
        self.intake, self.limits = started.intake, started.limits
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
        self.streams = AsyncStreams(self.loop, started.intake.tokenizer)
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
            for name, named in self.intake.adapters.named.copy().items()
        ]

    def check_name(self, name: str | None) -> Adapter | None:
        """The adapter that a request's `model` names, if it names one."""
        if not name or name in self._names:
            return None
        if named := self.intake.adapters.named.get(name):
            return named.adapter
        others = ", or an adapter in /v1/models" if self.intake.adapters.named else ""
        raise UnknownModelError("model", f"{brief(name)} does not exist: use {self.name!r}{others}")

    def load_adapter(self, name: str, path: str, replaces: bool = False) -> None:
        library = self.intake.adapters
        if not name or name in self._names:
            raise RequestError("lora_name", "must be a name, and not the base model's")
        if name in library.named and not replaces:
            raise RequestError("lora_name", f"{brief(name)} is loaded already: set load_inplace")
        library.named[name] = NamedAdapter(library.read(path), path)

    def render_chat(self, chat: Conversation) -> str:
        variables = self.options.template_variables | chat.chat_template_kwargs
        if chat.documents is not None:
            variables["documents"] = chat.documents
        return self.intake.require_tokenizer("messages").render_chat(
            chat.messages,
            chat_template=self.options.chat_template,
            add_generation_prompt=chat.adds_turn,
            continue_final_message=chat.continue_final_message,
            tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] or None,
            chat_template_kwargs=variables,
        )

    def encode(self, text: str, request: GenerationRequest, add_special_tokens: bool) -> list[int]:
        if request.truncate_prompt_tokens is None:
            return self.intake.encode(text, add_special_tokens)
        return self.intake.require_tokenizer("prompt").encode(text, add_special_tokens)

    def job(
        self,
        request: GenerationRequest,
        request_id: str,
        token_ids: list[int],
        arguments: dict[str, Any],
        default_max_tokens: int | None,
        adapter: Adapter | None,
        thinking: Thinking = Thinking.NEVER,
    ) -> Job:
        """The request's own arguments beat the generation config, which beats neutral values."""
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens} | self._sampling_defaults
        if self._most_tokens and arguments.get("max_tokens", 0) > self._most_tokens:
            arguments = arguments | {"max_tokens": self._most_tokens}
        if request.truncate_prompt_tokens is not None:
            output_len = arguments.get("max_tokens", default_max_tokens or 1)
            token_ids = _truncate(token_ids, request, self.limits.max_model_len - output_len)
        # A request is refused for a limit of its own that can't be met, but not for a default.
        if len(token_ids) + (defaults["max_tokens"] or 0) > self.limits.max_model_len:
            defaults["max_tokens"] = None
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        params = SamplingParams(**defaults | arguments, output_kind=kind)
        prompt = {"prompt_token_ids": token_ids, "cache_salt": request.cache_salt}
        return self.intake.job(prompt, params, request_id, request.priority, adapter, thinking)


def _truncate(token_ids: list[int], request: GenerationRequest, room: int) -> list[int]:
    length = room if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens or 0
    if not 0 < length <= room:
        problem = f"must be -1 or from 1 to {room}, which is what the output leaves of the window"
        raise RequestError("truncate_prompt_tokens", problem)
    return token_ids[-length:] if request.truncation_side == "left" else token_ids[:length]
