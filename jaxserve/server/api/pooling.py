"""/v1/embeddings, /v1/rerank, /score and /classify"""

import base64
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from jaxserve.engine.inputs import as_batch
from jaxserve.engine.messages import EngineRequest
from jaxserve.engine.pooling.inputs import PoolingJob
from jaxserve.errors import RequestError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import RequestOutput
from jaxserve.requests.pooling import PoolingParams, Task, require_task
from jaxserve.server.api.completions import MAX_PROMPT_TOKENS, MAX_SEQUENCES
from jaxserve.server.api.schemas import List, Schema, Text, must_be
from jaxserve.server.encoding import Json
from jaxserve.server.endpoint import MAX_ID_LENGTH, Endpoint, request_id_of, respond
from jaxserve.server.middleware.body_limits import ParsingAside
from jaxserve.server.served_model import ServedModel

_LIGHT_REPLY = 20_000  # About as many numbers as take 2 ms to write.
_GENERATION_PATHS = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses"),
    *("/v1/messages", "/v1/messages/count_tokens"),
)

Texts = Annotated[str | List[str], must_be("a string or a list of strings")]
Inputs = Annotated[
    str | List[int] | List[str] | List[List[int]],
    must_be("a string, a list of token ids, or a list of either"),
]


class PoolingRequest(Schema):
    harmless = ("user", "cache_salt")
    task: ClassVar[Task]
    field: ClassVar[str] = "input"
    id_prefix: ClassVar[str]
    aliases: ClassVar[dict[str, str]] = {"activation": "use_activation"}

    model: str | None = None
    request_id: Annotated[Text, Field(max_length=MAX_ID_LENGTH)] | None = None
    priority: int = 0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    add_special_tokens: bool = True
    prompt_name: str | None = None
    dimensions: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _under_one_name(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if body.get("messages"):
            raise RequestError("messages", f"is not implemented for pooling: give {cls.field}")
        return {cls.aliases.get(name, name): own for name, own in body.items() if own is not None}

    def params(self) -> PoolingParams:
        return PoolingParams(**{name: getattr(self, name) for name in vars(PoolingParams())})

    def batch(self, given: Any) -> list[Any]:
        if not 0 < len(batch := as_batch(given)) <= MAX_SEQUENCES:
            raise RequestError(self.field, f"must have from 1 to {MAX_SEQUENCES} entries")
        return batch

    @abstractmethod
    def requests(self, job: PoolingJob, template: str | None) -> list[EngineRequest]: ...

    @abstractmethod
    def reply(self, job: PoolingJob, vectors: Sequence[Any]) -> Json:
        """Without its id, model and usage."""


class InputsRequest(PoolingRequest):
    input: Inputs

    def requests(self, job: PoolingJob, template: str | None) -> list[EngineRequest]:
        return list(map(job.single, self.batch(self.input)))


class EmbeddingRequest(InputsRequest):
    task, id_prefix = "embed", "embd"
    aliases: ClassVar[dict[str, str]] = {"normalize": "use_activation"}

    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def reply(self, job: PoolingJob, vectors: Sequence[Any]) -> Json:
        rows: Any = job.finish(vectors)
        if self.encoding_format == "base64":
            order = {"native": "=", "little": "<", "big": ">"}[self.endianness]
            packed = rows.astype(order + ("f4" if self.embed_dtype == "float32" else "f2"))
            rows = [base64.b64encode(row.tobytes()).decode() for row in packed]
        else:
            rows = rows.tolist()
        return _listing([{"object": "embedding", "embedding": row} for row in rows])


class ClassificationRequest(InputsRequest):
    task, id_prefix = "classify", "classify"

    def reply(self, job: PoolingJob, vectors: Sequence[Any]) -> Json:
        labels = job.offer.labels
        return _listing(
            [
                {"label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(labels)}
                for row in job.finish(vectors)
            ]
        )


class ScoreRequest(PoolingRequest):
    task, field, id_prefix = "score", "documents", "score"
    aliases: ClassVar[dict[str, str]] = (
        PoolingRequest.aliases
        | dict.fromkeys(("text_1", "data_1"), "queries")
        | dict.fromkeys(("text_2", "data_2", "items"), "documents")
    )

    queries: Texts
    documents: Texts

    def requests(self, job: PoolingJob, template: str | None) -> list[EngineRequest]:
        return job.pairs(as_batch(self.queries), self.batch(self.documents), template)

    def reply(self, job: PoolingJob, vectors: Sequence[Any]) -> Json:
        return _listing([{"object": "score", "score": score} for score in job.scores(vectors)])


class RerankRequest(PoolingRequest):
    task, field, id_prefix = "score", "documents", "rerank"

    query: str
    documents: Texts
    top_n: Annotated[int, Field(ge=0)] = 0

    def requests(self, job: PoolingJob, template: str | None) -> list[EngineRequest]:
        return job.pairs([self.query], self.batch(self.documents), template)

    def reply(self, job: PoolingJob, vectors: Sequence[Any]) -> Json:
        scores, texts = job.scores(vectors), as_batch(self.documents)
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [
            {"index": index, "document": {"text": texts[index]}, "relevance_score": scores[index]}
            for index in best
        ]
        return {"results": results}


class Pooling(Endpoint):
    is_streamed = False

    def __init__(
        self, model: ServedModel, body: PoolingRequest, request_id: str, lora: LoRARequest | None
    ) -> None:
        self._body = body
        self._header = {"id": f"{body.id_prefix}-{request_id}", "model": model.name}
        self._job = PoolingJob(
            model.inputs, body.task, body.params(), body.field, request_id, body.priority
        )
        self._job.tokens_left = MAX_PROMPT_TOKENS
        self.requests = body.requests(self._job, model.options.chat_template)

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        tokens = sum(len(request.prompt_token_ids) for request in self.requests)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        vectors = [output.outputs[0].pooled for output in outputs]
        return self._header | self._body.reply(self._job, vectors) | {"usage": usage}

    def is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        return len(outputs) * (10 + self._job.offer.width) > _LIGHT_REPLY

    def events(self, index: int, output: RequestOutput) -> str:
        raise TypeError("a vector is never streamed")

    def last_events(self, error: Exception | None) -> str:
        raise TypeError("a vector is never streamed")


def pooling_routes(model: ServedModel) -> APIRouter:
    """Put it before the routes that generate, which it refuses for a model that pools."""
    router, offer = APIRouter(route_class=ParsingAside), model.inputs.info.pooling

    def add(kind: Any, *paths: str) -> None:
        async def pool(body: kind, http: Request) -> Response:
            make = partial(Pooling, model, body, request_id_of(http, body.request_id))
            return await respond(model, http, body.model, make, may_compile=False)

        if not (offer and kind.task in offer.tasks):
            return refuse(kind.task, *paths)
        for path in paths:
            router.post(path)(pool)

    def refuse(task: Task, *paths: str) -> None:
        async def explain() -> None:
            require_task(offer, task)

        for path in paths:
            router.post(path, include_in_schema=False)(explain)

    add(EmbeddingRequest, "/v1/embeddings")
    add(ClassificationRequest, "/classify")
    add(ScoreRequest, "/score", "/v1/score")
    add(RerankRequest, "/rerank", "/v1/rerank", "/v2/rerank")
    if offer:
        refuse("generate", *_GENERATION_PATHS)
    return router


def _listing(entries: list[Json]) -> Json:
    data = [{"index": index} | entry for index, entry in enumerate(entries)]
    return {"object": "list", "created": int(time.time()), "data": data}
