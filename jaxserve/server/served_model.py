"""The running engine, as the routes see it."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing
from typing import Any

from jaxserve.engine.client import EngineClient
from jaxserve.engine.messages import (
    EngineRequest,
    HeldAdapter,
    HoldAdapter,
    ListAdapters,
    ReleaseAdapter,
)
from jaxserve.engine.outputs import ScoresBuilder
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.capacity import Capacity, Ledger
from jaxserve.server.chat_settings import chat_settings
from jaxserve.server.encoding import Json
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.options import ServerOptions
from jaxserve.server.request_log import log_arrival, log_end
from jaxserve.server.request_record import RequestRecord
from jaxserve.server.spans import Spans
from jaxserve.utils.checks import brief


class ServedModel:
    """One API server's view. What all must agree on is in the core, or in the shared `ledger`."""

    def __init__(
        self, options: ServerOptions, client: EngineClient, ledger: Ledger | None = None
    ) -> None:
        self.options, self.client, self.inputs = options, client, client.inputs
        self.limits, self.root = self.inputs.info.limits, self.inputs.info.config.model
        self._names = options.names(self.root)
        self.name = self._names[0]
        self.capacity = Capacity(
            self.limits.max_num_seqs + options.max_queued_sequences,
            self.limits.num_blocks * self.limits.block_size + options.max_queued_tokens,
            ledger or Ledger.new(),
        )
        self.chat_settings = chat_settings(options, client)
        self._spans = Spans(options.otlp_traces_endpoint) if options.otlp_traces_endpoint else None
        self._created = int(time.time())

    def stream(
        self, requests: Sequence[EngineRequest]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Each request's index and outputs. Closing it aborts them."""
        if self.options.logs_requests or self._spans:
            return self._stream_and_report(requests)
        return self.client.stream(list(map(ScoresBuilder, requests)))

    async def _stream_and_report(
        self, requests: Sequence[EngineRequest]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        records = [RequestRecord(request, self.name) for request in requests]
        if self.options.logs_requests:
            for record in records:
                log_arrival(record)
        reason = "abort"
        try:
            async with aclosing(self.client.stream(records)) as outputs:
                async for indexed_output in outputs:
                    yield indexed_output
        except Exception:
            reason = "error"
            raise
        finally:
            for record in records:
                record.end(reason)
                if self.options.logs_requests:
                    log_end(record)
                if self._spans:
                    self._spans.send(record)

    async def cards(self) -> list[Json]:
        card = {"object": "model", "created": self._created, "owned_by": "jaxserve"}
        card |= {"root": self.root, "parent": None, "max_model_len": self.limits.max_model_len}
        cards = [{"id": name, **card} for name in self._names]
        for name, source in (await self.client.call_async(ListAdapters())).items():
            cards.append({"id": name, **card, "root": source, "parent": self.name})
        return cards

    async def check_name(self, name: str | None) -> None:
        with ExitStack() as held:
            await self.hold_adapter(name, held)

    async def hold_adapter(self, name: str | None, held: ExitStack) -> LoRARequest | None:
        """What a body's `model` names: an adapter, or None for the base model.

        Until `held` is closed it stays that adapter, whatever is loaded or unloaded meanwhile.
        """
        if not name or name in self._names:
            return None
        hold = HoldAdapter(name)
        held.callback(self.client.tell, ReleaseAdapter(hold.key))
        if await self.client.call_async(hold):
            return HeldAdapter(name, hold=hold.key)
        adapters = await self.client.call_async(ListAdapters())
        others = ", or an adapter in /v1/models" if adapters else ""
        raise UnknownModelError("model", f"{brief(name)} does not exist: use {self.name!r}{others}")

    def with_defaults(
        self, arguments: dict[str, Any], default_max_tokens: int | None
    ) -> dict[str, Any]:
        """Completes a request's arguments of `SamplingParams` from the generation config."""
        config, recommended = self.inputs.info.config, self.inputs.info.sampling_defaults
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens} | recommended
        chosen = defaults | arguments
        # A length that the operator chose is a cap. The model's own is only a default.
        overrides = config.override_generation_config or {}
        is_cap = config.generation_config != "auto" or "max_new_tokens" in overrides
        cap = recommended.get("max_tokens") if is_cap else None
        if cap and arguments.get("max_tokens", 0) > cap:
            chosen["max_tokens"] = cap
        if "min_tokens" not in arguments and chosen["max_tokens"] is not None:
            chosen["min_tokens"] = max(min(chosen.get("min_tokens", 0), chosen["max_tokens"]), 0)
        if "logit_bias" in defaults:
            chosen["logit_bias"] = defaults["logit_bias"] | arguments.get("logit_bias", {})
        return chosen
