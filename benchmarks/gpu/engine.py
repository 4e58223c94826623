"""An `LLM` that refuses to stand in one backend for another."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.gpu import machine
from benchmarks.gpu.harness import Setup
from jaxserve import LLM, LoRARequest, RequestOutput, SamplingParams
from jaxserve.engine.startup import Started
from jaxserve.runner.model import Model

T = TypeVar("T")


class PinnedLLM(LLM):
    def __init__(self, folder: Path, backend: str, setup: Setup, **settings: Any) -> None:
        setting = machine.backend_setting(backend, setup)
        super().__init__(folder, attention_backend=setting, **settings)
        runner = self._core.engine.runner
        self.executor, self.limits = runner.executor, runner.model.limits
        if (serving := runner.model.backend.attention.name) != backend:
            self.close()
            raise RuntimeError(f"the engine fell back from {backend} to {serving}")
        if backend != "xla" and (off := _kernels_off(runner.model)):
            self.close()
            raise RuntimeError(f"the engine fell back from these kernels to XLA: {', '.join(off)}")
        if not setup.toy:
            runner.warm_up()  # As the server does, on all cores.

    def greedy(
        self,
        prompts: list[list[int]],
        count: int,
        adapters: LoRARequest | list[LoRARequest] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Unless the options give a temperature."""
        options.setdefault("temperature", 0)
        params = SamplingParams(max_tokens=count, ignore_eos=True, **options)
        batch: list[Any] = [{"prompt_token_ids": ids} for ids in prompts]
        return self.generate(batch, params, use_tqdm=False, lora_request=adapters)

    def on_engine(self, function: Callable[[Started], T]) -> T:
        return self._core.loop.call(lambda engine: function(self._core.started)).result()


def _kernels_off(model: Model) -> list[str]:
    backend, needs_matmul = model.backend, model.spec.needs_matmul_kernel
    is_sound = {
        "sampling": backend.choice.name == "triton",
        "matmul": backend.dense.name == "triton" or not needs_matmul,
        "norm": getattr(backend.dense, "fuses_norm", False),
        "rope": getattr(backend.attention, "fuses_rope", False) or backend.kv_dtype is not None,
    }
    return [kernel for kernel in is_sound if not is_sound[kernel]]
