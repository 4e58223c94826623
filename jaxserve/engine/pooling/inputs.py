"""From texts, pairs and token ids to a pooling model's requests, and from vectors to results."""

import sys
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, cast

import numpy as np

from jaxserve.chat.template import render_chat
from jaxserve.engine.inputs import InputProcessor, is_token_ids
from jaxserve.engine.messages import EngineRequest
from jaxserve.errors import RequestError
from jaxserve.requests.pooling import PoolingOffer, PoolingParams, Segments, Task, require_task
from jaxserve.requests.sampling_params import RequestOutputKind, SamplingParams, TokenLists
from jaxserve.utils.checks import brief, is_integer

_NO_SAMPLING = SamplingParams(
    temperature=0, max_tokens=1, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
)
_NO_LISTS = TokenLists.of(_NO_SAMPLING, frozenset())
_DOCUMENT_PROMPTS = "document", "passage", "corpus"


class _Frame(NamedTuple):
    """The special tokens around one text or two."""

    parts: list[list[int]]
    second_type: int | None
    """How many of them come before the first token of the second type."""


class PoolingJob:
    """One call's inputs, which share a task and its parameters. Each method checks what it takes.

    Args:
        inputs: the engine's.
        task: what is wanted of the model.
        params: how.
        field: what errors call an input.
        request_id: of all its requests.
        priority: as for generation.
    """

    def __init__(
        self,
        inputs: InputProcessor,
        task: Task,
        params: PoolingParams,
        field: str,
        request_id: str,
        priority: int = 0,
    ) -> None:
        require_task(inputs.info.pooling, task)
        self.offer = offer = cast(PoolingOffer, inputs.info.pooling)
        self._inputs, self._params, self._field = inputs, params, field
        self._request_id, self._priority = request_id, priority
        self._pairs: list[tuple[int, int]] = []
        self._queries: dict[str, list[int]] = {}
        self.tokens_left = sys.maxsize
        """Of a limit on all its inputs together."""
        self._cut = params.truncate_prompt_tokens
        window, size = inputs.max_model_len, params.dimensions
        if self._cut is not None and not (is_integer(self._cut) and -1 <= self._cut <= window):
            raise RequestError("truncate_prompt_tokens", f"must be -1, or from 1 to {window}")
        self._most = window if self._cut is None or self._cut == -1 else self._cut
        if params.truncation_side not in ("left", "right"):
            raise RequestError("truncation_side", "must be left or right")
        if size is not None and offer.labels:
            raise RequestError("dimensions", "is only for embeddings")
        if size is not None and not (is_integer(size) and 0 < size <= offer.width):
            raise RequestError("dimensions", f"must be from 1 to {offer.width}, not {brief(size)}")
        if size and offer.dimensions and size not in offer.dimensions:
            raise RequestError("dimensions", f"must be one of {list(offer.dimensions)}")
        self._prompt = offer.default_prompt
        if (name := params.prompt_name) is not None:
            if name not in list(offer.prompts):
                known = ", ".join(offer.prompts) or "none"
                raise RequestError("prompt_name", f"is {brief(name)}, and the model has {known}")
            self._prompt = offer.prompts[name]

    def single(self, given: Any, prompt: str | None = None) -> EngineRequest:
        """For a text, token ids, or a dict with either."""
        if isinstance(given, Mapping) and given.keys() <= {"prompt", "prompt_token_ids"}:
            given = given.get("prompt_token_ids", given.get("prompt"))
        if is_token_ids(given):
            token_ids = given.tolist() if hasattr(given, "tolist") else list(given)
            return self._request(self._shortened(token_ids, self._most), Segments())
        prompt = self._prompt if prompt is None else prompt
        before, after = self._single_frame.parts
        own = self._shortened(self._encode(given, prompt), self._room(self._single_frame))
        skipped = 0
        if prompt and not self.offer.pools_prompt:
            skipped = len(before) + len(self._encode(prompt))
        return self._request(before + own + after, Segments(pooled_from=skipped))

    def pairs(
        self, queries: Sequence[Any], documents: Sequence[Any], template: str | None
    ) -> list[EngineRequest]:
        """One query for all the documents, or one each. `scores` reads their vectors."""
        if len(queries) not in (1, len(documents)):
            counts = f"{len(documents)} entries for {len(queries)} queries"
            raise RequestError(self._field, f"has {counts}: give one query, or one for each")
        self._pairs = [(n % len(queries), n) for n in range(len(documents))]
        if self.offer.labels:
            return [self._pair(queries[q], documents[d], template) for q, d in self._pairs]
        prompts = self.offer.prompts if self._params.prompt_name is None else {}
        for_documents = next((prompts[name] for name in _DOCUMENT_PROMPTS if name in prompts), None)
        return [self.single(query, prompts.get("query")) for query in queries] + [
            self.single(document, for_documents) for document in documents
        ]

    def finish(self, vectors: Sequence[Any]) -> np.ndarray:
        """Embeddings, or a classifier's probabilities."""
        x, wanted = np.stack(vectors)[:, : self._params.dimensions], self._params.use_activation
        if not (self.offer.uses_activation if wanted is None else wanted):
            return x
        if self.offer.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        if self.offer.activation == "softmax":
            return np.exp(x - np.logaddexp.reduce(x, axis=1, keepdims=True))
        return _unit(x) if self.offer.activation == "normalize" else x

    def scores(self, vectors: Sequence[Any]) -> list[float]:
        """A reranker's, or the cosines of an embedder's vectors."""
        if self.offer.labels:
            return self.finish(vectors)[:, 0].tolist()
        units = _unit(self.finish(vectors))
        documents = units[-len(self._pairs) :]
        return [float(units[query] @ documents[document]) for query, document in self._pairs]

    def _pair(self, query: Any, document: Any, template: str | None) -> EngineRequest:
        for text in (query, document):
            if not isinstance(text, str):
                raise RequestError(self._field, f"must be texts, not {brief(text)}")
        if self.offer.is_decoder:
            own = self._inputs.require_tokenizer(self._field).template_source
            if template or any(role in own for role in ('"document"', "'document'")):
                return self._templated(query, document, template)
            return self.single(query + document)
        frame = self._pair_frame
        if query not in self._queries:  # A long one may come with thousands of documents.
            self._queries[query] = self._encode(query, self._prompt)
        first, second = self._queries[query], self._encode(document)
        room = self._room(frame)
        # The longer is cut first, and it gets the odd token.
        half = (room + (len(first) > len(second))) // 2
        first = self._shortened(first, max(half, room - len(second)))
        second = self._shortened(second, room - len(first))
        before, between, after = frame.parts
        border = None if frame.second_type is None else frame.second_type + len(first)
        return self._request(before + first + between + second + after, Segments(border))

    def _templated(self, query: str, document: str, template: str | None) -> EngineRequest:
        tokenizer = self._inputs.require_tokenizer(self._field)

        def encode(document: str) -> list[int]:
            messages = [{"role": "system", "content": self._prompt}] if self._prompt else []
            messages += [{"role": "query", "content": query}]
            messages += [{"role": "document", "content": document}]
            text = render_chat(tokenizer, messages, chat_template=template)
            return tokenizer.encode(text, False, self._field, self._most)

        token_ids = encode(document)
        if len(token_ids) > self._most and self._cut is not None:
            # The score is read at the template's end, so the document is cut and not that.
            one, other = encode("a"), encode("b")
            if len(one) > self._most:
                raise RequestError("truncate_prompt_tokens", "leaves no room for a document")
            backwards = zip(one[::-1], other[::-1], strict=False)
            ending = [token for token, _ in takewhile(lambda two: two[0] == two[1], backwards)][
                ::-1
            ]
            token_ids = [*token_ids[: self._most - len(ending)], *ending]
        return self._request(token_ids, Segments())

    def _encode(self, text: Any, prompt: str = "") -> list[int]:
        """It may stop once it is past the window."""
        if not isinstance(text, str):
            raise RequestError(self._field, f"must be texts or token ids, not {brief(text)}")
        tokenizer = self._inputs.require_tokenizer(self._field)
        text = (prompt + text).lower() if self.offer.lowers_case else prompt + text
        if self._cut is not None and self._params.truncation_side == "left":
            return tokenizer.encode_end(text, False, self._most)
        return tokenizer.encode(text, False, self._field, self._most)

    def _shortened(self, token_ids: list[int], most: int) -> list[int]:
        if self._cut is None or len(token_ids) <= most:
            return token_ids
        is_left = self._params.truncation_side == "left"
        return token_ids[len(token_ids) - most :] if is_left else token_ids[:most]

    def _room(self, frame: _Frame) -> int:
        room = self._most - sum(map(len, frame.parts))
        if room < 1 and self._cut is not None:
            raise RequestError("truncate_prompt_tokens", "leaves no room beside the special tokens")
        return room

    @cached_property
    def _single_frame(self) -> _Frame:
        return self._frame(1)

    @cached_property
    def _pair_frame(self) -> _Frame:
        return self._frame(2)

    def _frame(self, count: int) -> _Frame:
        tokenizer = self._inputs.require_tokenizer(self._field)
        parts, second_type = tokenizer.frame(count)
        if not self._params.add_special_tokens:
            return _Frame([[] for _ in parts], None if second_type is None else 0)
        return _Frame(parts, second_type)

    def _request(self, token_ids: list[int], segments: Segments) -> EngineRequest:
        if not token_ids:
            raise RequestError(self._field, "must have at least one token")
        if len(token_ids) > (window := self._inputs.max_model_len):
            raise RequestError(
                self._field,
                f"is too long. This model's maximum context length is {window} tokens "
                f"(max_model_len). However, an input has at least {len(token_ids)}: shorten it, or "
                "set truncate_prompt_tokens to -1",
            )
        self.tokens_left -= len(token_ids)
        if self.tokens_left < 0:
            raise RequestError(self._field, "has too many tokens in all: send fewer at once")
        self._inputs.check_ids(self._field, token_ids)
        return EngineRequest(
            request_id=self._request_id,
            prompt=None,
            prompt_token_ids=array("i", token_ids),
            params=_NO_SAMPLING,
            max_len=len(token_ids),
            stop_token_ids=frozenset(),
            token_lists=_NO_LISTS,
            constraint=None,
            priority=self._priority,
            cache_salt=None,
            lora=None,
            segments=segments,
        )


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.float32(1e-12))
