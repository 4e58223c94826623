"""An LLM inference engine on JAX. These names are the whole Python API."""

from jaxserve.engine.async_llm import AsyncLLM
from jaxserve.engine.llm import LLM
from jaxserve.errors import EngineStoppedError
from jaxserve.requests.lora import LoRARequest
from jaxserve.requests.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.requests.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.requests.structured_outputs import StructuredOutputsParams
from jaxserve.server.background import BackgroundServer

__all__ = [
    "LLM",
    "AsyncLLM",
    "BackgroundServer",
    "CompletionOutput",
    "EngineStoppedError",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
