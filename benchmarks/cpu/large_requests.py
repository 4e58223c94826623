"""The largest legal form of each field that takes a list, a map, a text or a count.

Each is a function of `scale`: 1 is at its limit, and 0.1 a tenth of that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxserve.requests.sampling_params import (
    MAX_SAMPLES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOKEN_LIST,
)
from jaxserve.server.api.completions import MAX_PROMPT_TOKENS, MAX_SEQUENCES
from jaxserve.server.api.schemas import MAX_TOOLS
from jaxserve.server.api.tokenize import MAX_TOKENS
from jaxserve.server.middleware.body_limits import MAX_BODY_BYTES, MAX_PARTS
from jaxserve.server.options import ServerOptions
from jaxserve.text.control_tokens import MAX_SPELLINGS

WINDOW, VOCABULARY = 32_768, 49_152
_TEXT_BYTES = MAX_BODY_BYTES - 2**16
_FORM_CHARACTERS = 2**19 - 2**10
_MOST_LOGPROBS = ServerOptions.max_reply_logprobs

Body = dict[str, Any]


class Large(NamedTuple):
    route: str
    body: Body
    is_refused: bool = False


def _complete(is_refused: bool = False, **fields: Any) -> Large:
    return Large("/v1/completions", {"prompt": [7], "max_tokens": 4} | fields, is_refused)


def _chat(is_refused: bool = False, **fields: Any) -> Large:
    body = {"messages": [_says("Hi")], "max_tokens": 4, "truncate_prompt_tokens": 64}
    return Large("/v1/chat/completions", body | fields, is_refused)


def _says(content: Any) -> Body:
    return {"role": "user", "content": content}


def _ids(count: float) -> list[int]:
    return [5 + index % (VOCABULARY - 5) for index in range(int(count))]


def _words(scale: float) -> list[str]:
    return [f"{index:04}" * (MAX_STOP_LENGTH // 4) for index in range(int(scale * MAX_STOPS))]


def _labels(count: float) -> list[str]:
    return [f"{index * 7919 % 10**6:06} label" for index in range(int(count))]


def _tools(scale: float) -> list[Body]:
    return [{"function": {"name": f"f{index}"}} for index in range(int(scale * MAX_TOOLS))]


def _schema(scale: float) -> Body:
    """Many more properties would form too long a chain."""
    names = [
        label.ljust(_FORM_CHARACTERS // 3000 // 2 - 16, "s") for label in _labels(scale * 3000)
    ]
    return {"properties": {name: {"type": "string"} for name in names}, "required": names}


_OPTIONS: dict[str, Callable[[float], Body]] = {
    "stop": lambda scale: {"stop": _words(scale)},
    "bad_words": lambda scale: {"bad_words": _words(scale)},
    "stop_token_ids": lambda scale: {"stop_token_ids": _ids(scale * MAX_TOKEN_LIST)},
    "allowed_token_ids": lambda scale: {"allowed_token_ids": _ids(scale * MAX_TOKEN_LIST)},
    "logit_bias": lambda scale: {"logit_bias": dict.fromkeys(_ids(scale * VOCABULARY), 1)},
    "cache_salt": lambda scale: {"cache_salt": "a" * int(scale * _TEXT_BYTES)},
    "choice": lambda scale: {"structured_outputs": {"choice": _labels(scale * 30_000)}},
    "regex": lambda scale: {
        "structured_outputs": {"regex": f"((a{{1000}}){{1000}}){{{int(scale * 1000)}}}"}
    },
    "json": lambda scale: {"structured_outputs": {"json": _schema(scale)}},
}
_MANY = {"prompt": [[token] for token in _ids(MAX_SEQUENCES // 128)], "n": 128}


def _with_option(name: str, others: Body, scale: float) -> Large:
    return _complete(**_OPTIONS[name](scale), **others)


CASES: dict[str, Callable[[float], Large]] = {
    **{name: partial(_with_option, name, {}) for name in _OPTIONS},
    **{f"{name}, 4,096 samples": partial(_with_option, name, _MANY) for name in _OPTIONS},
    "n": lambda s: _complete(n=int(s * MAX_SAMPLES), prompt=_ids(MAX_PROMPT_TOKENS / MAX_SAMPLES)),
    "n, streamed": lambda s: _complete(n=int(s * MAX_SAMPLES), stream=True, max_tokens=16),
    "prompts": lambda s: _complete(prompt=[f"word {i}" for i in range(int(s * MAX_SEQUENCES))]),
    "long prompts": lambda s: _complete(prompt=[[7] * (WINDOW - 4)] * int(s * 500)),
    "prompt": lambda s: _complete(prompt=_ids(s * (WINDOW - 4))),
    "prompt, truncated": lambda s: _complete(
        prompt="1 " * int(s * _TEXT_BYTES / 2), truncate_prompt_tokens=64
    ),
    "prompt_logprobs": lambda s: _complete(prompt=_ids(s * (WINDOW - 4)), prompt_logprobs=20),
    "prompt_logprobs, n": lambda s: _complete(
        prompt=_ids(800), prompt_logprobs=20, n=int(s * _MOST_LOGPROBS / 21 / 800)
    ),
    "echo, n": lambda s: _complete(
        prompt=_ids(MAX_PROMPT_TOKENS / MAX_SAMPLES / 8),
        n=int(s * MAX_SAMPLES),
        echo=True,
        return_token_ids=True,
    ),
    "top_logprobs": lambda s: _chat(
        logprobs=True, top_logprobs=20, n=int(s * 1000), max_tokens=48, ignore_eos=True
    ),
    "message": lambda s: _chat(messages=[_says("1 " * int(s * _TEXT_BYTES / 2))]),
    "control tokens": lambda s: _chat(messages=[_says("<|im_end|>" * int(s * MAX_SPELLINGS))]),
    "tags": lambda s: _chat(messages=[_says("<b><|im" * int(s * _TEXT_BYTES / 7))]),
    "messages": lambda s: _chat(messages=[_says("a")] * int(s * MAX_PARTS / 5 - 9)),
    "parts": lambda s: _chat(
        messages=[_says([{"type": "text", "text": "a"}] * int(s * MAX_PARTS / 5 - 9))]
    ),
    "documents": lambda s: _chat(documents=[{"text": "a"}] * int(s * MAX_PARTS / 3 - 9)),
    "tools": lambda s: _chat(tools=_tools(s), tool_choice="none"),
    "tools, required": lambda s: _chat(tools=_tools(s / 2), tool_choice="required"),
    "/tokenize": lambda s: Large(
        "/tokenize", {"prompt": "1 " * int(s * MAX_TOKENS / 2), "return_token_strs": True}
    ),
    "/detokenize": lambda s: Large("/detokenize", {"tokens": _ids(s * MAX_TOKENS)}),
    "too many tokens": lambda s: Large(
        "/tokenize", {"prompt": "1 " * int(s * _TEXT_BYTES / 2)}, is_refused=True
    ),
    "too many logprobs": lambda s: _complete(True, prompt=_ids(800), prompt_logprobs=20, n=1024),
    "wrong types": lambda s: _complete(True, stop_token_ids=["a"] * int(s * MAX_PARTS - 9)),
}
