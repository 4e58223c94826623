"""Generation as asynchronous streams."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.config.vllm_settings import own_settings
from jaxserve.engine.base_llm import BaseLLM
from jaxserve.engine.inputs import Prompt
from jaxserve.engine.messages import EngineRequest, ResetPrefixCache
from jaxserve.engine.outputs import OutputBuilder
from jaxserve.errors import RequestError
from jaxserve.requests.hooks import Hooks
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.requests.sampling_params import SamplingParams


class AsyncLLM(BaseLLM):
    """A model that many coroutines share, each with a stream of its own.

    Args:
        model: a name on the Hub, or a folder.
        mesh: the devices to use, if they are a trainer's. See docs/research.md.
        hooks: what requests may have the step do beside generating. See docs/hooks.md.
        **settings: those of docs/settings.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        mesh: Mesh | None = None,
        hooks: Hooks | None = None,
        **settings: Any,
    ) -> None:
        config = EngineConfig(model=os.fspath(model), **own_settings(settings))
        super().__init__(config, favours_latency=True, mesh=mesh, hooks=hooks)
        self._open: dict[str, EngineRequest] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continues one prompt. Leaving the stream early aborts the request.

        Args:
            prompt: text, token ids, or a dict with `prompt` or `prompt_token_ids`.
            sampling_params: by default, `get_default_sampling_params()`.
            request_id: its name for `abort`, which no open request may have.
            lora_request: the adapter to use.
            priority: lower goes first, if `scheduling_policy` is "priority".

        Yields:
            Outputs, as `sampling_params.output_kind` asks. The last is `finished`.
        """
        if request_id is None:
            request_id = uuid.uuid4().hex
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        make = partial(self._inputs.request, prompt, params, request_id, priority, lora_request)
        has_grammar = getattr(params, "structured_outputs", None)
        has_images = isinstance(prompt, Mapping) and prompt.get("multi_modal_data")
        request = await asyncio.to_thread(make) if has_grammar or has_images else make()
        if self._open.setdefault(request_id, request) is not request:
            raise RequestError("request_id", f"{request_id!r} is in use")
        builder = OutputBuilder(request, self._inputs.tokenizer)
        try:
            async with aclosing(self._client.stream([builder])) as outputs:
                async for _, output in outputs:
                    if output.finished:
                        del self._open[request_id]
                    yield output
        finally:
            if self._open.get(request_id) is request:
                del self._open[request_id]

    async def abort(self, request_id: str) -> None:
        """Ends a request, if it is open. Its stream finishes with the reason "abort"."""
        if request := self._open.get(request_id):
            self._client.abort([request])

    async def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. Does nothing, and returns False, while a request runs."""
        return await self._client.call_async(ResetPrefixCache())

    def shutdown(self) -> None:
        """The same as `close`, under vLLM's name."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
