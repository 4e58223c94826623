"""Joins a rendered chat and the images that it names into a prompt."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxserve.chat.images import ImageRules
from jaxserve.engine.inputs import InputProcessor
from jaxserve.errors import RequestError


def image_rules(inputs: InputProcessor) -> ImageRules:
    own, tokenizer = inputs.info.preprocessor, inputs.tokenizer
    check_count = partial(inputs.check_image_count, field="messages")
    if own is None or tokenizer is None:
        return ImageRules(check_count)
    spellings = map(tokenizer.spelling, {own.placeholder_id, own.image_token_id})
    return ImageRules(check_count, tuple(filter(None, spellings)))


def chat_prompt(
    inputs: InputProcessor, token_ids: list[int], sources: Sequence[Any]
) -> dict[str, Any]:
    """Its token ids include the images'. With any `sources` it blocks, to fetch and decode them."""
    if not sources:
        return {"prompt_token_ids": token_ids}
    from jaxserve.media.sources import read_images  # Text needs no Pillow.

    try:
        images = read_images(sources, inputs.info.config, "messages")
        token_ids, prepared = inputs.expand(token_ids, images)
    except RequestError as error:
        # Anthropic's clients look for "prompt is too long".
        field = "prompt" if error.field == "prompt" else "messages"
        raise RequestError(field, error.problem) from None
    return {"prompt_token_ids": token_ids, "multi_modal_data": prepared}
