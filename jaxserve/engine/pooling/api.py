"""The methods of `LLM` for pooling models."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from jaxserve.engine.base_llm import BaseLLM
from jaxserve.engine.inputs import Prompt, as_batch
from jaxserve.engine.messages import EngineRequest
from jaxserve.engine.pooling.inputs import PoolingJob
from jaxserve.errors import RequestError
from jaxserve.requests.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    Task,
)
from jaxserve.utils.checks import brief
from jaxserve.utils.progress import progress_bar


class PoolingAPI(BaseLLM):
    _request_ids: Iterator[str]

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each prompt, in `outputs.embedding`. If any is invalid, none is run.

        Args:
            prompts: as for `generate`, and so is `use_tqdm`.
            use_tqdm: whether to show a progress bar.
            pooling_params: for all of them.
            truncate_prompt_tokens: in place of that of `pooling_params`.
        """
        job = self._job("embed", "prompts", pooling_params, truncate_prompt_tokens)
        return self._each(job, prompts, EmbeddingOutput, use_tqdm)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Each label's probability, in `outputs.probs`. The arguments are as for `embed`."""
        job = self._job("classify", "prompts", pooling_params, truncate_prompt_tokens)
        return self._each(job, prompts, ClassificationOutput, use_tqdm)

    def _score_pairs(
        self,
        queries: Any,
        documents: Any,
        use_tqdm: bool,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        job = self._job("score", "documents", pooling_params, truncate_prompt_tokens)
        if not (documents := as_batch(documents)):
            return []
        requests = job.pairs(as_batch(queries), documents, chat_template)
        scores = job.scores(self._pool(requests, use_tqdm))
        return _outputs(requests[-len(scores) :], list(map(ScoringOutput, scores)))

    def _job(self, task: Task, field: str, params: Any, cut: int | None) -> PoolingJob:
        if not isinstance(params := PoolingParams() if params is None else params, PoolingParams):
            raise RequestError("pooling_params", f"must be PoolingParams, not {brief(params)}")
        params = params if cut is None else replace(params, truncate_prompt_tokens=cut)
        return PoolingJob(self._inputs, task, params, field, next(self._request_ids))

    def _each(self, job: PoolingJob, prompts: Any, kind: type, use_tqdm: bool) -> list[Any]:
        if not (requests := list(map(job.single, as_batch(prompts)))):
            return []
        rows = job.finish(self._pool(requests, use_tqdm)).tolist()
        return _outputs(requests, list(map(kind, rows)))

    def _pool(self, requests: list[EngineRequest], shows_progress: bool) -> list[Any]:
        vectors = {}
        with (
            progress_bar("Pooling", len(requests), shows_progress) as advance,
            closing(self._client.run(requests)) as steps,  # Ctrl-C then aborts them.
        ):
            for update in itertools.chain.from_iterable(steps):
                if update.finish_reason != "stop":
                    raise RuntimeError(f"pooling failed: {update.stop_reason}")
                vectors[update.key] = update.pooled
                advance(1)
        return [vectors[request.key] for request in requests]


def _outputs(requests: list[EngineRequest], results: list[Any]) -> list[PoolingRequestOutput]:
    return [
        PoolingRequestOutput(f"{own.request_id}-{index}", result, list(own.prompt_token_ids))
        for index, (own, result) in enumerate(zip(requests, results, strict=True))
    ]
