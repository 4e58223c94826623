"""Options of OpenAI's and vLLM's that would change the output, so that ignoring one is wrong."""

import logging
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from jaxserve.errors import RequestError
from jaxserve.utils.checks import brief

logger = logging.getLogger(__name__)

# Each option, with the values that ask for nothing. Clients often send those by default.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
    # Of other servers, and of vLLM's Python API.
    "do_sample": (True,),
    "length_penalty": (1,),
    "mirostat": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "top_a": (0,),
    "typical_p": (1,),
    "verbosity": ("medium",),
}
# Other names for what we have.
_OURS = {
    "ebnf": "structured_outputs.grammar",
    "enable_thinking": "chat_template_kwargs",
    "grammar": "structured_outputs.grammar",
    "guided_decoding": "structured_outputs",
    "json_schema": "response_format",
    "lora_path": "model",
    "lora_request": "model",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_predict": "max_tokens",
    "reasoning": "reasoning_effort",
    "regex": "structured_outputs.regex",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "system": "a message with that role",
    "thinking": "reasoning_effort",
}
UNSUPPORTED |= dict.fromkeys(_OURS, ("", [], {}))
_INSTEAD = (
    {
        "best_of": "n, and pick by logprobs",
        "chat_template": "the server's --chat-template",
        "function_call": "tool_choice",
        "functions": "tools",
        "logits_processors": "logit_bias, allowed_token_ids, bad_words or structured_outputs",
        "structural_tag": "structured_outputs.structural_tag",
        "thinking_token_budget": "/v1/chat/completions",
    }
    | {
        name: f"structured_outputs.{name.removeprefix('guided_')}"
        for name in UNSUPPORTED
        if name.startswith("guided_")
    }
    | _OURS
)
_MOST_NOTED = 256
_noted: set[str] = set()


class Refused(NamedTuple):
    """An option that one wire format doesn't have."""

    instead: str
    neutral: tuple[Any, ...] = ("", [], {}, False)
    """The values that ask for nothing."""


def refuse_unsupported(
    body: Mapping[str, Any], own: Collection[str], refused: Mapping[str, Refused]
) -> None:
    """`own` are the wire format's fields, which no other format's name for them rules out."""
    for name, option in refused.items():
        if body.get(name) is not None and body[name] not in option.neutral:
            raise RequestError(name, f"is not supported: use {option.instead}")
    for name, neutral in UNSUPPORTED.items():
        if body.get(name) is not None and body[name] not in neutral and name not in own:
            advice = f": use {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise RequestError(name, f"is not supported{advice}")


def note_ignored(names: Iterable[str]) -> None:
    """Each is logged once."""
    for name in islice(names, _MOST_NOTED):
        shown = brief(name)
        if name not in UNSUPPORTED and shown not in _noted and len(_noted) < _MOST_NOTED:
            _noted.add(shown)
            logger.warning("Requests have the field %s, which is unknown and ignored", shown)
