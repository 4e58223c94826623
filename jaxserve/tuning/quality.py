"""Holds a server's greedy output to that of one with every optimisation off."""

import asyncio
import statistics
from collections.abc import Sequence
from typing import Any

import aiohttp

from jaxserve.bench.exchange import Target
from jaxserve.tuning.trial_server import TrialError

TOKENS = 24
_MEAN_GAP = 0.05  # Of logprobs. Rounding to bfloat16 gives about a fifth of this.
_NEAR_TIE = 0.3

Answer = dict[str, Any]
"""A completion's `logprobs`."""


async def answers(target: Target, prompts: Sequence[Any]) -> list[Answer]:
    async def ask(prompt: Any) -> Answer:
        body = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 5, "return_tokens_as_token_ids": True}
        async with session.post(target.base_url + target.endpoint, json=body) as response:
            if not response.ok:
                raise TrialError(f"a check of its output got {(await response.text())[:300]}")
            return (await response.json())["choices"][0]["logprobs"]

    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            return list(await asyncio.gather(*map(ask, prompts)))
    except aiohttp.ClientError as error:
        raise TrialError(f"a check of its output got {error!r}") from error


def check_answers(found: Sequence[Answer], expected: Sequence[Answer]) -> None:
    """Two texts may part, but only where the reference was nearly torn."""
    gaps = [0.0]
    for new, old in zip(found, expected, strict=True):
        for index, token in enumerate(new["tokens"]):
            top = old["top_logprobs"][index]
            if token not in top or old["token_logprobs"][index] - top[token] > _NEAR_TIE:
                raise TrialError("its output differs from the reference's, and not at a near tie")
            gaps.append(abs(new["token_logprobs"][index] - top[token]))
            if token != old["tokens"][index]:
                break
    if (gap := statistics.fmean(gaps)) > _MEAN_GAP:
        raise TrialError(
            f"its logprobs are {gap:.2f} from the reference's, and {_MEAN_GAP} is allowed"
        )
