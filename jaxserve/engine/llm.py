"""Generation as plain function calls."""

import itertools
import os
import queue
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.engine.inputs import Prompt, as_batch
from jaxserve.engine.job import Job, Update
from jaxserve.engine.output_builder import OutputBuilder
from jaxserve.engine.scoring import continuation_logprobs, scoring_job
from jaxserve.engine.trainer_client import TrainerClient
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.text.messages import Message
from jaxserve.utils.checks import brief
from jaxserve.utils.progress import progress_bar

T = TypeVar("T")


class LLM(TrainerClient):
    """A model, ready to generate. `settings` are those of docs/settings.md.

    Threads may share one, and their requests then share its steps.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, mesh: Mesh | None = None, **settings: Any
    ) -> None:
        config = EngineConfig(model=os.fspath(model), **settings)
        super().__init__(config, favours_latency=False, mesh=mesh)
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] = 0,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. If any prompt is invalid, none is run."""
        batch = as_batch(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        each = _one_each("sampling_params", sampling_params, len(batch))
        distinct = {id(params): params for params in each}  # A grammar is compiled only once.
        options = {key: self._inputs.options(params) for key, params in distinct.items()}
        requests = zip(
            batch,
            (options[id(params)] for params in each),
            self._request_ids,
            _one_each("priority", priority, len(batch)),
            map(self._inputs.adapters.find, _one_each("lora_request", lora_request, len(batch))),
            strict=False,
        )
        return self._run(list(itertools.starmap(self._inputs.job, requests)), use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        if not isinstance(messages, list | tuple):
            raise RequestError("messages", f"must be a list, not {brief(messages)}")
        tokenizer = self._inputs.require_tokenizer("messages")
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        prompts = []
        for conversation in messages if is_batch else [messages]:
            text = tokenizer.render_chat(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            token_ids = tokenizer.encode(text, add_special_tokens=False, field="messages")
            prompts.append({"prompt": str(text), "prompt_token_ids": token_ids})
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def score(
        self,
        contexts: Prompt | Sequence[Prompt],
        continuations: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[list[float]]:
        """The raw logprob of each token of each continuation. One context may serve them all."""
        endings, openings = as_batch(continuations), as_batch(contexts)
        requests = zip(
            _one_each(
                "contexts",
                openings * len(endings) if len(openings) == 1 else openings,
                len(endings),
            ),
            endings,
            self._request_ids,
            map(self._inputs.adapters.find, _one_each("lora_request", lora_request, len(endings))),
            strict=False,
        )
        jobs = list(itertools.starmap(partial(scoring_job, self._inputs), requests))
        return list(map(continuation_logprobs, self._run(jobs, use_tqdm)))

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Does nothing, and returns False, while a request runs."""
        return self._loop.call(lambda engine: engine.scheduler.reset_prefix_cache()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, jobs: list[Job], shows_progress: bool) -> list[RequestOutput]:
        if self.is_sleeping:
            raise RuntimeError("the engine is asleep: call wake_up() first")
        builders = {job: OutputBuilder(job, self._inputs.tokenizer) for job in jobs}
        inbox: queue.SimpleQueue[list[Update] | Exception] = queue.SimpleQueue()
        num_unfinished = sum(job.params.n for job in jobs)
        try:
            self._loop.submit(jobs, inbox.put)
            with progress_bar("Generating", num_unfinished, shows_progress) as advance:
                while num_unfinished:
                    if isinstance(updates := inbox.get(), Exception):
                        raise updates
                    for update in updates:
                        builders[update.job].add(update)
                        if update.finish_reason:
                            num_unfinished -= 1
                            advance(1)
        finally:
            if num_unfinished:  # Interrupted, as by Ctrl-C in a notebook.
                self._loop.abort(jobs)
        return [builder.take() for builder in builders.values()]


def _one_each(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise RequestError(name, f"has {len(value)} entries for {count} prompts")
    return value
