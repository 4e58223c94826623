"""An `LLM` that refuses to stand in one backend for another."""

from pathlib import Path
from typing import Any

from benchmarks.gpu import machine
from benchmarks.gpu.harness import Setup
from jaxserve import LLM, RequestOutput, SamplingParams


class PinnedLLM(LLM):
    def __init__(self, folder: Path, backend: str, setup: Setup, **settings: Any) -> None:
        setting = machine.backend_setting(backend, setup)
        super().__init__(folder, attention_backend=setting, **settings)
        runner = self._engine.runner
        self.executor = runner.executor
        if (serving := runner.model.backend.attention.name) != backend:
            self.close()
            raise RuntimeError(f"the engine fell back from {backend} to {serving}")
        if backend != "xla" and (serving := runner.model.backend.choice.name) != "triton":
            self.close()
            raise RuntimeError(f"the engine fell back from the verify kernel to {serving}")
        if not setup.toy:
            runner.warm_up()  # As the server does, on all cores.

    def greedy(self, prompts: list[list[int]], count: int, **options: Any) -> list[RequestOutput]:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)
        return self.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
