"""Options of OpenAI's and vLLM's that would change the output, so that ignoring one is wrong."""

from collections.abc import Mapping
from typing import Any

from jaxserve.errors import RequestError

# Each option, with the values that ask for nothing. Clients often send those by default.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "structural_tag": (),
    "structured_outputs": (),
    "suffix": ("",),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
}


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    for name, value in body.items():
        if name in UNSUPPORTED and value is not None and value not in UNSUPPORTED[name]:
            raise RequestError(name, "is not supported")
