"""The prompts to train on."""

import re
from pathlib import Path

from jaxserve.chat.template import render_chat
from jaxserve.errors import InputFileError, RequestError
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import brief
from jaxserve.utils.json_records import parse_records, read_text

_OPENS_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_prompts(path: Path, tokenizer: Tokenizer) -> list[list[int]]:
    """JSON objects with `prompt` or `messages`, or else plain text with a prompt on each line.

    A prompt is a user's turn, if the model has a chat template. Repeats are dropped.
    """
    text = read_text(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InputFileError(f"{path} is a table: save its prompts as lines of text, or JSON Lines")
    if path.suffix.lower() in (".json", ".jsonl") or _OPENS_RECORDS.match(text):
        records = list(parse_records(text, path))
    else:
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        records = [(f"{path} line {number}", {"prompt": line}) for number, line in lines if line]
    encoded = (_encode(place, record, tokenizer) for place, record in records)
    return list(map(list, dict.fromkeys(map(tuple, encoded))))


def _encode(place: str, record: dict, tokenizer: Tokenizer) -> list[int]:
    prompt, messages = record.get("prompt"), record.get("messages")
    try:
        if messages is None:
            if prompt is None:
                raise RequestError("prompt", "or messages is required")
            if not (isinstance(prompt, str) and prompt):
                raise RequestError("prompt", f"must be text, not {brief(prompt)}")
            if not tokenizer.hugging_face.chat_template:
                return tokenizer.encode(prompt)
            messages = [{"role": "user", "content": prompt}]
        match messages:
            case [*earlier, {"role": "assistant"}]:  # The model is to write its own reply.
                messages = earlier
        return tokenizer.encode(render_chat(tokenizer, messages), add_special_tokens=False)
    except RequestError as error:
        raise InputFileError(f"{place}: {error}") from error
