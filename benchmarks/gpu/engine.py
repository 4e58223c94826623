"""An `LLM` that refuses to stand in one backend for another."""

from pathlib import Path
from typing import Any

from benchmarks.gpu import machine
from benchmarks.gpu.harness import Setup
from jaxserve import LLM, LoRARequest, RequestOutput, SamplingParams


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
        needs_matmul_kernel = settings.get("quantization") or runner.model.spec.experts
        if needs_matmul_kernel and not setup.toy and runner.model.backend.dense.name != "triton":
            self.close()
            raise RuntimeError("the engine fell back from the matmul kernel to XLA")
        if not setup.toy:
            runner.warm_up()  # As the server does, on all cores.

    def greedy(
        self,
        prompts: list[list[int]],
        count: int,
        adapters: LoRARequest | list[LoRARequest] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)
        batch: list[Any] = [{"prompt_token_ids": ids} for ids in prompts]
        return self.generate(batch, params, use_tqdm=False, lora_request=adapters)
