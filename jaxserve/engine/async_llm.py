"""Generation as asynchronous streams."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.engine.async_streams import AsyncStreams
from jaxserve.engine.client import EngineClient
from jaxserve.engine.inputs import Prompt
from jaxserve.engine.job import Job
from jaxserve.engine.output_builder import OutputBuilder
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.requests.sampling_params import SamplingParams


class AsyncLLM(EngineClient):
    """A model that many coroutines share. `settings` are those of docs/settings.md."""

    def __init__(
        self, model: str | os.PathLike[str], *, mesh: Mesh | None = None, **settings: Any
    ) -> None:
        config = EngineConfig(model=os.fspath(model), **settings)
        super().__init__(config, favours_latency=True, mesh=mesh)
        self._streams = AsyncStreams(
            self._loop, partial(OutputBuilder, tokenizer=self._inputs.tokenizer)
        )
        self._jobs: dict[str, Job] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `output_kind` asks. Leaving the stream early aborts the request."""
        if request_id is None:
            request_id = uuid.uuid4().hex
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params

        def make_job() -> Job:
            adapter = self._inputs.adapters.find(lora_request)
            return self._inputs.job(prompt, params, request_id, priority, adapter)

        may_be_slow = lora_request or getattr(params, "structured_outputs", None)
        job = await asyncio.to_thread(make_job) if may_be_slow else make_job()
        if self._jobs.setdefault(request_id, job) is not job:
            raise RequestError("request_id", f"{request_id!r} is in use")
        try:
            async with aclosing(self._streams.run([job])) as outputs:
                async for _, output in outputs:
                    if output.finished:
                        del self._jobs[request_id]
                    yield output
        finally:
            if self._jobs.get(request_id) is job:
                del self._jobs[request_id]

    async def abort(self, request_id: str) -> None:
        """End a request, if it is open. Its stream finishes with the reason "abort"."""
        if job := self._jobs.get(request_id):
            self._loop.abort([job])

    async def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Does nothing, and returns False, while a request runs."""
        done = self._loop.call(lambda engine: engine.scheduler.reset_prefix_cache())
        return await asyncio.wrap_future(done)

    def shutdown(self) -> None:
        """The same as `close`, under vLLM's name."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
