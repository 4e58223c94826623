"""An LLM inference engine on JAX. These names are the whole Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxserve.errors import EngineStoppedError
from jaxserve.requests.beams import BeamSearchParams
from jaxserve.requests.hooks import Hooks, LogitsProcessor
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.requests.pooling import PoolingParams
from jaxserve.requests.prompts import TextPrompt, TokensPrompt
from jaxserve.requests.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.requests.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from jaxserve.cli.engine_args import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser
    from jaxserve.engine.async_llm import AsyncLLM
    from jaxserve.engine.llm import LLM
    from jaxserve.server.background import BackgroundServer

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BackgroundServer",
    "BeamSearchParams",
    "CompletionOutput",
    "EngineArgs",
    "EngineStoppedError",
    "FlexibleArgumentParser",
    "Hooks",
    "LoRARequest",
    "LogitsProcessor",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use: an API server's process has no need of JAX, nor an `LLM` of FastAPI.
_MODULES = {
    "LLM": "engine.llm",
    "AsyncLLM": "engine.async_llm",
    "BackgroundServer": "server.background",
    **dict.fromkeys(("EngineArgs", "AsyncEngineArgs", "FlexibleArgumentParser"), "cli.engine_args"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    return getattr(import_module(f"jaxserve.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
