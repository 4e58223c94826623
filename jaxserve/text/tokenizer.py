"""A model's tokenizer and chat template."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxserve.errors import RequestError, StartupError
from jaxserve.text.messages import Message, for_template
from jaxserve.text.token_bytes import TokenBytes

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        try:
            self.hugging_face: Any = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # Each file format's parser raises types of its own.
            reason = " ".join(str(error).split())
            raise StartupError(f"can't load the tokenizer in {folder}: {reason}") from error
        # A copy: transformers leaves a caller's truncation and padding switched on in its own.
        self._backend = copy.deepcopy(self.hugging_face.backend_tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_ids = frozenset(
            token_id
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if token.special
        )
        self.token_bytes = TokenBytes(self._backend)

    @staticmethod
    def exists_in(folder: Path) -> bool:
        return any((folder / name).exists() for name in _VOCABULARY_FILES)

    def encode(
        self, text: str, add_special_tokens: bool = True, field: str = "prompt"
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(field, f"has a lone surrogate at index {error.start}") from error
        # Unlike `encode`, the batch call lets other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def token_text(self, token_id: int) -> str:
        return self.token_bytes[token_id].decode(errors="replace")

    def spelling(self, token_id: int) -> str | None:
        """A token as the vocabulary writes it."""
        return self._backend.id_to_token(token_id)

    def ids_of(self, spellings: Iterable[str]) -> frozenset[int]:
        return frozenset(i for i in map(self._backend.token_to_id, spellings) if i is not None)

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._backend.get_vocab()))

    def as_json(self) -> str:
        return self._backend.to_str()

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The template writes its own special tokens, so encode the result without adding any."""
        if not (chat_template or self.hugging_face.chat_template):
            raise RequestError("messages", "need a chat template, and this model has none")
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message", "needs add_generation_prompt to be false")
        if not isinstance(messages, Sequence) or not messages:
            raise RequestError("messages", "must be a non-empty list")
        conversation = [for_template(message) for message in messages]
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs", "must be a dict")
        variables = dict(chat_template_kwargs or {})
        if clash := _RESERVED_NAMES.intersection(variables):
            raise RequestError("chat_template_kwargs", f"can't set {min(clash)}")
        try:
            return self.hugging_face.apply_chat_template(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError("messages", f"don't suit the chat template: {error}") from error


# `apply_chat_template` would take these as its own arguments, not as the template's variables.
_RESERVED_NAMES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "return_assistant_tokens_mask",
        "return_dict",
        "tokenize",
        "tools",
    }
)
