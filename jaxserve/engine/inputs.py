"""Checks each request at the door. JAX clamps a bad index silently, so none may get further."""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxserve.engine.image_inputs import FIELD as IMAGES
from jaxserve.engine.image_inputs import expand_placeholders
from jaxserve.engine.messages import EngineInfo, EngineRequest
from jaxserve.errors import RequestError
from jaxserve.requests.hook_choices import HookChoice
from jaxserve.requests.images import PromptImages
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.pooling import require_task
from jaxserve.requests.sampling_params import SamplingParams, TokenLists
from jaxserve.text.constraint import Constraint, banned_tokens
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief, is_integer, is_number

if TYPE_CHECKING:
    from jaxserve.text.grammar import GrammarCompiler

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping such as `TextPrompt` or `TokensPrompt`."""

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", IMAGES)
_COUNTED_EXCESS = 2**18  # So that an error can say by how much a prompt is too long.
_SALT_CHARACTERS = 127
_SCORING = SamplingParams(temperature=0, max_tokens=0, prompt_logprobs=0, detokenize=False)


def is_token_ids(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return bool(value) and is_number(value[0])
    return getattr(value, "ndim", 0) == 1 and value.dtype.kind in "iuf"


def as_batch(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    if is_one or is_token_ids(prompts):
        return [prompts]
    return prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What follows from a `SamplingParams` alone. Many prompts may share it."""

    params: SamplingParams
    """A checked copy, whose lists hold no id twice."""
    stop_token_ids: frozenset[int]
    token_lists: TokenLists
    constraint: Constraint | None
    hooks: HookChoice
    ends_at_window: bool = False
    """Whether a `max_tokens` that doesn't fit is cut short, and not refused."""


