"""The running engine, as the routes see it."""

import time
from typing import Any

from jaxserve.checks import brief
from jaxserve.engine.async_streams import AsyncStreams
from jaxserve.engine.job import Job
from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.startup import Started
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.server.encoding import Json
from jaxserve.server.errors import UnknownModelError
from jaxserve.server.schemas import GenerationRequest


class ServedModel:
    def __init__(self, name: str, started: Started) -> None:
        self.name = name
        self.intake = started.intake
        self.limits = started.limits
        self.loop = EngineLoop(started.engine)
        self.streams = AsyncStreams(self.loop, started.intake.tokenizer)
        self._sampling_defaults = started.sampling_defaults
        self._created = int(time.time())

    def card(self) -> Json:
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "jaxserve",
            "root": self.name,
            "parent": None,
            "max_model_len": self.limits.max_model_len,
        }

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            raise UnknownModelError("model", f"{brief(name)} does not exist: use {self.name!r}")

    def job(
        self,
        request: GenerationRequest,
        request_id: str,
        token_ids: list[int],
        sampling_arguments: dict[str, Any],
        default_max_tokens: int | None,
    ) -> Job:
        """The request's own arguments beat the generation config, which beats neutral values."""
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens} | self._sampling_defaults
        # A request is refused for a limit of its own that can't be met, but not for a default.
        if len(token_ids) + (defaults["max_tokens"] or 0) > self.limits.max_model_len:
            defaults["max_tokens"] = None
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        params = SamplingParams(**defaults | sampling_arguments, output_kind=kind)
        prompt = {"prompt_token_ids": token_ids, "cache_salt": request.cache_salt}
        return self.intake.job(prompt, params, request_id, request.priority)
