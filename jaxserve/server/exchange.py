"""What completions and chat have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from jaxserve.engine.job import Job
from jaxserve.errors import RequestError
from jaxserve.outputs import RequestOutput
from jaxserve.server.encoding import Json
from jaxserve.server.errors import GenerationError
from jaxserve.server.schemas import GenerationRequest
from jaxserve.server.served_model import ServedModel
from jaxserve.text.guide import GRAMMAR_FAILED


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
        """Its samples, and their prompt tokens."""
        n = self.jobs[0].params.n
        return n * len(self.jobs), n * sum(len(job.prompt_token_ids) for job in self.jobs)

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
