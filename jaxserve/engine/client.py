"""What `LLM` and `AsyncLLM` share: an engine on its thread, and the door to it."""

import weakref
from typing import Any

from jaxserve.engine.loop import EngineLoop
from jaxserve.engine.startup import Started
from jaxserve.sampling_params import SamplingParams


class EngineClient:
    def __init__(self, started: Started) -> None:
        self._started = started
        self._engine = started.engine
        self._intake = started.intake
        self._sampling_defaults = started.sampling_defaults
        self._loop = EngineLoop(started.engine)
        self._close = weakref.finalize(self, self._loop.close)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._intake.require_tokenizer("get_tokenizer").hugging_face

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request with no parameters gets: see the `generation_config` setting."""
        return SamplingParams(**self._sampling_defaults)

    def close(self) -> None:
        """Stop the engine and free its memory. Open requests raise `EngineStoppedError`."""
        self._close()
        self._intake.adapters.clear()
