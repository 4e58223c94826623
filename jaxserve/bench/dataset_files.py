"""Prompts from a user's file."""

import itertools
import random
from collections.abc import Iterable
from pathlib import Path

from jaxserve.bench.workload import BenchError, BenchRequest
from jaxserve.chat.template import render_chat
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief, is_integer
from jaxserve.utils.json_records import read_records


def read_sharegpt(
    path: Path, tokenizer: Tokenizer, count: int, output_len: int | None, seed: int
) -> list[BenchRequest]:
    """Each conversation's first turn, and the length of its second, within vLLM's bounds."""
    pairs = []
    for place, record in read_records(path):
        match record.get("conversations"):
            case [{"value": str(question)}, {"value": str(answer)}, *_]:
                pairs.append((question, answer))
            case [] | [_]:
                pass
            case _:
                raise BenchError(f'{place} needs "conversations": turns that each have a "value"')
    random.Random(seed).shuffle(pairs)
    requests = (
        BenchRequest(
            asked, len(tokenizer.encode(asked)), output_len or len(tokenizer.encode(answer))
        )
        for asked, answer in pairs
    )
    usable = (
        request
        for request in requests
        if 4 <= request.prompt_len <= 1024
        and (output_len or request.output_len >= 4)
        and request.prompt_len + request.output_len <= 2048
    )
    return _take(usable, count, path)


def read_custom(
    path: Path, tokenizer: Tokenizer, count: int, output_len: int, seed: int, as_chat: bool
) -> list[BenchRequest]:
    """An `output_len` of -1 takes each record's own `output_tokens`."""
    pairs = []
    for place, record in read_records(path):
        prompt = record.get("prompt")
        length = record.get("output_tokens") if output_len == -1 else output_len
        if isinstance(length, float) and length.is_integer():  # As pandas writes them.
            length = int(length)
        if not (isinstance(prompt, str) and prompt):
            raise BenchError(f'{place} needs a "prompt" of text, not {brief(prompt)}')
        if not (isinstance(length, int) and is_integer(length) and length > 0):
            raise BenchError(
                f'{place} needs "output_tokens", a whole number from 1, not {brief(length)}'
            )
        pairs.append((prompt, length))
    random.Random(seed).shuffle(pairs)

    def request(prompt: str, length: int) -> BenchRequest:
        if as_chat:
            prompt = render_chat(tokenizer, [{"role": "user", "content": prompt}])
        return BenchRequest(prompt, len(tokenizer.encode(prompt)), length)

    return _take(itertools.starmap(request, pairs), count, path)


def _take(requests: Iterable[BenchRequest], count: int, path: Path) -> list[BenchRequest]:
    if not (found := list(itertools.islice(requests, count))):
        raise BenchError(f"{path} holds no usable prompt")
    return [found[index % len(found)]._replace(lap=index // len(found)) for index in range(count)]
