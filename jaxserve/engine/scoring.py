"""Scores a continuation as the end of a prompt, so that its context can come from the cache."""

from dataclasses import replace
from typing import Any

from jaxserve.engine.inputs import InputProcessor, Prompt, is_token_ids
from jaxserve.engine.job import Job
from jaxserve.errors import RequestError
from jaxserve.models.adapter import Adapter
from jaxserve.requests.outputs import RequestOutput
from jaxserve.requests.sampling_params import SamplingParams
from jaxserve.utils.checks import brief

_PARAMS = SamplingParams(temperature=0, max_tokens=0, prompt_logprobs=0, detokenize=False)


def scoring_job(
    inputs: InputProcessor,
    context: Prompt,
    continuation: Any,
    request_id: str,
    adapter: Adapter | None,
) -> Job:
    """Two texts are tokenised apart, so no token spans their border."""
    _, opening, cache_salt = inputs.read_prompt(context)
    if isinstance(continuation, str):
        ending = inputs.encode(continuation, add_special_tokens=False)
    elif is_token_ids(continuation) or continuation in ([], ()):
        ending = continuation.tolist() if hasattr(continuation, "tolist") else list(continuation)
    else:
        raise RequestError(
            "continuations", f"must be texts or token ids, not {brief(continuation)}"
        )
    inputs.check_ids("continuations", ending)
    prompt = {"prompt_token_ids": opening + ending, "cache_salt": cache_salt}
    return replace(inputs.job(prompt, _PARAMS, request_id, adapter=adapter), num_scored=len(ending))


def continuation_logprobs(output: RequestOutput) -> list[float]:
    if output.prompt_logprobs is None:
        raise RuntimeError(f"scoring failed: {output.outputs[0].stop_reason}")
    return [next(iter(top.values())).logprob for top in output.prompt_logprobs if top]
