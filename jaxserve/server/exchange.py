"""What completions and chat have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from jaxserve.engine.job import Job
from jaxserve.errors import RequestError
from jaxserve.requests.outputs import RequestOutput
from jaxserve.server.encoding import Json
from jaxserve.server.errors import GenerationError
from jaxserve.server.schemas import GenerationRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.text.constraint import GRAMMAR_FAILED

_LIGHT_REPLY = 20_000  # About as many numbers as take 2 ms to write.


class Exchange(ABC):
    """One request: the jobs that it asks for, and the shape of its reply.

    Making one checks the whole request, so that a bad one fails before any reply starts.
    """

    jobs: list[Job]

    def __init__(
        self, model: ServedModel, request: GenerationRequest, reply_id: str, kind: str
    ) -> None:
        self.adapter = model.check_name(request.model)
        self.model = model
        self.request = request
        self.header = {
            "id": reply_id,
            "object": kind,
            "created": int(time.time()),
            "model": request.model if self.adapter else model.name,
        }
        """The fields that open the reply, or each of its chunks."""

    @property
    def size(self) -> tuple[int, int]:
        """Its samples, and their prompt tokens. The ids in its options count as tokens too."""
        params, lists = self.jobs[0].params, self.jobs[0].token_lists
        listed = len(lists.allowed) + len(lists.biased) + len(params.stop_token_ids or ())
        prompt_tokens = sum(len(job.prompt_token_ids) for job in self.jobs)
        return params.n * len(self.jobs), params.n * prompt_tokens + listed

    def is_large(self, outputs: Sequence[RequestOutput]) -> bool:
        """Whether writing these would keep the event loop from other streams."""
        params, request = self.jobs[0].params, self.request
        samples = [sample for output in outputs for sample in output.outputs]
        weight = sum(10 + len(sample.token_ids) for sample in samples)
        weight *= 1 if params.logprobs is None else 10 * (1 + params.logprobs)
        if request.echo or request.return_token_ids:
            weight += len(samples) * max(len(output.prompt_token_ids) for output in outputs)
        return weight > _LIGHT_REPLY or params.prompt_logprobs is not None

    async def run(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Yields (index of a job, its output). One sample's failure ends them all."""
        async with aclosing(self.model.streams.run(self.jobs)) as outputs:
            async for job_index, output in outputs:
                for sample in output.outputs:
                    if sample.finish_reason == "error":
                        raise _failure(str(sample.stop_reason))
                yield job_index, output

    @abstractmethod
    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """The reply without its header and usage, from each job's final output."""

    @abstractmethod
    def chunks(self, job_index: int, output: RequestOutput) -> Iterator[Json]:
        """The chunks without their header and usage, from what a job has added."""


def _failure(reason: str) -> Exception:
    if reason.startswith(GRAMMAR_FAILED):
        return RequestError("structured_outputs", f"is too complex to follow: {reason}")
    return GenerationError(reason)
