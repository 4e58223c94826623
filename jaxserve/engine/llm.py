"""Generation as plain function calls."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self, TypeVar

from jax.sharding import Mesh

from jaxserve.chat.messages import Message
from jaxserve.chat.template import render_with_images
from jaxserve.config import EngineConfig
from jaxserve.config.vllm_settings import own_settings
from jaxserve.engine.beam_search import BeamSearch
from jaxserve.engine.chat_images import chat_prompt, image_rules
from jaxserve.engine.inputs import Prompt, as_batch
from jaxserve.engine.messages import EngineRequest, ResetPrefixCache
from jaxserve.engine.outputs import OutputBuilder
from jaxserve.engine.pooling.api import PoolingAPI
from jaxserve.engine.trainer_api import TrainerAPI
from jaxserve.errors import RequestError
from jaxserve.requests.beams import BeamSearchOutput, BeamSearchParams
from jaxserve.requests.hooks import Hooks
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import Logprob, RequestOutput
from jaxserve.requests.pooling import require_task
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.utils.checks import brief
from jaxserve.utils.progress import progress_bar

T = TypeVar("T")


class LLM(TrainerAPI, PoolingAPI):
    """A model, ready to generate. Threads may share one, and their requests then share its steps.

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
        super().__init__(config, favours_latency=False, mesh=mesh, hooks=hooks)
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
        """Continues prompts. If any is invalid, none is run.

        Args:
            prompts: one or a list. Each is text, token ids, or a dict with `prompt` or
                `prompt_token_ids`.
            sampling_params: one for all, or one each. By default, `get_default_sampling_params()`.
            use_tqdm: whether to show a progress bar.
            lora_request: the adapter for all, or one each.
            priority: lower goes first, if `scheduling_policy` is "priority".

        Returns:
            An output for each prompt, in order.
        """
        batch = as_batch(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        each = _one_each("sampling_params", sampling_params, len(batch))
        distinct = {id(params): params for params in each}  # A grammar is compiled only once.
        options = {
            key: replace(self._inputs.options(params), ends_at_window=True)
            for key, params in distinct.items()
        }
        requests = zip(
            batch,
            (options[id(params)] for params in each),
            self._request_ids,
            _one_each("priority", priority, len(batch)),
            _one_each("lora_request", lora_request, len(batch)),
            strict=False,
        )
        return self._run(list(itertools.starmap(self._inputs.request, requests)), use_tqdm)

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
        """Replies to conversations.

        Args:
            messages: one conversation, as OpenAI's messages, or a list of them. A part may be an
                image: see docs/images.md.
            sampling_params: as for `generate`, and so are `use_tqdm` and `lora_request`.
            chat_template: a Jinja template, in place of the model's.
            add_generation_prompt: whether the prompt opens the assistant's turn.
            continue_final_message: whether the reply goes on from the last message instead.
            tools: the functions that the template describes to the model.
            chat_template_kwargs: more variables for the template.

        Returns:
            An output for each conversation, in order.
        """
        require_task(self._inputs.info.pooling, "generate")
        if not isinstance(messages, list | tuple):
            raise RequestError("messages", f"must be a list, not {brief(messages)}")
        tokenizer = self._inputs.require_tokenizer("messages")
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        prompts = []
        for conversation in messages if is_batch else [messages]:
            text, images = render_with_images(
                tokenizer,
                conversation,
                image_rules(self._inputs),
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            token_ids = tokenizer.encode(text, add_special_tokens=False, field="messages")
            prompts.append({"prompt": str(text)} | chat_prompt(self._inputs, token_ids, images))
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. The other arguments are as for `generate`."""
        inputs, width = self._inputs, params.beam_width
        if 2 * width > inputs.max_logprobs:
            limit = f"half of max_logprobs, which is {inputs.max_logprobs}"
            raise RequestError("beam_width", f"can be at most {limit}")
        step = SamplingParams(
            max_tokens=1, logprobs=2 * width, temperature=params.temperature, ignore_eos=True
        )
        read = list(map(inputs.read_prompt, as_batch(prompts)))
        adapters = _one_each("lora_request", lora_request, len(read))
        searches = [
            BeamSearch(list(token_ids), params, inputs.eos_token_ids, inputs.max_model_len)
            for _, token_ids, *_ in read
        ]
        with progress_bar("Searching", params.max_tokens, use_tqdm) as advance:
            while requests := [
                inputs.request(
                    {
                        "prompt_token_ids": beam.tokens,
                        "cache_salt": salt,
                        "multi_modal_data": images,
                    },
                    step,
                    "beam",
                    lora=lora,
                )
                for search, (_, _, salt, images), lora in zip(searches, read, adapters, strict=True)
                for beam in search.beams
            ]:
                tops = map(_next_logprobs, self._run(requests, shows_progress=False))
                for search in searches:
                    search.extend(itertools.islice(tops, len(search.beams)))
                advance(1)
        outputs = [BeamSearchOutput(search.result()) for search in searches]
        for sequence in (sequence for output in outputs for sequence in output.sequences):
            sequence.text = inputs.tokenizer.decode(sequence.tokens) if inputs.tokenizer else ""
        return outputs

    def score(
        self,
        contexts: Prompt | Sequence[Prompt],
        continuations: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        **pooling_options: Any,
    ) -> list[Any]:
        """Says how likely continuations are, or with a pooling model how well documents match.

        Args:
            contexts: one prompt for all the continuations, or one each.
            continuations: texts, or token ids.
            use_tqdm: as for `generate`, and so is `lora_request`.
            **pooling_options: for a pooling model, those of `embed`, and `chat_template`.

        Returns:
            For each continuation, the raw logprob of each of its tokens. With a pooling model,
            which takes queries and documents, an output with `outputs.score` for each document.
        """
        if self._inputs.info.pooling or pooling_options:
            if lora_request:
                raise RequestError("lora_request", "is not implemented for a pooling model")
            return self._score_pairs(contexts, continuations, use_tqdm, **pooling_options)
        endings, openings = as_batch(continuations), as_batch(contexts)
        requests = zip(
            _one_each(
                "contexts",
                openings * len(endings) if len(openings) == 1 else openings,
                len(endings),
            ),
            endings,
            self._request_ids,
            _one_each("lora_request", lora_request, len(endings)),
            strict=False,
        )
        scorings = list(itertools.starmap(self._inputs.scoring_request, requests))
        return list(map(_continuation_logprobs, self._run(scorings, use_tqdm)))

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix. Does nothing, and returns False, while a request runs."""
        return self._client.call(ResetPrefixCache())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, requests: list[EngineRequest], shows_progress: bool) -> list[RequestOutput]:
        if self.is_sleeping:
            raise RuntimeError("the engine is asleep: call wake_up() first")
        if not requests:
            return []
        tokenizer = self._inputs.tokenizer
        builders = {request.key: OutputBuilder(request, tokenizer) for request in requests}
        num_completions = sum(request.params.n for request in requests)
        with (
            progress_bar("Generating", num_completions, shows_progress) as advance,
            closing(self._client.run(requests)) as steps,  # Ctrl-C then aborts them.
        ):
            for update in itertools.chain.from_iterable(steps):
                builders[update.key].add(update)
                if update.finish_reason:
                    advance(1)
        return [builder.take() for builder in builders.values()]


def _next_logprobs(output: RequestOutput) -> dict[int, Logprob]:
    if not (logprobs := output.outputs[0].logprobs):
        raise RuntimeError(f"beam search failed: {output.outputs[0].stop_reason}")
    return logprobs[0]


def _continuation_logprobs(output: RequestOutput) -> list[float]:
    if output.prompt_logprobs is None:
        raise RuntimeError(f"scoring failed: {output.outputs[0].stop_reason}")
    return [next(iter(top.values())).logprob for top in output.prompt_logprobs if top]


def _one_each(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise RequestError(name, f"has {len(value)} entries for {count} prompts")
    return value
