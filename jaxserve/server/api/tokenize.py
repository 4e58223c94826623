"""/tokenize, /detokenize and /tokenizer_info. FastAPI runs these on threads."""

from functools import cache
from typing import Any

from anyio import from_thread
from fastapi import APIRouter, Response
from pydantic import Field

from jaxserve.chat.conversation import Conversation
from jaxserve.engine.chat_images import chat_prompt
from jaxserve.errors import RequestError
from jaxserve.server.api.schemas import ConversationFields, List, ModelRequest
from jaxserve.server.encoding import json_response
from jaxserve.server.endpoint import IMAGE_THREADS
from jaxserve.server.middleware.body_limits import ParsingAside
from jaxserve.server.served_model import ServedModel
from jaxserve.text.tokenizer import Tokenizer

MAX_TOKENS = 2**21


class TokenizeRequest(ConversationFields):
    prompt: str | None = None
    messages: List[dict[str, Any]] = Field(default_factory=list)
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: List[int]


def tokenizer_routes(model: ServedModel) -> APIRouter:
    router = APIRouter(route_class=ParsingAside)

    @router.post("/tokenize")
    def tokenize(request: TokenizeRequest) -> Response:
        from_thread.run(model.check_name, request.model)
        tokenizer = model.inputs.require_tokenizer("prompt")
        if (request.prompt is None) == (not request.messages):
            raise RequestError("prompt", "or messages is required, and not both")
        adds_special = request.add_special_tokens
        if request.prompt is None:
            tokens = chat_tokens(model, request.conversation(), adds_special or False)
        else:
            tokens = _encode_within_limit(tokenizer, request.prompt, adds_special is not False)
        spellings = None
        if request.return_token_strs:
            spell = cache(tokenizer.spelling)
            spellings = [spell(token) for token in tokens]
        counts = {"count": len(tokens), "max_model_len": model.limits.max_model_len}
        return json_response(counts | {"tokens": tokens, "token_strs": spellings})

    @router.post("/detokenize")
    def detokenize(request: DetokenizeRequest) -> Response:
        from_thread.run(model.check_name, request.model)
        tokenizer = model.inputs.require_tokenizer("tokens")
        _check_count("tokens", request.tokens)
        model.inputs.check_ids("tokens", request.tokens)
        return json_response({"prompt": tokenizer.decode(request.tokens)})

    @router.get("/tokenizer_info")
    def describe_tokenizer() -> Response:
        loaded = model.inputs.require_tokenizer("tokenizer_info").hugging_face
        return json_response(
            {
                "tokenizer_class": type(loaded).__name__,
                "model_max_length": loaded.model_max_length,
                "chat_template": model.options.chat_template or loaded.chat_template,
                **loaded.special_tokens_map,
            }
        )

    return router


def chat_tokens(model: ServedModel, chat: Conversation, add_special_tokens: bool) -> list[int]:
    """Its images' too. Call it on a thread."""
    tokenizer = model.inputs.require_tokenizer("messages")
    text, images = chat.render(tokenizer, model.chat_settings)
    tokens = _encode_within_limit(tokenizer, text, add_special_tokens)
    if not images:
        return tokens
    prompt = IMAGE_THREADS.submit(chat_prompt, model.inputs, tokens, images).result()
    return prompt["prompt_token_ids"]


def _encode_within_limit(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """The text need not fit the model's window."""
    tokens = tokenizer.encode(text, add_special_tokens, most=MAX_TOKENS)
    _check_count("prompt", tokens)
    return tokens


def _check_count(field: str, tokens: list[int]) -> None:
    if len(tokens) > MAX_TOKENS:
        raise RequestError(
            field, f"has at least {len(tokens)} tokens, and the limit is {MAX_TOKENS}"
        )
