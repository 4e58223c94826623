"""What may be told of a request outside the server: ids, lengths, parameters and times."""

import time
from typing import Any

from jaxserve.engine.messages import EngineRequest, Update
from jaxserve.engine.outputs import ScoresBuilder

_NUMBERS = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "seed",
    "logprobs",
    "prompt_logprobs",
)
# These hold the caller's words or tokens, so only their lengths are told.
_LISTS = ("stop", "stop_token_ids", "bad_words", "allowed_token_ids", "logit_bias")


class RequestRecord(ScoresBuilder):
    """Takes notes as it builds a request's outputs. Times are on `time.monotonic`'s clock."""

    def __init__(self, request: EngineRequest, model_name: str) -> None:
        super().__init__(request)
        self.model_name = request.lora.lora_name if request.lora else model_name
        self.num_generated = self.num_cached = 0
        self.first_token_time: float | None = None
        self.end_time: float | None = None
        self.finish_reasons: set[str] = set()

    def add(self, update: Update) -> None:
        super().add(update)
        self.num_generated += len(update.token_ids)
        if update.completion == 0:
            self.num_cached = update.num_cached_tokens
        if self.first_token_time is None and update.token_ids:
            self.first_token_time = time.monotonic()
        if update.finish_reason:
            self.finish_reasons.add(update.finish_reason)
        if self.finished:
            self.end_time = time.monotonic()

    def end(self, reason: str) -> None:
        """Its stream is over. `reason` is for the samples that had not finished."""
        if not self.finished:
            self.finish_reasons.add(reason)
            self.end_time = time.monotonic()

    def parameters(self) -> dict[str, Any]:
        request, params = self.request, self.request.params
        told = {"max_tokens": request.max_len - len(request.prompt_token_ids)}
        told |= {name: getattr(params, name) for name in _NUMBERS}
        for name in _LISTS:
            if values := getattr(params, name):
                told[f"num_{name}"] = 1 if isinstance(values, str) else len(values)
        told["priority"] = request.priority
        told["structured_outputs"] = params.structured_outputs is not None
        return {name: value for name, value in told.items() if value is not None}

    def latencies(self) -> dict[str, float]:
        """Seconds since its arrival, for what has happened."""
        times = {"time_to_first_token": self.first_token_time, "e2e": self.end_time}
        arrival = self.request.arrival_time
        return {name: round(at - arrival, 6) for name, at in times.items() if at is not None}
