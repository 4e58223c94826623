"""Options of OpenAI's and vLLM's that would change the output, so that ignoring one is wrong."""

from collections.abc import Mapping
from typing import Any

from jaxserve.errors import RequestError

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
    "reasoning_effort": (),
    "repetition_detection": (),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
_INSTEAD = {
    "best_of": "n, and pick by logprobs",
    "chat_template": "the server's --chat-template",
    "function_call": "tool_choice",
    "functions": "tools",
    "logits_processors": "logit_bias, allowed_token_ids, bad_words or structured_outputs",
    "reasoning_effort": "chat_template_kwargs",
} | {
    name: f"structured_outputs.{name.removeprefix('guided_')}"
    for name in UNSUPPORTED
    if name.startswith("guided_")
}


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    for name, value in body.items():
        if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
            advice = f": use {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise RequestError(name, f"is not supported{advice}")