class InputProcessor:
    """Turns what users give into requests that an engine can run. Any thread may use it."""

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer | None) -> None:
        self.info, self.tokenizer = info, tokenizer
        self.vocab_size, self.max_model_len = info.vocab_size, info.limits.max_model_len
        self.max_logprobs, self.eos_token_ids = info.max_logprobs, info.eos_token_ids

    def options(self, params: SamplingParams, preamble: str | None = None) -> Options:
        """Checks the parameters, and compiles their grammar.

        Args:
            params: the caller's own, which are not changed or kept.
            preamble: a grammar for what may come before the answer: see `GrammarCompiler.compile`.
        """
        require_task(self.info.pooling, "generate")
        if not isinstance(params, SamplingParams):
            raise RequestError("sampling_params", f"must be SamplingParams, not {brief(params)}")
        params = replace(params)  # A checked copy: the caller may have edited theirs, or may yet.
        params.stop_token_ids = list(dict.fromkeys(params.stop_token_ids or ()))
        params.allowed_token_ids = list(dict.fromkeys(params.allowed_token_ids or ())) or None
        stop_token_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids |= self.eos_token_ids
        self._check_params(params, stop_token_ids)
        return Options(
            params=params,
            stop_token_ids=stop_token_ids,
            token_lists=TokenLists.of(params, stop_token_ids),
            constraint=self._constraint(params, preamble) if params.is_constrained else None,
            hooks=self.info.hooks.choose(params),
        )

    def request(
        self,
        prompt: Prompt,
        options: Options | SamplingParams,
        request_id: str,
        priority: int = 0,
        lora: LoRARequest | None = None,
    ) -> EngineRequest:
        if not isinstance(lora, LoRARequest | None):
            raise RequestError("lora_request", f"must be a LoRARequest, not {brief(lora)}")
        if not is_integer(priority):
            raise RequestError("priority", f"must be an integer, not {brief(priority)}")
        text, token_ids, cache_salt, images = self.read_prompt(prompt)
        if not isinstance(options, Options):
            options = self.options(options)
        return EngineRequest(
            request_id=request_id,
            prompt=text,
            prompt_token_ids=array("i", token_ids),
            params=options.params,
            max_len=self._max_len(len(token_ids), options),
            stop_token_ids=options.stop_token_ids,
            priority=int(priority),
            cache_salt=cache_salt,
            lora=lora,
            constraint=options.constraint,
            token_lists=options.token_lists,
            hooks=options.hooks,
            images=images,
        )

    def scoring_request(
        self, context: Prompt, continuation: Any, request_id: str, lora: LoRARequest | None
    ) -> EngineRequest:
        """Scores a continuation as the end of a prompt, so that its context can be a cache hit.

        Two texts are tokenised apart, so no token spans their border.
        """
        _, opening, cache_salt, images = self.read_prompt(context)
        if isinstance(continuation, str):
            ending = self.encode(continuation, add_special_tokens=False)
        elif is_token_ids(continuation) or continuation in ([], ()):
            ending = continuation.tolist() if hasattr(continuation, "tolist") else [*continuation]
        else:
            problem = f"must be texts or token ids, not {brief(continuation)}"
            raise RequestError("continuations", problem)
        self.check_ids("continuations", ending)
        prompt = {"prompt_token_ids": opening + ending, "cache_salt": cache_salt, IMAGES: images}
        request = self.request(prompt, _SCORING, request_id, lora=lora)
        return replace(request, num_scored=len(ending))

    @cached_property
    def grammar_compiler(self) -> "GrammarCompiler":
        from jaxserve.text.grammar import GrammarCompiler  # The rest works without llguidance.

        tokenizer = self.require_tokenizer("prompt")
        return GrammarCompiler(tokenizer, self.vocab_size, self.eos_token_ids)

    def index_vocabulary(self) -> None:
        """This holds the interpreter's lock, so a server does it before its first stream."""
        if self.info.pooling:
            return
        with suppress(ValueError):  # A request that needs what is missing is told so.
            self.grammar_compiler.vocabulary()
            self.require_tokenizer("prompt").longest_token  # noqa: B018  It is cached.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Refuses a text that can't fit the window, without the work of tokenising it."""
        tokenizer = self.require_tokenizer("prompt")
        most = self.max_model_len
        if len(text) > most and len(text) > most * tokenizer.longest_token:
            raise self._too_long("prompt", f"the prompt has {len(text)} characters")
        token_ids = tokenizer.encode(text, add_special_tokens, most=most + _COUNTED_EXCESS)
        if len(token_ids) > most + _COUNTED_EXCESS:
            raise self._too_long("prompt", f"the prompt has at least {len(token_ids)} tokens")
        return token_ids

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "needs a tokenizer, and this model has none: use token ids")
        return self.tokenizer

    def _constraint(self, params: SamplingParams, preamble: str | None) -> Constraint:
        structure = params.structured_outputs
        tokenizer = self.require_tokenizer("structured_outputs" if structure else "bad_words")
        banned = banned_tokens(tokenizer, params.bad_words or (), self.vocab_size)
        if structure is None:
            return Constraint(self.vocab_size, banned)
        defaults = self.info.config.structured_outputs_config or {}
        if defaults.get("disable_any_whitespace") and not structure.whitespace_pattern:
            structure = replace(structure, disable_any_whitespace=True)
        source, matcher = self.grammar_compiler.compile(structure, preamble)
        return Constraint(self.grammar_compiler.vocabulary().vocab_size, banned, source, matcher)

    def check_image_count(self, count: int, field: str = IMAGES) -> None:
        most = self.info.config.max_images
        if count and not (most and self.info.preprocessor):
            why = "" if most else ": language_model_only or limit_mm_per_prompt turns images off"
            raise RequestError(field, f"can't have images, since this model takes only text{why}")
        if count > most:
            raise RequestError(field, f"has {count} images, and limit_mm_per_prompt allows {most}")

    def expand(self, token_ids: list[int], images: Any) -> tuple[list[int], PromptImages | None]:
        """Replaces each placeholder with the tokens of its PIL image. It is slow."""
        images = list(images) if isinstance(images, list | tuple) else [images]
        self.check_image_count(len(images))
        if not (images and self.info.preprocessor):
            return token_ids, None
        from jaxserve.media.pictures import clean_images  # Text needs no Pillow.

        def check_length(count: int) -> None:
            if count > self.max_model_len:
                asked = f"the prompt has at least {count} tokens with its images"
                raise self._too_long("prompt", asked)

        tokenizer, images = self.require_tokenizer(IMAGES), clean_images(images, IMAGES)
        return expand_placeholders(
            self.info.preprocessor, tokenizer, token_ids, images, check_length
        )

    def read_prompt(
        self, prompt: Prompt
    ) -> tuple[str | None, list[int], str | None, PromptImages | None]:
        """`multi_modal_data` may be what `expand` gave, if the token ids begin with its own."""
        parts: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if is_token_ids(prompt):
            parts = {"prompt_token_ids": prompt}
        if not isinstance(parts, Mapping) or any(key not in _PROMPT_KEYS for key in parts):
            expected = f"a string, token ids, or a dict with keys among {', '.join(_PROMPT_KEYS)}"
            raise RequestError("prompt", f"must be {expected}, not {brief(prompt)}")
        text, token_ids, cache_salt = map(parts.get, _PROMPT_KEYS[:3])
        if not (cache_salt is None or (isinstance(cache_salt, str) and cache_salt)):
            raise RequestError("cache_salt", f"must be a non-empty string, not {brief(cache_salt)}")
        if token_ids is None:
            if not isinstance(text, str):
                raise RequestError("prompt", f"must be a string, not {brief(text)}")
            token_ids = self.encode(text)
        if hasattr(token_ids, "tolist"):  # An array, which may be on a device.
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, list | tuple | range):
            raise RequestError("prompt_token_ids", f"must be a list, not {brief(token_ids)}")
        if not token_ids:
            raise RequestError("prompt", "must have at least one token")
        if len(token_ids) > self.max_model_len:
            raise self._too_long("prompt", f"the prompt has {len(token_ids)} tokens")
        if cache_salt and len(cache_salt) > _SALT_CHARACTERS:  # Each sequence hashes it anew.
            cache_salt = hashlib.sha512(ascii(cache_salt).encode()).hexdigest()
        self.check_ids("prompt", token_ids)
        token_ids, images = list(map(int, token_ids)), parts.get(IMAGES)
        if isinstance(images, Mapping) and images.keys() <= {"image"}:
            given = images.get("image")
            token_ids, images = self.expand(token_ids, [] if given is None else given)
            self.check_ids("prompt", token_ids)
        elif not isinstance(images, PromptImages | None):
            problem = f'must be a dict whose one key is "image", not {brief(images)}'
            raise RequestError(IMAGES, problem)
        return text, token_ids, cache_salt, images

    def _check_params(self, params: SamplingParams, stop_token_ids: frozenset[int]) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(params, name) == -1:
                setattr(params, name, self.vocab_size)
            if (count := getattr(params, name) or 0) > self.max_logprobs:
                raise RequestError(name, f"is {count}, and max_logprobs is {self.max_logprobs}")
        if params.hidden_states:  # They travel with the logprobs.
            params.logprobs = params.logprobs or 0
        if params.stop:
            self.require_tokenizer("stop")
        allowed: Collection[int] = params.allowed_token_ids or range(self.vocab_size)
        if params.min_tokens and all(token in stop_token_ids for token in allowed):
            raise RequestError("min_tokens", "can't be reached: every allowed token is a stop id")

    def check_ids(self, field: str, token_ids: Iterable[Any]) -> None:
        for token in token_ids:
            if not ((type(token) is int or is_integer(token)) and 0 <= token < self.vocab_size):
                raise RequestError(
                    field, f"holds {brief(token)}; token ids run from 0 to {self.vocab_size - 1}"
                )

    def _max_len(self, prompt_len: int, options: Options) -> int:
        params = options.params
        if params.max_tokens is None or (options.ends_at_window and params.max_tokens):
            field, needed = (
                ("min_tokens", params.min_tokens) if params.min_tokens else ("prompt", 1)
            )
        else:
            field, needed = "max_tokens", params.max_tokens
        if prompt_len + needed > self.max_model_len:
            parts = f"{prompt_len} prompt tokens and {needed} output tokens"
            raise self._too_long(field, f"you requested {prompt_len + needed} tokens: {parts}")
        wanted = self.max_model_len if params.max_tokens is None else params.max_tokens
        return min(prompt_len + wanted, self.max_model_len)

    def _too_long(self, field: str, asked: str) -> RequestError:
        """Agents look for these words of OpenAI's, and then shorten their context."""
        limit = f"This model's maximum context length is {self.max_model_len} tokens"
        return RequestError(field, f"is too long. {limit} (max_model_len). However, {asked}")
